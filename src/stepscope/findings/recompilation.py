"""Compilation after the first step."""

from functools import partial

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.pauses import pause
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import say
from stepscope.model.subject import Subject


def propose(case: Case) -> Candidate | None:
    # To compile once, in the first step recorded, is what a healthy job does.
    if (case.trace.events.step[case.own(case.host.events_with(Role.COMPILATION))] == 0).all():
        return None
    return pause(case, Role.COMPILATION, say("The compiler runs"))


def _unrecorded(subject: Subject) -> str | None:
    trace = subject.trace
    if preconditions.marks(trace, Role.COMPILATION) or (
        trace.capture.annotates_compilation and preconditions.has(trace, Kind.OP)
    ):
        return None
    return say("This trace does not record compilation.")


RULE = FindingRule(
    code="recompilation",
    title=say("Compilation goes on after warm-up"),
    advice=say(
        "Find the failing guard with TORCH_LOGS=recompiles. Pad inputs to a few shapes or mark them dynamic, and "
        "pass changing numbers as tensors."
    ),
    propose=propose,
    preconditions=(
        _unrecorded,
        partial(preconditions.why_too_few_steps, "recompilation", 2),
        preconditions.why_no_host_calls,
    ),
    is_sporadic=True,
    straggler_reason="compilation",
)
