"""Loaded traces, and one method for each question."""

from collections.abc import Mapping, Sequence
from os import fspath
from typing import Any, Literal, Unpack

from stepscope.api.result import Result
from stepscope.api.shaping import shaped
from stepscope.engine.dask_executor import DaskExecutor
from stepscope.engine.discovery import Path, Roots, named_roots
from stepscope.engine.registry import ANALYSES
from stepscope.engine.selection import Choices, Selection
from stepscope.engine.trace_set import TraceSet
from stepscope.model.errors import UsageError
from stepscope.model.message import say
from stepscope.render.messages import language_of
from stepscope.sources.cache import Cache


class Flags(Choices, total=False):
    """What every analysis takes, as its command does."""

    sort: str | None
    search: str | None
    top: int | None


class Run:
    """The traces under some paths. Get one from `stepscope.load`, or from a `Catalog`.

    Every analysis takes `run`, `worker`, `rank`, `span` and `steps` to select, and `sort`, `search` and `top`.
    """

    def __init__(self, traces: TraceSet, /) -> None:
        if not isinstance(traces, TraceSet):
            raise TypeError("a Run cannot be made directly; get one from stepscope.load")
        self._traces = traces

    def __repr__(self) -> str:
        places = [member.place for member in self._traces.members.values()]
        runs = ", ".join(dict.fromkeys(run for run, *_ in places))
        return f"<stepscope.Run {runs!r}: {len(places)} trace{'s' * (len(places) != 1)}>"

    @property
    def errors(self) -> dict[str, str]:
        """The files that could not be read, and why."""
        return {error.path: str(error.cause) for error in self._traces.errors}

    def select(self, **choices: Unpack[Choices]) -> "Run":
        """Some of these traces or steps. Names may be globs; numbers may be lists, ranges or text such as "0,2-5"."""
        return Run(self._chosen(choices))

    def summary(self, *, source_root: Path | None = None, **flags: Unpack[Flags]) -> Result:
        """What to fix, whether to trust the trace, the step time and where it goes.

        Findings quote source only from `.py` files under `source_root`, by default the working directory.
        """
        return self._analyse("summary", flags, source_root=None if source_root is None else fspath(source_root))

    def health(self, **flags: Unpack[Flags]) -> Result:
        """Every repair with its place in the file, and the trust checks."""
        return self._analyse("health", flags)

    def comms(self, **flags: Unpack[Flags]) -> Result:
        """Exposed communication, waiting against transfer, bandwidth, and the rank that comes last."""
        return self._analyse("comms", flags)

    def parallelism(self, **flags: Unpack[Flags]) -> Result:
        """The job's parallel layout, and what each dimension costs."""
        return self._analyse("parallelism", flags)

    def overview(self, **flags: Unpack[Flags]) -> Result:
        """Devices and versions; utilisation, estimated SM efficiency and occupancy, and tensor-core share."""
        return self._analyse("overview", flags)

    def steps(self, **flags: Unpack[Flags]) -> Result:
        """Each step split into compute, communication, copies and idle time, and the statistics of steps."""
        return self._analyse("steps", flags)

    def ops(
        self,
        *,
        by: Literal["name", "shapes", "stack"] = "name",
        peak_tflops: float | None = None,
        peak_gbps: float | None = None,
        model_config: Path | Mapping[str, Any] | None = None,
        tensor_parallel: int | None = None,
        batch_size: int | None = None,
        sequence_length: int | None = None,
        kv_length: int | None = None,
        **flags: Unpack[Flags],
    ) -> Result:
        """Operators' calls and times, and their achieved rates. `model_config` and the sizes are as in `efficiency`."""
        peaks = {"peak_tflops": peak_tflops, "peak_gbps": peak_gbps}
        batch = {"batch_size": batch_size, "sequence_length": sequence_length, "kv_length": kv_length}
        return self._analyse(
            "ops", flags, by=by, **peaks, model_config=model_config, tensor_parallel=tensor_parallel, **batch
        )

    def functions(self, **flags: Unpack[Flags]) -> Result:
        """The time of your own Python functions and lines, in the main process and in loader workers."""
        return self._analyse("functions", flags)

    def kernels(
        self, *, by: Literal["name", "family", "operator", "launch"] = "name", **flags: Unpack[Flags]
    ) -> Result:
        """Kernels' times and launch shapes, launch delays, sequences worth fusing, and copies."""
        return self._analyse("kernels", flags, by=by)

    def idle(self, **flags: Unpack[Flags]) -> Result:
        """The device's idle time, by what the host was doing, and its longest gaps."""
        return self._analyse("idle", flags)

    def efficiency(
        self,
        *,
        peak_tflops: float | None = None,
        peak_gbps: float | None = None,
        model_config: Path | Mapping[str, Any] | None = None,
        tensor_parallel: int | None = None,
        batch_size: int | None = None,
        sequence_length: int | None = None,
        kv_length: int | None = None,
        **flags: Unpack[Flags],
    ) -> Result:
        """MFU, HFU and bandwidth use, and what lies between the step and its floor at the device's peaks.

        `model_config` is a Hugging Face config.json, or what it holds. It gives the sizes of work without shapes.
        """
        peaks = {"peak_tflops": peak_tflops, "peak_gbps": peak_gbps}
        batch = {"batch_size": batch_size, "sequence_length": sequence_length, "kv_length": kv_length}
        return self._analyse(
            "efficiency", flags, **peaks, model_config=model_config, tensor_parallel=tensor_parallel, **batch
        )

    def phases(self, **flags: Unpack[Flags]) -> Result:
        """Data loading, forward, backward and optimizer, in total and per step; event types; your annotations."""
        return self._analyse("phases", flags)

    def modules(self, *, depth: int | None = None, **flags: Unpack[Flags]) -> Result:
        """The tree of the model's modules, with backward time credited to each. `depth=0` keeps the outermost."""
        return self._analyse("modules", flags, depth=depth)

    def layers(self, **flags: Unpack[Flags]) -> Result:
        """Device time by layer and by block: attention, MLP, MoE, norm, sampling and communication."""
        return self._analyse("layers", flags)

    def memory(
        self, *, without: Sequence[str] | str | None = None, source_root: Path | None = None, **flags: Unpack[Flags]
    ) -> Result:
        """Memory over time, the peak and what is alive at it, lifetimes, and growth per step.

        Of a memory snapshot, also why an allocation failed. `without` takes lines as "train.py:12", or categories, and
        predicts its peak without what they allocate.
        """
        root = None if source_root is None else fspath(source_root)
        return self._analyse("memory", flags, without=without, source_root=root)

    def path(self, **flags: Unpack[Flags]) -> Result:
        """The critical path of the median step, or of the chosen steps, by cause, operator, module and rank."""
        return self._analyse("path", flags)

    def whatif(
        self,
        *,
        scale: Mapping[str, float] | Sequence[str] | str | None = None,
        without: Sequence[str] | str | None = None,
        bandwidth: float | Mapping[str, float] | str | None = None,
        microbatches: int | None = None,
        keep: str = "batch",
        **flags: Unpack[Flags],
    ) -> Result:
        """Predicts each step with all the changes together, beside the replay of the unchanged trace.

        `scale` maps globs on event names, or `family:NAME`, to factors on durations. `without` takes `data-loading`,
        `syncs`, `launch-overhead` and `stragglers`. `bandwidth` is a factor on the speed of collectives, or
        maps dimensions such as `tp` to factors.
        `microbatches` reruns a pipeline's schedule with that many, and keeps the `batch` or the `microbatch`'s size.
        """
        return self._analyse(
            "whatif", flags, scale=scale, without=without, bandwidth=bandwidth, microbatches=microbatches, keep=keep
        )

    def inference(self, **flags: Unpack[Flags]) -> Result:
        """A language model's prefills and decodes: tokens per second, time between tokens, gaps and stalls."""
        return self._analyse("inference", flags)

    def stragglers(self, **flags: Unpack[Flags]) -> Result:
        """Which rank the others wait for, how often, at what cost, and why."""
        return self._analyse("stragglers", flags)

    def hang(self, *, source_root: Path | None = None, **flags: Unpack[Flags]) -> Result:
        """Which ranks hung the job and where, from flight-recorder dumps or a watched job's folder."""
        return self._analyse("hang", flags, source_root=None if source_root is None else fspath(source_root))

    def engines(self, **flags: Unpack[Flags]) -> Result:
        """Busy, overlapped and exposed time of each family of a device's engines, and of each node."""
        return self._analyse("engines", flags)

    def history(self, *, source_root: Path | None = None, **flags: Unpack[Flags]) -> Result:
        """From a watch log: when the step time changed and why, what was lost to stalls, and memory creep."""
        return self._analyse("history", flags, source_root=None if source_root is None else fspath(source_root))

    def analyse(self, name: str, /, **options: Any) -> Result:
        """Any analysis by its command's name, a plug-in's too. It takes its own options, and those that all take."""
        if name not in ANALYSES:
            raise UsageError(
                say("there is no analysis {name!r}; choose from {choices}", name=name, choices=", ".join(ANALYSES))
            )
        own = {option.name: options.pop(option.name, option.default) for option in ANALYSES[name].options}
        return self._analyse(name, options, **own)

    def sql(self, query: str, **choices: Unpack[Choices]) -> Result:
        """A DuckDB query over the tables in docs/reference/tables.md."""
        from stepscope.sql import query as sql

        traces = self._chosen(choices)
        with traces.within_memory():
            return Result(traces.with_file_notes(sql.query(traces.subjects(), query)), "sql")

    def check(self, budget: Path, *, junit: Path | None = None, lang: str = "en", **choices: Unpack[Choices]) -> Result:
        """Holds each recording to the limits in a TOML file; see `Result.passed`. `junit` names a report to write."""
        from stepscope.api.checking import check

        report = None if junit is None else fspath(junit)
        return check(lambda: self._chosen(choices), fspath(budget), report, language_of(lang)).translated(lang)

    def ls(self, **choices: Unpack[Choices]) -> Result:
        """As `stepscope.ls`, for the paths that this was loaded from."""
        from stepscope.api.browsing import list_traces

        return list_traces(self._traces.roots, Selection.of(choices), self._traces.cache)

    def find(
        self,
        *,
        name: str | None = None,
        contains: str | None = None,
        all_files: bool = False,
        **choices: Unpack[Choices],
    ) -> Result:
        """As `stepscope.find`, for the paths that this was loaded from."""
        from stepscope.api.browsing import find_traces

        return find_traces(self._traces.roots, Selection.of(choices), self._traces.cache, name, contains, all_files)

    def export(
        self,
        output: Path,
        *,
        form: Literal["chrome", "folded", "parquet"] | None = None,
        kind: Sequence[str] | str | None = None,
        time: Literal["host", "device"] | None = None,
        **choices: Unpack[Choices],
    ) -> Result:
        """Writes Chrome JSON, folded stacks or Parquet, as `form` or else the ending of `output` says.

        `kind` keeps only events of some kinds. `time` is "host" or "device", for folded stacks.
        """
        from stepscope.api.exporting import export

        return export(self._chosen(choices), fspath(output), form, kind, time)

    def diff(
        self,
        after: "Run",
        *,
        fail_above: str | float | None = None,
        allow_inconclusive: bool = False,
        fail_if_unsure: bool = False,
        output: Path | None = None,
        lang: str = "en",
        **choices: Unpack[Choices],
    ) -> Result:
        """How the step changed from this run to `after`, and why. Every recording in a run is one sample of its side.

        With `fail_above`, as "5%" or 0.05, the result's `passed` is the gate's. With `fail_if_unsure`, the gate
        passes only if it rules such a slowdown out. `output` names a report to write too.
        """
        from stepscope.api.diffing import diff, gate_of
        from stepscope.api.reporting import report_diff, report_form

        if not isinstance(after, Run):
            raise UsageError(say("diff compares with another run; get one from stepscope.load"))
        language, sides = language_of(lang), [run._chosen(choices) for run in (self, after)]
        if output is not None:
            report_form(fspath(output))
        answer = diff(sides[0], sides[1], gate_of(fail_above, allow_inconclusive, fail_if_unsure))
        if output is not None:
            report_diff(answer, fspath(output), language, *sides)
        return Result(answer, "diff", language)

    def report(
        self,
        output: Path,
        *,
        lang: str = "en",
        source_root: Path | None = None,
        model_config: Path | Mapping[str, Any] | None = None,
        peak_tflops: float | None = None,
        peak_gbps: float | None = None,
        **choices: Unpack[Choices],
    ) -> Result:
        """Writes every answer to one file: a self-contained `.html` page, or an `.xlsx` workbook."""
        from stepscope.api.reporting import report

        root = None if source_root is None else fspath(source_root)
        given = {"model_config": model_config, "peak_tflops": peak_tflops, "peak_gbps": peak_gbps}
        return report(self._chosen(choices), fspath(output), language_of(lang), root, **given).translated(lang)

    def repair(self, output: Path) -> Result:
        """As `stepscope.repair`, for a run of one file."""
        from stepscope.api.repair import repair_source

        source, *others = {member.file.source for member in self._traces.members.values()}
        if others:
            raise UsageError(say("repair takes one file; select one worker and span first"))
        return repair_source(source, fspath(output))

    def _chosen(self, choices: Choices) -> TraceSet:
        return self._traces.select(Selection.of(choices))

    def _analyse(self, name: str, flags: Flags | dict[str, Any], /, **options: Any) -> Result:
        analysis = ANALYSES[name]
        for option in analysis.options:
            option.check(options.get(option.name))
        choices: Any = dict(flags)
        shaping = [choices.pop(key, None) for key in ("sort", "search", "top")]
        answer = self._chosen(choices).analyse(analysis, options)
        return Result(shaped(answer, analysis.long_tables, *shaping), name)


def load(path: Roots, *more: Roots, cache: bool = True, client: Any = None, **choices: Unpack[Choices]) -> Run:
    """Reads the traces under each file, directory, glob or URL. A mapping gives runs their display names.

    `choices` are those of `Run.select`; files that they rule out are not read. With `cache=False`, the cache is neither
    read nor written. A bad file among good ones is left in `Run.errors`. With `client`, a `dask.distributed.Client`,
    its workers read the traces and run the analyses.
    """
    roots, executor = named_roots(path, *more), None if client is None else DaskExecutor(client)
    return Run(TraceSet.load(roots, Selection.of(choices), Cache() if cache else None, executor=executor))
