"""The tables and findings of `hang`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import lru_cache

from stepscope.analyses.hang import wording
from stepscope.analyses.hang.blame import NEVER_ARRIVED, SKIPPED, Blame, Verdict
from stepscope.analyses.hang.job import Job
from stepscope.analyses.hang.rank_state import Call, RankState, ranks_of, state_of
from stepscope.findings.source import locate_stack
from stepscope.knowledge.python_frames import Frame
from stepscope.model.answer import Answer, ColumnSpecs, Row, Schema
from stepscope.model.finding import Finding
from stepscope.model.inputs import HANG_DUMP
from stepscope.model.message import listed, say, sentences, term
from stepscope.model.source_line import SourceLine
from stepscope.model.subject import Subject
from stepscope.model.units import number_ranges
from stepscope.sources.code import SourceRoot

_SEPARATE_FINDINGS = 2  # more culprits with one reason and one line share a finding
_CALL: ColumnSpecs = {
    "operation": ("text", "The collective, or send or recv."),
    "group": ("text", "Its process group: the description, if it has one, and the name."),
    "sequence": ("id", "Its number in that group."),
}
_PLACE: ColumnSpecs = {
    "file": ("text", "The file of the user's innermost frame."),
    "line": ("id", "The line in it."),
    "function": ("text", "The function."),
}
CULPRITS = Schema.of(
    "culprits",
    "The ranks at fault, the surest first.",
    rank=("id", "The rank."),
    reason=(
        "text",
        "never-arrived, skipped, mismatch, device-stopped, failed, no-dump, deadlock, unfinished, terminated or stuck.",
    ),
    is_certain=("flag", "False for a suspect: the dumps point to it, but allow another explanation."),
    **_CALL,
    **_PLACE,
    evidence=("text", "What shows it."),
).shown_as("Culprits", is_about_job=True)
RANKS = Schema.of(
    "ranks",
    "Every rank: its part in the hang, and the call that it waits in.",
    rank=("id", "The rank."),
    role=("text", "culprit, suspect, victim, waiting (for no known culprit), not waiting, or no dump."),
    waits_for=("id", "For a victim, the next rank on its shortest path to a culprit."),
    because_of=("id", "The culprit at the end of that path."),
    **_CALL,
    unfinished=("count", "How many calls it has issued and not finished."),
    step=("id", "The step that it was in, if the job was watched."),
    **_PLACE,
).shown_as("Ranks", is_about_job=True)
WAITS = Schema.of(
    "waits",
    "The unfinished calls that ranks have reached.",
    **_CALL,
    waiting=("text", "The ranks in it."),
    absent=("text", "The members that have not issued it, or left no dump."),
    queued=("text", "The members that have issued it behind another unfinished call."),
).shown_as("Unfinished calls", is_about_job=True)
STACKS = Schema.of(
    "stacks",
    "Every thread's stack in a watched job, innermost frame first. Ranks with the same stack share its rows.",
    on_ranks=("text", "The ranks that have this stack."),
    thread=("text", "The thread's name."),
    depth=("id", "0 for the innermost frame."),
    file=("text", "The frame's file."),
    line=_PLACE["line"],
    function=_PLACE["function"],
).shown_as("Stacks", is_about_job=True)
TABLES = (CULPRITS, RANKS, WAITS, STACKS)


def per_trace(subject: Subject, source_root: str | None) -> RankState | None:
    return state_of(subject) if subject.trace.input == HANG_DUMP.name else None


def merge(results: list[RankState | None], source_root: str | None) -> Answer:
    states, notes = _by_rank([*filter(None, results)])
    if not states:
        unsaved = say("A watched rank saves its state once no step has ended for --hang-after seconds.")
        return replace(Answer.empty(TABLES, *(notes or [unsaved])), needs_all_workers=True)
    report = _Report(Verdict(Job(states)), source_root)
    rows = report.culprits(), report.ranks(), report.waits(), report.stacks()
    tables = [schema.table(own) for schema, own in zip(TABLES, rows, strict=True)]
    return Answer(tables, [*notes, *report.notes()], list(report.findings()), needs_all_workers=True)


def _by_rank(results: list[RankState]) -> tuple[dict[int, RankState], list[str]]:
    """A dump's groups may tell its rank. What a watched job saved is preferred to a bare dump of the same rank."""
    states, unplaced = dict[int, RankState](), list[str]()
    for state in sorted(results, key=lambda state: not state.trigger):
        rank = state.identity.rank
        groups = sorted({text for name, text in state.members.items() if name and text}, key=len)
        possible = (
            [each for each in ranks_of(groups[0]) if all(f",{each}," in f",{text}," for text in groups[1:])]
            if groups
            else []
        )
        if len(possible) == 1 and rank not in possible:
            rank = possible[0]
        if rank is None or (possible and rank not in possible):
            unplaced.append(state.identity.worker)
        else:
            states.setdefault(rank, state)
    note = say(
        "Left out, since their ranks are unknown: {files}. End each file's name with its rank in the whole job.",
        files=listed(unplaced),
    )
    return dict(sorted(states.items())), [note] if unplaced else []


