"""The work on one file or trace, as plain data that another process or machine can be given."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from stepscope.engine.discovered_file import DiscoveredFile
from stepscope.engine.loading import Keep, TraceHandle, load_handles, load_traces
from stepscope.engine.registry import ANALYSES
from stepscope.engine.selection import Ranges
from stepscope.model.errors import FileError
from stepscope.model.identity import Identity
from stepscope.model.inputs import TIMELINE, WATCH_LOG
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace
from stepscope.sources.cache import Cache
from stepscope.sources.content import Progress
from stepscope.sources.memory_bound import within_memory

if TYPE_CHECKING:
    from stepscope.replay.representatives import Outline

PerTraceFunction = Callable[[Subject], Any]
PartialResult = tuple[Identity, Any]

ALWAYS_REPLAYED = 32  # a job of so many ranks is replayed whole, however large they are


@dataclass(frozen=True)
class WithoutGraph:
    rest: Any
    outline: "Outline"


@dataclass(frozen=True)
class AnalysisByName:
    """An analysis's `per_trace` with its options, held by name so that it is imported only where it runs."""

    name: str
    options: dict[str, Any]

    def __call__(self, subject: Subject) -> Any:
        return ANALYSES[self.name].per_trace(subject, **self.options)

    def lightened(self, result: Any, among: int) -> Any:
        """Without its graph, if those of so many traces would be too much to keep."""
        if among <= ALWAYS_REPLAYED or not (split := ANALYSES[self.name].split_replay):
            return result
        from stepscope.replay import representatives

        rest, rank, traits = split(result)
        if not rank or len(rank.graph.source) * among <= representatives.MOST_EDGES:
            return result
        return WithoutGraph(rest, representatives.outline_of(rank, traits))


@dataclass(frozen=True)
class TraceTask:
    trace_id: int  # of the file's first trace, while it is unread
    file: DiscoveredFile
    handle: TraceHandle | None  # None while the file is unread
    cache: Cache | None
    steps: Ranges | None
    captures: tuple[DiscoveredFile, ...]  # files that may hold the capture of a graph that it replays, or a log's
    function: PerTraceFunction | None
    among: int = 1  # the traces whose results will be merged with its own

    @property
    def has_work(self) -> bool:
        """Whether there is a function, and it reads this kind of input."""
        if isinstance(self.function, AnalysisByName):
            return self.file.input in ANALYSES[self.function.name].reads
        return bool(self.function) and self.file.input is TIMELINE

    def read(
        self, keep: Keep = "nothing", progress: Progress | None = None
    ) -> tuple[list[TraceHandle] | FileError, list[PartialResult]]:
        """Reads the file and runs the function on its traces, then frees them unless `keep` says otherwise."""
        try:
            with within_memory(self.cache.folder if self.cache else None):
                handles = load_handles(self.file, self.cache, progress, keep)
        except FileError as error:
            return error, []
        tasks = (replace(self, trace_id=number, handle=each) for number, each in enumerate(handles, self.trace_id))
        results = [task.run() for task in tasks if self.has_work]
        return [replace(each, trace=None) for each in handles] if keep == "nothing" else handles, results

    def run(self) -> PartialResult:
        """Runs the function on the handle's trace, which is loaded again if it was freed."""
        assert self.function
        with within_memory(self.cache.folder if self.cache else None):
            subject = self.subject()
            result = self.function(subject)
        if isinstance(self.function, AnalysisByName):
            result = self.function.lightened(result, self.among)
        return subject.identity, result

    def run_as_read(self) -> tuple[None, list[PartialResult]]:
        """`run`, with its result in the place where `read` has it."""
        return None, [self.run()]

    def subject(self) -> Subject:
        assert self.handle
        subject = self.handle.subject(self.trace_id, self.cache, self.steps)
        if self.file.input is WATCH_LOG:
            return replace(subject, beside=self._beside, has_later_attempt=self.file.has_later_attempt)
        return replace(subject, graph_captures=lambda: [subject.trace, *self._captures(subject.identity)])

    def _beside(self) -> list[tuple[Identity, Callable[[], Subject]]]:
        def read(file: DiscoveredFile) -> Subject:
            return load_handles(file, self.cache, None, "nothing")[0].subject(self.trace_id, self.cache, None)

        def identity(file: DiscoveredFile) -> Identity:
            place = file.run, file.name.worker, file.span, file.rank[0]
            return Identity(self.trace_id, file.source.path, *place, "file name", file.span_source, file.rank[1])

        return [(identity(file), partial(read, file)) for file in self.captures if file.lies_under(self.file)]

    def _captures(self, own: Identity) -> Iterator[Trace]:
        folder = own.path.rpartition("/")[0]
        for file in self.captures:
            is_near = file.source.path.startswith(folder and f"{folder}/") and file.source.path != own.path
            if is_near and (own.rank is None or file.rank[0] in (None, own.rank)):
                with suppress(FileError):
                    yield from load_traces(file.source, self.cache)
