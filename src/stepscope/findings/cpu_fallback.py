"""Operators that the device lacks, and that run on the host."""

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.pauses import pause
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Role
from stepscope.model.message import say
from stepscope.model.subject import Subject


def propose(case: Case) -> Candidate | None:
    return pause(case, Role.CPU_FALLBACK, say("A fallback happens"))


def _unrecorded(subject: Subject) -> str | None:
    if preconditions.marks(subject.trace, Role.CPU_FALLBACK):
        return None
    return subject.advised(say("This trace does not record fallbacks"), "cpu-fallback")


RULE = FindingRule(
    code="cpu-fallback",
    title=say("Operators fall back to the CPU"),
    advice=say("Replace the operator with one that the device has, or change its data type."),
    propose=propose,
    preconditions=(_unrecorded, preconditions.why_no_host_calls),
    is_sporadic=True,
)
