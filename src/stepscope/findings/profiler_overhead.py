"""A step that is slow because of how it was recorded."""

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Kind
from stepscope.model.message import say
from stepscope.replay.graph import Change

_LEAST_SHARE = 0.25  # of the step. Less is only taken out of the other savings.


def propose(case: Case) -> Candidate | None:
    events, time = case.trace.events, case.rank.overhead
    if (amount := case.per_step(time)) <= _LEAST_SHARE * case.step_ns:
        return None
    kind = events.kind[case.own(case.host.rows)]
    frames, operators = (int((kind == int(each)).sum()) // len(case.steps) for each in (Kind.PYTHON, Kind.OP))
    if not frames and not case.trace.capture.has_shapes:
        return None  # nothing could be left out, and the step line gives both times
    advice = ""
    if frames > operators * case.trace.capture.has_shapes:
        what = say("{count:,} Python calls a step", count=frames)
    else:
        what = say("the input shapes of {count:,} operators a step", count=operators)
        advice = say("Take step times from a recording without --shapes (record_shapes=False).")
    evidence = say(
        "Recording {what} costs an estimated {portion}. The job itself does not pay that, so it is left out of the "
        "other savings.",
        what=what,
        portion=case.portion(amount),
    )
    return Candidate(evidence, Change(host=((time, 0),)), amount, [], None, advice=advice)


RULE = FindingRule(
    code="profiler-overhead",
    title=say("The profiler itself slows the step"),
    advice=say("Take step times from a recording without --stacks (with_stack=False), and use this one for its lines."),
    propose=propose,
    preconditions=(preconditions.why_no_operators,),
    is_recording_cost=True,
    least_share=_LEAST_SHARE,
)
