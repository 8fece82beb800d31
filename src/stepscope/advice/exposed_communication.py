"""Collectives that no compute hides."""

from collections.abc import Iterator

import numpy as np

from stepscope.advice.candidate import Candidate, Case
from stepscope.model.message import say
from stepscope.replay.graph import Change, Link


def propose(case: Case) -> Iterator[Candidate]:
    events, graph = case.trace.events, case.rank.graph
    is_collective = graph.link[graph.work_edge(np.arange(len(graph.queues)))] == Link.COMMUNICATION
    rows = graph.queues.event[is_collective]
    running = events.covered(rows)
    if not case.matters(amount := case.per_step(running)):
        return
    others = graph.queues.event[~is_collective]
    exposed = running - (events.covered(others) if len(others) else running - graph.waits.still)
    own = case.own(rows)
    evidence = say(
        "Collectives run {times}, and for {portion} no compute runs beside them. Where a peer's trace is "
        "absent, that includes waiting for it.",
        times=case.times(own),
        portion=case.portion(case.per_step(exposed)),
    )
    yield case.propose(
        "exposed-communication",
        say("Communication is not hidden"),
        evidence,
        Change(work=((is_collective, 0),)),
        amount,
        own,
        where=int(graph.queues.call[is_collective][events.duration[rows].argmax()]),
    )
