"""A host that cannot launch kernels as fast as the device runs them."""

import numpy as np

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.model.finding import FindingRule
from stepscope.model.message import say, sentences
from stepscope.model.units import duration
from stepscope.replay.graph import Change


def propose(case: Case) -> Candidate | None:
    events, time = case.trace.events, case.host.dispatch
    work = case.own(case.rank.graph.queues.event[~case.rank.graph.queues.on_host])
    if not len(work) or not case.matters(amount := case.per_step(time - case.rank.graph.blocked)):
        return None
    evidence = say(
        "The host takes {portion} to launch {count:,.0f} kernels and copies, which keep the device busy for "
        "{busy}; the median one runs for {median}.",
        portion=case.portion(amount),
        count=len(work) / len(case.steps),
        busy=duration(case.per_step(events.covered(work))),
        median=duration(float(np.median(events.duration[work]))),
    )
    if case.has_stacks:
        evidence = sentences(evidence, say("Stack recording adds to the host's share."))
    shortest = work[np.argsort(events.duration[work], kind="stable")[:20]]
    return case.candidate(evidence, Change(host=((time, 0),)), amount, shortest, where=-1)


RULE = FindingRule(
    code="launch-bound",
    title=say("The device outruns the launches"),
    advice=say(
        "Launch fewer, larger kernels: raise the batch size, use torch.compile(mode='reduce-overhead') or CUDA "
        "graphs, and a fused optimizer."
    ),
    propose=propose,
    preconditions=(preconditions.why_no_device_work, preconditions.why_no_host_calls),
    is_residual=True,  # free launches would make up for any other delay on the host
)
