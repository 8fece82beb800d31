"""Copies between host and device that hold the host until they are done, or that hold up the device."""

from dataclasses import replace

from stepscope.derive.waits.table import Why
from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.waiting import blocking_uploads, uploads_only_scalars, waiting
from stepscope.knowledge.pytorch_names import stays_on_devices
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Kind
from stepscope.model.message import say
from stepscope.model.units import duration
from stepscope.replay.graph import Change


def propose(case: Case) -> Candidate | None:
    return _holding_the_host(case) or _holding_the_device(case)


def _holding_the_host(case: Case) -> Candidate | None:
    # Fixed, the copy runs on a stream of its own, beside the previous step.
    if not (case.rank.graph.waits.rows.why == Why.UPLOAD).any() or uploads_only_scalars(case):
        return None
    copies = blocking_uploads(case)
    copying = duration(case.per_step(case.trace.events.covered(case.rank.graph.queues.event[copies])))
    found = waiting(case, (Why.UPLOAD,), say("The copies themselves take {time}.", time=copying))
    return found and replace(found, change=Change(work=((copies, 0),)) + (found.change or Change()))


def _holding_the_device(case: Case) -> Candidate | None:
    events, work = case.trace.events, case.rank.graph.queues.event
    copies = events.kind[work] == int(Kind.COPY)
    copies[copies] = ~case.trace.names.classify(events.name[work[copies]], stays_on_devices, bool)
    if not copies.any():
        return None
    exposed = events.covered(work[copies]) - events.covered(work[~copies])
    if not case.matters(amount := case.per_step(exposed)):
        return None
    own = case.own(work[copies])
    evidence = say(
        "Copies run {times}, and for {portion} no compute runs beside them.",
        times=case.times(own),
        portion=case.portion(amount),
    )
    advice = say("Copy less, or start each copy ahead of its use, on a stream of its own, so that compute hides it.")
    title = say("The device waits for copies")
    return case.candidate(evidence, Change(work=((copies, 0),)), amount, own, title=title, advice=advice)


RULE = FindingRule(
    code="blocking-copy",
    title=say("Copies to the device block the host"),
    advice=say("Use pin_memory=True and .to(device, non_blocking=True), on a second stream to overlap the step."),
    propose=propose,
    preconditions=(preconditions.why_no_device_work, preconditions.why_no_host_calls),
)
