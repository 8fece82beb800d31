"""Python's garbage collector, which stops every thread."""

from functools import partial

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.pauses import pause, unmarked
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Role
from stepscope.model.message import say


def propose(case: Case) -> Candidate | None:
    return pause(case, Role.GARBAGE_COLLECTION, say("Python's collector runs"))


RULE = FindingRule(
    code="garbage-collection",
    title=say("Garbage collection stops the host"),
    advice=say(
        "Call gc.freeze() after set-up, or gc.disable() and collect every few hundred steps, on all ranks at once."
    ),
    propose=propose,
    preconditions=(partial(unmarked, Role.GARBAGE_COLLECTION), preconditions.why_no_host_calls),
    is_sporadic=True,
    straggler_reason="garbage-collection",
)
