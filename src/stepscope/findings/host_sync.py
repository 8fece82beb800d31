"""A host that waits for the device's results."""

from stepscope.derive.waits.table import SYNCS
from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.waiting import waiting
from stepscope.model.finding import FindingRule
from stepscope.model.message import say


def propose(case: Case) -> Candidate | None:
    return waiting(case, SYNCS)


RULE = FindingRule(
    code="host-sync",
    title=say("The host waits for the device"),
    advice=say(
        "Keep values on the device, and read them every few steps. Look for .item(), .cpu(), print and `if` on "
        "tensors, boolean masks and synchronize()."
    ),
    propose=propose,
    preconditions=(preconditions.why_no_device_work, preconditions.why_no_host_calls),
)
