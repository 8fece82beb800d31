"""The traces that a `Run` stands for, and the mapping of an analysis over them."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from stepscope.analyses.merging import concatenated
from stepscope.analyses.subject import Subject
from stepscope.engine.discovered_file import DiscoveredFile
from stepscope.engine.discovery import Discovery, discover
from stepscope.engine.loading import Keep, TraceHandle, keeping
from stepscope.engine.pooling import pooled
from stepscope.engine.registry import Analysis
from stepscope.engine.selection import Place, Ranges, Selection, nothing_matches
from stepscope.engine.tasks import AnalysisByName, PartialResult, PerTraceFunction, TraceTask
from stepscope.engine.threads import in_parallel, thread_count
from stepscope.model.answer import Answer
from stepscope.model.errors import FileError, UsageError
from stepscope.model.identity import Identity
from stepscope.model.message import say
from stepscope.sources.cache import Cache
from stepscope.sources.content import Progress
from stepscope.sources.overflow import overflowing

if TYPE_CHECKING:
    from stepscope.engine.cluster import Cluster

_MOST_FILES_ON_THREADS = 32
NOT_READ = "Not read: "  # starts the note for a file that failed

_Value = TypeVar("_Value")

# Told the bytes to be read; returns what to tell as they are.
StartProgress = Callable[[int], Progress]


def not_read(error: FileError) -> str:
    return say("Not read: {error}", error=str(error))


def place_of(found: DiscoveredFile) -> Place:
    return found.run, found.name.worker, found.rank[0], found.span


def _worth_reading(files: list[DiscoveredFile], selection: Selection) -> list[DiscoveredFile]:
    """The files that may hold a chosen trace. One with several workers has to be read to know them."""
    shared = [found for found in files if found.probe and found.probe.has_several_workers]
    if not shared:
        return selection.apply(files, place_of, keep_rankless=True)
    chosen = replace(selection, worker=None, rank=None).apply(files, place_of)
    kept = set(map(id, shared))
    with suppress(UsageError):
        kept.update(map(id, selection.apply(chosen, place_of, keep_rankless=True)))
    return [found for found in chosen if id(found) in kept] or selection.apply(chosen, place_of, keep_rankless=True)


def graph_captures(files: Iterable[DiscoveredFile]) -> tuple[DiscoveredFile, ...]:
    named = (found for found in files if "capture" in "/".join(found.source.path.split("/")[-2:]).lower())
    return tuple(found for found in named if found.status == "trace")


def failures(discovery: Discovery) -> list[FileError]:
    return [
        *discovery.errors,
        *(FileError(found.source.path, found.reason or "") for found in discovery.with_status("error")),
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
    cluster: "Cluster | None" = None
    # What was asked while the files were being read, and the replies that have not been used yet.
    asked: tuple[PerTraceFunction | None, dict[int, PartialResult]] = field(default_factory=lambda: (None, {}))

    @classmethod
    def load(
        cls,
        roots: list[tuple[str | None, str]],
        selection: Selection,
        cache: Cache | None,
        start_progress: StartProgress | None = None,
        *,
        precompute: PerTraceFunction | None = None,
        cluster: "Cluster | None" = None,
    ) -> Self:
        """With `precompute`, several files are each read, asked and let go in one visit."""
        discovery = discover(roots, cache)
        files = _worth_reading(discovery.with_status("trace"), selection)
        progress = start_progress(sum(found.source.size for found in files)) if start_progress else None
        question = precompute if len(files) > 1 or cluster else None
        keep: Keep = "nothing" if question or cluster else keeping(len(files), cache)
        unread = cls(roots, {}, failures(discovery), cache, selection.steps, graph_captures(discovery.files), cluster)
        visits = [unread._visit(number, found, None, question) for number, found in enumerate(files)]
        elsewhere = unread._elsewhere(TraceTask.read, visits) if keep == "nothing" else None

        members, replies = list[TraceHandle](), dict[int, PartialResult]()
        outcomes = elsewhere or in_parallel(lambda visit: visit.read(keep, progress), visits)
        for outcome, visit in zip(outcomes, visits, strict=True):
            if elsewhere and progress:
                progress(visit.file.source.size)
            if isinstance(outcome, FileError):
                unread.errors.append(outcome)
                continue
            # After a file that failed, or held several traces, the ids that were assumed are wrong.
            if visit.trace_id == len(members):
                replies |= enumerate(outcome[1], len(members))
            members += outcome[0]
        if not members:
            raise _why_nothing(roots, discovery, unread.errors)
        return replace(unread, members=dict(enumerate(members)), asked=(question, replies)).select(selection)

    def select(self, selection: Selection) -> Self:
        members = dict(selection.apply(list(self.members.items()), lambda item: item[1].place))
        if selection.steps is None:
            return replace(self, members=members)
        there = [run for member in members.values() for run in member.step_numbers]
        if not any(first <= high and low <= last for first, last in there for low, high in selection.steps):
            shown = next(iter(members.values())).step_numbers
            raise nothing_matches("step", (step for first, last in shown for step in range(first, last + 1)))
        return replace(self, members=members, steps=selection.steps)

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

    def analyse(self, analysis: Analysis, options: dict[str, Any]) -> Answer:
        replies = self.map(per_trace_function(analysis, options))
        merge = partial(analysis.merge, **options) if analysis.merge else concatenated
        with self.bounded():
            return self.with_read_errors(pooled(replies, merge))

    def bounded(self) -> AbstractContextManager[None]:
        """Within it, this thread's large arrays go to files rather than past the bound on memory."""
        return overflowing(self.cache.folder if self.cache else None)

    def map(self, question: Callable[[Subject], _Value]) -> list[tuple[Identity, _Value]]:
        """`question` and its replies may cross to another process, so both must pickle."""
        replies = self.asked[1] if question == self.asked[0] else {}
        known = {number: replies.pop(number) for number in self.members if number in replies}
        visits = [self._visit(n, each.file, each, question) for n, each in self.members.items() if n not in known]
        is_held = any(member.held for member in self.members.values())
        outcomes = (None if is_held else self._elsewhere(TraceTask.ask, visits)) or in_parallel(TraceTask.ask, visits)
        known |= {reply[0].trace_id: reply for reply in outcomes}
        return [known[number] for number in self.members]

    def with_read_errors(self, answer: Answer) -> Answer:
        return replace(answer, notes=[*answer.notes, *map(not_read, self.errors)])

    def subject(self, trace_id: int) -> Subject:
        member = self.members[trace_id]
        return self._visit(trace_id, member.file, member, None).subject()

    def _visit(
        self, trace_id: int, found: DiscoveredFile, member: TraceHandle | None, question: PerTraceFunction | None
    ) -> TraceTask:
        rank = member.rank if member else found.rank[0]
        captures = tuple(each for each in self.captures if rank is None or each.rank[0] in (None, rank))
        return TraceTask(trace_id, found, member, self.cache, self.steps, captures, question)

    def _elsewhere(self, work: Callable[[TraceTask], _Value], visits: list[TraceTask]) -> Iterator[_Value] | None:
        """On the cluster or in other processes; None where this one's threads will do, or alone can reach a file."""
        sources = [visit.file.source for visit in visits]
        if self.cluster and visits and all(source.is_lasting or source.is_remote for source in sources):
            return self.cluster.map(work, visits, [source.identity for source in sources])
        is_portable = all(source.is_lasting and not source.is_remote for source in sources)
        if len(visits) > _MOST_FILES_ON_THREADS and is_portable and thread_count() > 1:
            from stepscope.engine.processes import in_processes

            return in_processes(work, visits)
        return None


def per_trace_function(analysis: Analysis, options: dict[str, Any]) -> PerTraceFunction:
    if "source_root" in options:
        root = options["source_root"]
        if root is not None and not os.path.isdir(root):
            raise UsageError(f"the source root {root} is not a directory")
        with suppress(OSError):  # another machine has another working directory
            options = options | {"source_root": os.path.abspath(root or ".")}
    return AnalysisByName(analysis.name, options)


def _why_nothing(roots: list[tuple[str | None, str]], discovery: Discovery, errors: list[FileError]) -> FileError:
    if errors:
        others = f" (nor could {len(errors) - 1} more be read)" if len(errors) > 1 else ""
        return FileError(errors[0].path, errors[0].cause + others)
    skipped = "".join(
        f"; {found.source.path} was skipped, as {found.reason}" for found in discovery.with_status("skipped")[:1]
    )
    return FileError(", ".join(path for _, path in roots), f"no trace was found there{skipped}")
