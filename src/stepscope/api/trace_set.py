"""The traces that a `Run` stands for, and the mapping of an analysis over them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

from stepscope.analyses.merging import concatenated
from stepscope.analyses.subject import Subject
from stepscope.api.discovery import Discovery, Found, discover
from stepscope.api.loading import Member, in_parallel, load_members, load_traces
from stepscope.api.pooling import pooled
from stepscope.api.registry import Analysis
from stepscope.api.selection import Place, Ranges, Selection, nothing_matches
from stepscope.model.answer import Answer
from stepscope.model.errors import FileError, UsageError
from stepscope.model.identity import Identity
from stepscope.model.message import say
from stepscope.model.trace import Trace
from stepscope.sources.cache import Cache
from stepscope.sources.content import Progress

NOT_READ = "Not read: "  # starts the note for a file that failed

_Value = TypeVar("_Value")

# Told the bytes to be read; returns what to tell as they are.
Expect = Callable[[int], Progress]


def not_read(error: FileError) -> str:
    return say("Not read: {error}", error=str(error))


def place_of(found: Found) -> Place:
    return found.run, found.name.worker, found.rank[0], found.span


def _worth_reading(files: list[Found], selection: Selection) -> list[Found]:
    """The files that may hold a chosen trace. One with several workers has to be read to know them."""
    shared = [found for found in files if found.probe and found.probe.has_several_workers]
    if not shared:
        return selection.apply(files, place_of, keep_rankless=True)
    chosen = replace(selection, worker=None, rank=None).apply(files, place_of)
    kept = set(map(id, shared))
    with suppress(UsageError):
        kept.update(map(id, selection.apply(chosen, place_of, keep_rankless=True)))
    return [found for found in chosen if id(found) in kept] or selection.apply(chosen, place_of, keep_rankless=True)


def graph_captures(files: Iterable[Found]) -> tuple[Found, ...]:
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
    members: dict[int, Member]  # by trace id
    errors: list[FileError]
    cache: Cache | None
    steps: Ranges | None = None
    # Files whose path speaks of a capture. They may explain a chosen trace's graphs without being chosen themselves.
    captures: tuple[Found, ...] = ()

    @classmethod
    def load(
        cls,
        roots: list[tuple[str | None, str]],
        selection: Selection,
        cache: Cache | None,
        expect: Expect | None = None,
    ) -> Self:
        discovery = discover(roots, cache)
        chosen = _worth_reading(discovery.with_status("trace"), selection)
        progress = expect(sum(found.source.size for found in chosen)) if expect else None

        def attempt(found: Found) -> list[Member] | FileError:
            try:
                return load_members(found, cache, progress, len(chosen))
            except FileError as error:
                return error

        members, errors = list[Member](), failures(discovery)
        for outcome in in_parallel(attempt, chosen):
            if isinstance(outcome, FileError):
                errors.append(outcome)
            else:
                members += outcome
        if not members:
            raise _why_nothing(roots, discovery, errors)
        captures = graph_captures(discovery.files)
        return cls(roots, dict(enumerate(members)), errors, cache, captures=captures).select(selection)

    def select(self, selection: Selection) -> Self:
        members = dict(selection.apply(list(self.members.items()), lambda item: item[1].place))
        chosen = replace(self, members=members, steps=self.steps if selection.steps is None else selection.steps)
        if selection.steps is not None and not any(chosen.subject(number).chosen_steps.any() for number in members):
            raise nothing_matches("step", chosen.subject(next(iter(members))).trace.steps.number.tolist())
        return chosen

    def recordings(self) -> dict[tuple[str, int], Self]:
        """The traces of each run and span."""
        groups: dict[tuple[str, int], dict[int, Member]] = {}
        for number, member in self.members.items():
            groups.setdefault((member.found.run, member.found.span), {})[number] = member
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
        module = analysis.module

        merge = partial(module.merge, **options) if hasattr(module, "merge") else concatenated
        return self.noted(pooled(self.mapped(partial(module.per_trace, **options)), merge))

    def mapped(self, per_trace: Callable[[Subject], _Value]) -> list[tuple[Identity, _Value]]:
        def answer(trace_id: int) -> tuple[Identity, _Value]:
            subject = self.subject(trace_id)
            return subject.identity, per_trace(subject)

        return list(in_parallel(answer, list(self.members)))

    def noted(self, answer: Answer) -> Answer:
        return replace(answer, notes=[*answer.notes, *map(not_read, self.errors)])

    def subject(self, trace_id: int) -> Subject:
        member = self.members[trace_id]
        subject = member.subject(trace_id, self.cache, self.steps)
        return replace(subject, graph_captures=lambda: [subject.trace, *self._captures_beside(member)])

    def _captures_beside(self, member: Member) -> Iterator[Trace]:
        folder = member.found.source.path.rpartition("/")[0]
        for found in self.captures:
            is_near = (
                found.source.path.startswith(folder and f"{folder}/") and found.source.path != member.found.source.path
            )
            if is_near and (member.rank is None or found.rank[0] in (None, member.rank)):
                with suppress(FileError):
                    yield from load_traces(found.source, self.cache)


def _why_nothing(roots: list[tuple[str | None, str]], discovery: Discovery, errors: list[FileError]) -> FileError:
    if errors:
        others = f" (nor could {len(errors) - 1} more be read)" if len(errors) > 1 else ""
        return FileError(errors[0].path, errors[0].cause + others)
    skipped = "".join(
        f"; {found.source.path} was skipped, as {found.reason}" for found in discovery.with_status("skipped")[:1]
    )
    return FileError(", ".join(path for _, path in roots), f"no trace was found there{skipped}")
