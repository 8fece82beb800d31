"""A host that cannot launch kernels as fast as the device runs them."""

import numpy as np

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.model.finding import FindingRule
from stepscope.model.message import say, sentences
from stepscope.model.units import duration
from stepscope.replay.graph import Change


def propose(case: Case) -> Candidate | None:
    events, time = case.trace.events, (case.host.dispatch | case.host_work.scattered) - case.explained
    work = case.own(case.rank.graph.queues.event[~case.rank.graph.queues.on_host])
    if not len(work) or not case.matters(amount := case.per_step(launching := time - case.rank.graph.blocked)):
        return None
    evidence = say(
        "The host takes {portion} to launch {count:,.0f} kernels and copies, which keep the device busy for "
        "{busy}; the median one runs for {median}.",
        portion=case.portion(amount),
        count=len(work) / len(case.steps),
        busy=duration(case.per_step(events.covered(work))),
        median=duration(float(np.median(events.duration[work]))),
    )
    if case.has_stacks and not case.rank.overhead.length:
        evidence = sentences(evidence, say("Stack recording adds to the host's share."))
    holders, where = case.holders, -1
    blamed = holders.blamed(holders.holding_most(launching)) if case.has_stacks else []
    if own := [row for row in blamed if holders.is_beside_the_model(row)]:
        where = own[0]
        evidence = sentences(evidence, say("Most of that time is in {name}.", name=holders.function(where)))
    shortest = work[np.argsort(events.duration[work], kind="stable")[:20]]
    return case.candidate(evidence, Change(host=((time, 0),)), amount, shortest, where=where)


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
