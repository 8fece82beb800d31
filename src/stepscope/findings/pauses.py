"""What the findings share whose host time is marked by a role: loading, garbage collection, compilation, fallbacks."""

from stepscope.derive.nesting import outermost
from stepscope.derive.startup import startup_of
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.preconditions import marks
from stepscope.findings.sampled import in_loader_workers
from stepscope.model.kinds import Role
from stepscope.model.message import say, sentences
from stepscope.model.subject import Subject
from stepscope.replay.graph import Change


def pause(
    case: Case, role: Role, what: str, *, names_inner_frame: bool = False, unseen_ns: float = 0
) -> Candidate | None:
    """Proposes to remove the time in events with this role. `what` begins the evidence.

    `unseen_ns` is how much longer it is in unprofiled steps.
    """
    time = case.host.of_role(role) - startup_of(case.trace)[0]
    if not case.matters((amount := case.per_step(time)) + unseen_ns):
        return None
    rows = case.own(outermost(case.trace.events, case.host.events_with(role)))
    if not len(rows):  # they ran between the steps
        return None
    evidence = say("{what} {times}, for {portion}.", what=what, times=case.times(rows), portion=case.portion(amount))
    where = next(iter(case.holders.holding_most(time)), None) if names_inner_frame else None
    sampled = case.sampled_in(time)
    if role == Role.DATA_LOADING and (in_workers := in_loader_workers(case.trace)):
        sampled = in_workers
        evidence = sentences(evidence, say("Its workers are mostly in {frames}.", frames=sampled.described))
    return case.candidate(evidence, Change(host=((time, 0),)), amount, rows, where=where, sampled=sampled)


def unmarked(role: Role, subject: Subject) -> str | None:
    if marks(subject.trace, role):
        return None
    return say("Nothing in this trace marks such pauses. They would show as `host-bound`: forbid that instead.")
