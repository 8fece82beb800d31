"""The work on one file or trace, as plain data that another process or machine can be given."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from stepscope.analyses.subject import Subject
from stepscope.engine.discovered_file import DiscoveredFile
from stepscope.engine.loading import Keep, TraceHandle, load_handles, load_traces
from stepscope.engine.registry import ANALYSES
from stepscope.engine.selection import Ranges
from stepscope.model.errors import FileError
from stepscope.model.identity import Identity
from stepscope.model.trace import Trace
from stepscope.sources.cache import Cache
from stepscope.sources.content import Progress
from stepscope.sources.overflow import overflowing

PerTraceFunction = Callable[[Subject], Any]
PartialResult = tuple[Identity, Any]


@dataclass(frozen=True)
class AnalysisByName:
    """By name, so that its module loads only where and when it runs."""

    name: str
    options: dict[str, Any]

    def __call__(self, subject: Subject) -> Any:
        return ANALYSES[self.name].per_trace(subject, **self.options)


@dataclass(frozen=True)
class TraceTask:
    trace_id: int  # of the file's first trace, while it is unread
    file: DiscoveredFile
    member: TraceHandle | None
    cache: Cache | None
    steps: Ranges | None
    captures: tuple[DiscoveredFile, ...]  # files that may hold the capture of a graph that it replays
    question: PerTraceFunction | None

    def read(
        self, keep: Keep = "nothing", progress: Progress | None = None
    ) -> tuple[list[TraceHandle], list[PartialResult]] | FileError:
        """Asks its question while the file is at hand, so that nothing of it need stay."""
        try:
            members = load_handles(self.file, self.cache, progress, keep)
        except FileError as error:
            return error
        visits = (replace(self, trace_id=number, member=each) for number, each in enumerate(members, self.trace_id))
        replies = [visit.ask() for visit in visits if self.question]
        return [replace(each, held=None) for each in members] if keep == "nothing" else members, replies

    def ask(self) -> PartialResult:
        assert self.question
        subject = self.subject()
        with overflowing(self.cache.folder if self.cache else None):
            return subject.identity, self.question(subject)

    def subject(self) -> Subject:
        assert self.member
        subject = self.member.subject(self.trace_id, self.cache, self.steps)
        return replace(subject, graph_captures=lambda: [subject.trace, *self._captures(subject.identity)])

    def _captures(self, own: Identity) -> Iterator[Trace]:
        folder = own.path.rpartition("/")[0]
        for found in self.captures:
            is_near = found.source.path.startswith(folder and f"{folder}/") and found.source.path != own.path
            if is_near and (own.rank is None or found.rank[0] in (None, own.rank)):
                with suppress(FileError):
                    yield from load_traces(found.source, self.cache)
