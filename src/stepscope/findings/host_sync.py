"""A host that waits for the device's results."""

from dataclasses import replace

from stepscope.derive.waits.table import SYNCS, Why
from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.waiting import uploads_only_scalars, waiting
from stepscope.model.finding import FindingRule
from stepscope.model.message import say


def propose(case: Case) -> Candidate | None:
    if not uploads_only_scalars(case):
        return waiting(case, SYNCS)
    found = waiting(case, (*SYNCS, Why.UPLOAD), say("Uploads of a few bytes wait for the device too, and are counted."))
    waits = case.rank.graph.waits
    if found and waits.blocked(waits.rows.why == Why.UPLOAD).length > waits.for_device.length / 2:
        advice = say("Make small tensors on the device or before the loop, or upload them with non_blocking=True.")
        return replace(found, advice=advice)
    return found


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
