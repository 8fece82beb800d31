"""Copies to the device that hold the host until they are done."""

from dataclasses import replace

import numpy as np

from stepscope.derive.waits.table import Why
from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.waiting import waiting
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Kind
from stepscope.model.message import say
from stepscope.model.units import duration
from stepscope.replay.graph import Change


def propose(case: Case) -> Candidate | None:
    # Fixed, the copy runs on a stream of its own, beside the previous step.
    events, queues, waits = case.trace.events, case.rank.graph.queues, case.rank.graph.waits.rows
    if not len(calls := waits.event[waits.why == Why.UPLOAD]):
        return None
    operators = events.operator[calls][events.operator[calls] >= 0]
    copies = (events.kind[queues.event] == int(Kind.COPY)) & np.isin(events.operator[queues.event], operators)
    copies |= queues.blocks & np.isin(queues.call, calls)
    copying = duration(case.per_step(events.covered(queues.event[copies])))
    candidate = waiting(case, (Why.UPLOAD,), say("The copies themselves take {time}.", time=copying))
    return candidate and replace(candidate, change=Change(work=((copies, 0),), without_waits=(Why.UPLOAD,)))


RULE = FindingRule(
    code="blocking-copy",
    title=say("Copies to the device block the host"),
    advice=say("Use pin_memory=True and .to(device, non_blocking=True), on a second stream to overlap the step."),
    propose=propose,
    preconditions=(preconditions.why_no_device_work, preconditions.why_no_host_calls),
)
