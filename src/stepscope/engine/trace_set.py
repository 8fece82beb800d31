"""The traces that a `Run` stands for, and the mapping of an analysis over them."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeVar

from stepscope.engine.decisions import decisions, passed_over
from stepscope.engine.discovered_file import DiscoveredFile
from stepscope.engine.discovery import Discovery, discover
from stepscope.engine.executor import THREADS, Executor
from stepscope.engine.executor_choice import executor_for
from stepscope.engine.loading import Keep, TraceHandle, keep_mode, load_handles
from stepscope.engine.merge_tree import HeldResult, TraceNotes, merged
from stepscope.engine.pooling import pooled
from stepscope.engine.registry import ANALYSES
from stepscope.engine.selection import Place, Ranges, Selection, nothing_matches
from stepscope.engine.tasks import AnalysisByName, PerTraceFunction, TraceTask
from stepscope.model.analysis import Analysis
from stepscope.model.answer import Answer
from stepscope.model.errors import FileError, UsageError
from stepscope.model.identity import Identity
from stepscope.model.inputs import INPUTS, TIMELINE, WATCH_LOG, Input, wrong_input
from stepscope.model.message import joined, say
from stepscope.model.subject import Subject
from stepscope.sources.cache import Cache
from stepscope.sources.content import Progress
from stepscope.sources.memory_bound import within_memory

NOT_READ = "Not read: "  # starts the note for a file that failed

_Value = TypeVar("_Value")

# Takes the total size in bytes, and returns a progress callback.
StartProgress = Callable[[int], Progress]


def not_read(error: FileError) -> str:
    return say("Not read: {error}", error=error.message)


def place_of(file: DiscoveredFile) -> Place:
    return file.run, file.name.worker, file.rank[0], file.span


def own_run_of(file: DiscoveredFile) -> str | None:
    return file.own_run


def _worth_reading(files: list[DiscoveredFile], selection: Selection) -> list[DiscoveredFile]:
    """The files that may hold a chosen trace. One with several workers has to be read to know them."""
    if selection.rank is not None and selection.worker is None:
        files = [file for file in files if not file.aside or file.rank[0] is not None]
    shared = [file for file in files if file.probe and file.probe.has_several_workers]
    if not shared:
        return selection.apply(files, place_of, own_run_of, keep_rankless=True)
    chosen = replace(selection, worker=None, rank=None).apply(files, place_of, own_run_of)
    kept = set(map(id, shared))
    with suppress(UsageError):
        kept.update(map(id, selection.apply(chosen, place_of, own_run_of, keep_rankless=True)))
    return [file for file in chosen if id(file) in kept] or selection.apply(
        chosen, place_of, own_run_of, keep_rankless=True
    )


def captures_among(files: Sequence[DiscoveredFile]) -> tuple[DiscoveredFile, ...]:
    """The traces that may explain another input: a graph's capture, or one that was taken during a watched run."""
    logs = {file.folder: file for file in files if file.input is WATCH_LOG}.values()
    return tuple(
        file
        for file in files
        if file.status == "trace" and file.input is TIMELINE
        if _may_capture_graphs(file) or any(map(file.lies_under, logs))
    )


def _may_capture_graphs(file: DiscoveredFile) -> bool:
    return file.role == "graph capture" or "capture" in "/".join(file.source.path.split("/")[-2:]).lower()


def _require(command: str, kinds: Collection[Input], files: Iterable[DiscoveredFile]) -> None:
    given = dict.fromkeys(file.input for file in files)
    if given and given.keys().isdisjoint(kinds):
        raise UsageError(wrong_input(command, kinds, given))


def failures(discovery: Discovery) -> list[FileError]:
    return [
        *discovery.errors,
        *(FileError(file.source.path, file.reason or "") for file in discovery.with_status("error")),
    ]


