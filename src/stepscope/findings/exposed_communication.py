"""Collectives that no compute hides."""

from dataclasses import replace

import numpy as np

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.model.finding import FindingRule
from stepscope.model.intervals import Intervals
from stepscope.model.message import say, sentences
from stepscope.replay.graph import Change, Link


def propose(case: Case) -> Candidate | None:
    events, graph = case.trace.events, case.rank.graph
    is_collective = graph.link[graph.work_edge(np.arange(len(graph.queues)))] == Link.COMMUNICATION
    rows = graph.queues.event[is_collective]
    collectives = graph.collectives
    running = Intervals.union_of(collectives.start, collectives.end)
    if not len(rows) or not case.matters(amount := case.per_step(running)):
        return None
    others = graph.queues.event[~is_collective]
    exposed = running - (events.covered(others) if len(others) else running - graph.blocked)
    own = case.own(rows)
    evidence = say(
        "Collectives run {times}, and for {portion} no compute runs beside them.",
        times=case.times(own),
        portion=case.portion(case.per_step(exposed)),
    )
    return case.candidate(
        evidence,
        Change(transfer=0),
        amount,
        own,
        where=int(graph.queues.call[is_collective][events.duration[rows].argmax()]),
    )


def with_absent_peers(candidate: Candidate, has_every_rank: bool) -> Candidate:
    """The observation alone, since no change to communication helps a rank that is waiting for a slower one."""
    unknown = say("Some of their ranks are absent or unmatched, so this may all be waiting for a slower one.")
    return replace(
        candidate,
        title=say("The step waits in collectives"),
        evidence=sentences(candidate.evidence, unknown),
        advice=say("Find whom they wait for before you change them: `comms` says why they could not be matched.")
        if has_every_rank
        else say("Record every rank, and give their traces together: `stragglers` then says whom they wait for."),
    )


RULE = FindingRule(
    code="exposed-communication",
    title=say("Communication is not hidden"),
    advice=say(
        "Overlap collectives with compute (async_op=True, smaller DDP buckets, FSDP prefetch), send less (16-bit "
        "gradients), or accumulate gradients under no_sync()."
    ),
    propose=propose,
    preconditions=(preconditions.why_no_collectives, preconditions.why_no_host_calls),
)