class _Report:
    def __init__(self, verdict: Verdict, source_root: str | None) -> None:
        self._verdict, self._job, root = verdict, verdict.job, SourceRoot(source_root)
        self._locate = lru_cache(maxsize=None)(lambda stack: locate_stack(stack, root))
        self._blamed = sorted(verdict.blamed.items(), key=lambda pair: (not pair[1].is_certain, pair[0]))

    def culprits(self) -> Iterator[Row]:
        for rank, blame in self._blamed:
            row = {"rank": rank, "reason": blame.reason, "is_certain": blame.is_certain}
            row |= self._call(blame.own or blame.expected) | _place(self._source(rank, blame))
            yield row | {"evidence": self._evidence(rank, blame)}

    def ranks(self) -> Iterator[Row]:
        verdict, roots = self._verdict, {rank: rank for rank in self._verdict.blamed}
        for rank, (_, nearer) in verdict.victims.items():
            roots[rank] = roots[nearer]
        for rank in sorted(self._job.ranks):
            state, blame = self._job.states.get(rank), verdict.blamed.get(rank)
            wait, awaited = verdict.victims.get(rank) or (next(iter(verdict.waits.of_rank.get(rank, ())), None), None)
            call = wait.call if wait else None
            if call and not call.is_message:
                call = self._job.collectives[call.group, call.sequence][rank]
            row: Row = {"rank": rank, "role": self._role(rank), "waits_for": awaited, **self._call(call)}
            row["because_of"] = None if blame else roots.get(rank)
            if state:
                row |= {"unfinished": len(self._job.unfinished[rank]), "step": state.step}
                row |= _place(self._line(state.stack or (call.stack if call else [])))
            yield row

    def waits(self) -> Iterator[Row]:
        for wait in self._verdict.waits.all:
            sides = {"waiting": wait.waiting, "absent": [] if wait.is_guess else wait.absent, "queued": wait.queued}
            yield self._call(wait.call) | {key: ",".join(number_ranges(own)) or None for key, own in sides.items()}

    def stacks(self) -> Iterator[Row]:
        sharing = defaultdict[tuple[str, tuple[Frame, ...]], list[int]](list)
        for rank, state in sorted(self._job.states.items(), key=lambda pair: pair[0] not in self._verdict.blamed):
            for thread in sorted(state.threads, key=lambda each: not (each.takes_steps or each.holds_lock)):
                sharing[thread.name, tuple(thread.stack)].append(rank)
        for (name, stack), ranks in sharing.items():
            shared = {"on_ranks": ",".join(number_ranges(ranks)), "thread": name}
            yield from (shared | {"depth": depth} | frame._asdict() for depth, frame in enumerate(stack))

    def findings(self) -> Iterator[Finding]:
        alike = defaultdict[tuple[str, bool, SourceLine | None], list[int]](list)
        for rank, blame in self._blamed:
            alike[blame.reason, blame.is_certain, self._source(rank, blame)].append(rank)
        for (reason, is_certain, source), ranks in alike.items():
            for own in [ranks] if len(ranks) > _SEPARATE_FINDINGS else [[rank] for rank in ranks]:
                blame, title = self._verdict.blamed[own[0]], wording.title(reason, own, is_certain)
                yield self._finding(title, self._evidence(own[0], blame), wording.advice(blame), own, source)
        if self._verdict.is_known_hung and not self._verdict.is_moving and not self._blamed:
            for wait in self._verdict.stalled[:1] or self._verdict.waits.all[:1]:
                evidence = say(
                    "No rank stands out: {ranks} started {call}, and it has not finished.",
                    ranks=wording.named(wait.waiting),
                    call=wording.described(self._job, wait.call),
                )
                source = self._line(self._job.states[wait.waiting[0]].stack)
                yield self._finding(say("A call never finished"), evidence, wording.HARDWARE, [], source)

    def notes(self) -> Iterator[str]:
        job, verdict = self._job, self._verdict
        if verdict.is_moving:
            yield say(
                "No step had ended for a while, but batches or collectives were still finishing, as in a long "
                "evaluation. The job saves its state again if they stop."
            )
        elif verdict.terminated and not verdict.is_known_hung:
            yield say(
                "SIGTERM ended {ranks}, perhaps in the middle of a healthy step.",
                ranks=wording.named(verdict.terminated),
            )
        elif verdict.stalled and not verdict.blamed and not verdict.is_known_hung:
            yield say(
                "Every member has started {call}, and none has finished it. That is normal in a running job. If this "
                "one hung, suspect the network or a device rather than the code.",
                call=wording.described(job, verdict.stalled[0].call),
            )
        if job.outdated:
            yield say(
                "The job went on after the dump of {ranks} was taken, so that says nothing of a hang.",
                ranks=wording.named(job.outdated),
            )
        if job.unwatched:
            yield say("Nothing is known of {ranks}, which --ranks left unwatched.", ranks=wording.named(job.unwatched))
        elif job.missing and not job.missing <= verdict.blamed.keys():
            yield say("There is no dump of {ranks}.", ranks=wording.named(job.missing))
        elif len(job.missing) > len(job.states):
            yield say("Most ranks have no dump here, so this says little. Gather the dumps of every machine.")
        if not any(state.calls or state.issued or state.trigger for state in job.states.values()):
            yield say("The dumps hold no calls. Set TORCH_FR_BUFFER_SIZE to 2000 or more, so that they are recorded.")
        if partial := [rank for rank, state in job.states.items() if state.lacks_calls and rank not in verdict.blamed]:
            yield say(
                "The dumps of {ranks} leave out calls that had not finished, so a culprit may be missed. Dump with "
                "collectives, and raise TORCH_FR_BUFFER_SIZE.",
                ranks=wording.named(partial),
            )
        if verdict.blamed and not any(state.trigger for state in job.states.values()):
            yield say("A flight recorder does not say what a rank is doing now. `stepscope watch` saves that too.")

    def _role(self, rank: int) -> str:
        if blame := self._verdict.blamed.get(rank):
            return term("culprit") if blame.is_certain else term("suspect")
        if rank in self._verdict.victims:
            return term("victim")
        if rank in self._job.missing:
            return term("no dump")
        return term("waiting") if self._job.unfinished[rank] else term("not waiting")

    def _call(self, call: Call | None) -> Row:
        if not call or not call.group.name:
            return {"operation": call and call.operation}
        return {
            "operation": call.operation,
            "group": wording.group_label(self._job, call.group),
            "sequence": call.sequence,
        }

    def _line(self, stack: list[Frame]) -> SourceLine | None:
        return self._locate(tuple(stack))

    def _source(self, rank: int, blame: Blame) -> SourceLine | None:
        """The call at fault; or else where the rank is; or else the call that it did not reach."""
        state = self._job.states.get(rank)
        missed = blame.expected.stack if blame.expected and blame.reason in (NEVER_ARRIVED, SKIPPED) else []
        return self._line((blame.own.stack if blame.own else []) or (state.stack if state else []) or missed)

    def _evidence(self, rank: int, blame: Blame) -> str:
        theirs = self._line(blame.expected.stack) if blame.expected else None
        where = theirs and say("The others' call is at {file}:{line}.", file=theirs.file, line=theirs.line)
        return sentences(wording.evidence(self._job, rank, blame), where or "")

    def _finding(self, title: str, evidence: str, advice: str, ranks: list[int], source: SourceLine | None) -> Finding:
        states = self._job.states
        identity = states[next((rank for rank in ranks if rank in states), min(states))].identity
        rank = ranks[0] if len(ranks) == 1 else None
        return Finding(
            "hang", title, evidence, advice, None, rank, source, identity.trace_id, [], identity.run, identity.span
        )


def _place(source: SourceLine | None) -> Row:
    return {key: value for key, value in asdict(source).items() if key in _PLACE} if source else {}