@dataclass(frozen=True)
class TraceSet:
    roots: list[tuple[str | None, str]]
    members: dict[int, TraceHandle]  # by trace id
    errors: list[FileError]
    cache: Cache | None
    steps: Ranges | None = None
    # Files whose path speaks of a capture. They may explain a chosen trace's graphs without being chosen themselves.
    captures: tuple[DiscoveredFile, ...] = ()
    executor: Executor | None = None  # None leaves the choice to `executor_for`
    # The function that ran while the files were being read, and those of its results that have not been used yet.
    precomputed: tuple[PerTraceFunction | None, dict[int, HeldResult]] = field(default_factory=lambda: (None, {}))
    aside: tuple[DiscoveredFile, ...] = ()  # chosen, but no workers of the job, and so left out
    skipped: tuple[DiscoveredFile, ...] = ()  # could be taken for traces, but hold none that is read
    is_chosen: bool = False  # a selection has been applied

    @classmethod
    def load(
        cls,
        roots: list[tuple[str | None, str]],
        selection: Selection,
        cache: Cache | None,
        start_progress: StartProgress | None = None,
        *,
        precompute: PerTraceFunction | None = None,
        executor: Executor | None = None,
        discovery: Discovery | None = None,
    ) -> Self:
        """Finds and reads the files. `precompute` runs on each trace as it is read, so that none need be kept."""
        discovery = discovery or discover(roots, cache)
        files = discovery.with_status("trace")
        if isinstance(precompute, AnalysisByName) and not (analysis := ANALYSES[precompute.name]).gather:
            if not discovery.with_status("error"):  # the file that was meant may be the one that cannot be read
                _require(analysis.name, analysis.reads, files)
            files = [file for file in files if file.input in analysis.reads]
        files = _worth_reading(files, selection)
        aside = passed_over(files, selection)
        left_out = set(map(id, aside))
        files = [file for file in files if id(file) not in left_out]
        progress = start_progress(sum(file.source.size for file in files)) if start_progress else None
        function = precompute if len(files) > 1 or executor else None
        keep: Keep = "nothing" if function or executor else keep_mode(len(files), cache)
        unread = cls(roots, {}, failures(discovery), cache, selection.steps, captures_among(discovery.files), executor)
        unread = replace(unread, skipped=tuple(discovery.with_status("skipped")))
        sizes = Counter((file.run, file.span) for file in files)
        tasks = [unread._task(n, file, None, function, sizes[file.run, file.span]) for n, file in enumerate(files)]
        chosen = executor_for(tasks, executor) if keep == "nothing" else THREADS
        # Only threads can report progress from inside a file.
        read = partial(TraceTask.read, keep=keep, progress=progress if chosen is THREADS else None)

        members, results = list[TraceHandle](), dict[int, HeldResult]()
        for (outcome, held), task in zip(chosen.hold(read, tasks), tasks, strict=True):
            if progress and chosen is not THREADS:
                progress(task.file.source.size)
            if isinstance(outcome, FileError):
                unread.errors.append(outcome)
                continue
            # After a file that failed, or held several traces, the ids that were assumed are wrong.
            if task.has_work and task.trace_id == len(members):
                results |= {task.trace_id + n: HeldResult(held, n, task.among) for n in range(len(outcome))}
            members += outcome
        if not members:
            raise _why_nothing(roots, discovery, unread.errors)
        return replace(
            unread, members=dict(enumerate(members)), precomputed=(function, results), aside=tuple(aside)
        ).select(selection)

    def select(self, selection: Selection) -> Self:
        items = list(self._with_requested(selection).items())
        members = dict(selection.apply(items, lambda item: item[1].place, lambda item: item[1].file.own_run))
        # What an earlier selection let in stays.
        aside = [] if self.is_chosen else passed_over([member.file for member in members.values()], selection)
        left_out = set(map(id, aside))
        members = {number: member for number, member in members.items() if id(member.file) not in left_out}
        chosen = replace(self, members=members, aside=self._still_aside(members, aside), is_chosen=True)
        if selection.steps is None:
            return chosen
        there = [run for member in members.values() for run in member.step_numbers]
        if not any(first <= high and low <= last for first, last in there for low, high in selection.steps):
            shown = next(iter(members.values())).step_numbers
            raise nothing_matches("step", (step for first, last in shown for step in range(first, last + 1)))
        return replace(chosen, steps=selection.steps)

    def _with_requested(self, selection: Selection) -> dict[int, TraceHandle]:
        """The members, and the traces of those files set aside that the selection asks for."""
        members = dict(self.members)
        if not self.aside or (selection.rank is not None and selection.worker is None):
            return members
        with suppress(UsageError):
            there = [*(member.file for member in members.values()), *self.aside]
            files = replace(selection, worker=None, rank=None).apply(there, place_of, own_run_of)
            left_out = set(map(id, passed_over(files, selection)))
            wanted = set(map(id, files)) - left_out
            for file in (file for file in self.aside if id(file) in wanted):
                members |= enumerate(load_handles(file, self.cache, None, "memory"), max(members) + 1)
        return members

    def _still_aside(self, members: dict[int, TraceHandle], more: list[DiscoveredFile]) -> tuple[DiscoveredFile, ...]:
        chosen = {member.file.source.identity for member in members.values()}
        files = {file.source.identity: file for file in (*self.aside, *more)}
        return tuple(file for identity, file in files.items() if identity not in chosen)

    @property
    def inputs(self) -> list[Input]:
        """The kinds that are here, the most urgent first."""
        there = {member.file.input.name for member in self.members.values()}
        return [kind for name, kind in INPUTS.items() if name in there]

    def only(self, *kinds: Input) -> Self:
        """The inputs of these kinds, which may be none."""
        return replace(self, members={n: each for n, each in self.members.items() if each.file.input in kinds})

    def needing(self, command: str, *kinds: Input) -> Self:
        """As `only`, but if there are none, it raises a UsageError that names the right command."""
        _require(command, kinds, (member.file for member in self.members.values()))
        return self.only(*kinds)

    def recordings(self) -> dict[tuple[str, int], Self]:
        """The traces of each run and span."""
        groups: dict[tuple[str, int], dict[int, TraceHandle]] = {}
        for number, member in self.members.items():
            groups.setdefault((member.file.run, member.file.span), {})[number] = member
        return {key: replace(self, members=members) for key, members in groups.items()}

    def worker_names(self) -> dict[int, str]:
        """Short names by trace id: ranks if those tell the traces apart, or else workers."""
        ranks = [member.rank for member in self.members.values()]
        if None not in ranks and len(set(ranks)) == len(ranks):
            return {number: f"rank {member.rank}" for number, member in self.members.items()}
        return {number: member.worker for number, member in self.members.items()}

    def subjects(self) -> list[Subject]:
        return [self.subject(number) for number in self.members]

    def within_memory(self) -> AbstractContextManager[None]:
        """For work on `subjects`. `analyse` and `map` are within it already."""
        return within_memory(self.cache.folder if self.cache else None)

    def analyse(self, analysis: Analysis, options: dict[str, Any]) -> Answer:
        if not analysis.gather:
            chosen = self.needing(analysis.name, *analysis.reads)
            return chosen.with_file_notes(pooled(*chosen._answers(analysis, options)))
        own, traces = self.only(*analysis.reads)._answers(analysis, options)
        answers = {}
        for key, recording in self.recordings().items():
            others = [recording._answer_of(kind, options) for kind in recording.inputs if kind not in analysis.reads]
            answers[key] = analysis.gather(own.get(key) or Answer.empty(analysis.schemas), others)
        return self.with_file_notes(pooled(answers, traces))

    def _answer_of(self, kind: Input, options: dict[str, Any]) -> tuple[Input, Analysis, Answer]:
        """What its own command says of one recording's inputs of that kind."""
        analysis = ANALYSES[kind.command]
        own = {each.name: options.get(each.name, each.default) for each in analysis.options}
        own |= {"limit": analysis.terminal_limit} if analysis.terminal_limit else {}
        [answer] = self.only(kind)._answers(analysis, own)[0].values()
        return kind, analysis, answer

    def _answers(self, analysis: Analysis, options: dict[str, Any]) -> tuple[dict[tuple[str, int], Answer], TraceNotes]:
        """The answer of each recording, and the notes of each trace."""
        function = per_trace_function(analysis, options)
        results, executor, merging = self._results(function, self.members), self._merging_executor(), {}
        for key, recording in self.recordings().items():
            own = {number: results.pop(number) for number in recording.members}
            again = partial(self._results, function, whole=True)
            with self.within_memory():
                merging[key] = merged(executor, analysis, options, own, again)
        answers, traces = {}, []
        for key, held in merging.items():
            answers[key], notes = held.fetch()
            traces += notes
        return answers, sorted(traces, key=lambda each: each[0].trace_id)

    def map(self, function: Callable[[Subject], _Value]) -> list[tuple[Identity, _Value]]:
        """Runs `function` on each trace. It and its results may cross to another process, so both must pickle."""
        results = self._results(function, self.members, whole=True)
        return [results[number].of_file.fetch()[results[number].place] for number in self.members]

    def _results(self, function: PerTraceFunction, ids: Collection[int], whole: bool = False) -> dict[int, HeldResult]:
        """Unless they must be `whole`, those of a large job come without their graphs."""
        ready = self.precomputed[1] if function == self.precomputed[0] else {}
        results = {number: ready.pop(number) for number in ids if number in ready}
        sizes, tasks = Counter((each.file.run, each.file.span) for each in self.members.values()), []
        for number in (number for number in ids if number not in results):
            file = self.members[number].file
            among = 1 if whole else sizes[file.run, file.span]
            tasks.append(self._task(number, file, self.members[number], function, among))
        is_loaded = any(member.trace for member in self.members.values())
        executor = THREADS if is_loaded else executor_for(tasks, self.executor)
        for (_, held), task in zip(executor.hold(TraceTask.run_as_read, tasks), tasks, strict=True):
            results[task.trace_id] = HeldResult(held, 0, task.among)
        return results

    def _merging_executor(self) -> Executor:
        """Where results are merged: on the cluster, if that is where they are."""
        executor, members = self.executor, self.members.values()
        is_usable = executor and all(not each.trace and executor.can_read(each.file.source) for each in members)
        return executor if executor and is_usable else THREADS

    def with_file_notes(self, answer: Answer) -> Answer:
        """Adds notes on which files make the job, and on those that could not be read."""
        return replace(answer, notes=[*answer.notes, *self.decisions(), *map(not_read, self.errors)])

    def decisions(self) -> list[str]:
        ranked = {member.file.source.path for member in self.members.values() if member.rank is not None}
        return list(decisions([member.file for member in self.members.values()], self.aside, ranked))

    def subject(self, trace_id: int) -> Subject:
        member = self.members[trace_id]
        return self._task(trace_id, member.file, member, None).subject()

    def _task(
        self,
        trace_id: int,
        file: DiscoveredFile,
        handle: TraceHandle | None,
        function: PerTraceFunction | None,
        among: int = 1,
    ) -> TraceTask:
        rank = handle.rank if handle else file.rank[0]
        own = (each for each in self.captures if rank is None or each.rank[0] in (None, rank))
        captures = tuple(each for each in own if file.input is WATCH_LOG or _may_capture_graphs(each))
        return TraceTask(trace_id, file, handle, self.cache, self.steps, captures, function, among)


def per_trace_function(analysis: Analysis, options: dict[str, Any]) -> PerTraceFunction:
    if "source_root" in options:
        root = options["source_root"]
        if root is not None and not os.path.isdir(root):
            raise UsageError(say("the source root {root} is not a directory", root=root))
        with suppress(OSError):  # another machine has another working directory
            options = options | {"source_root": os.path.abspath(root or ".")}
    if options.get("model_config") is not None:
        from stepscope.engine.model_configs import read_model_config

        options = options | {"model_config": read_model_config(options["model_config"])}
    return AnalysisByName(analysis.name, options)


def _why_nothing(roots: list[tuple[str | None, str]], discovery: Discovery, errors: list[FileError]) -> FileError:
    if errors:
        others = say(" (nor could {count} more be read)", count=len(errors) - 1) if len(errors) > 1 else ""
        return FileError(errors[0].path, joined("", [errors[0].cause, others]))
    file = next(iter(discovery.with_status("skipped")), None)
    skipped = say("; {path} was skipped, as {reason}", path=file.source.path, reason=file.reason) if file else ""
    return FileError(", ".join(path for _, path in roots), say("no trace was found there{skipped}", skipped=skipped))
