"""Calls that make the host wait for the device, so that it cannot launch ahead."""

from collections.abc import Iterator

import numpy as np

from stepscope.advice.candidate import Candidate, Case
from stepscope.derive.nesting import nearest, outermost
from stepscope.model.arrays import Array, sum_by
from stepscope.model.kinds import Kind
from stepscope.model.message import say, sentences
from stepscope.model.units import duration
from stepscope.replay.graph import Change
from stepscope.replay.host_waits import Why


def propose(case: Case) -> Iterator[Candidate]:
    events, graph = case.trace.events, case.rank.graph
    for why, code, title in (
        (Why.SYNC, "host-sync", say("The host waits for the device")),
        (Why.UPLOAD, "blocking-copy", say("Copies to the device block the host")),
    ):
        calls = case.own(graph.waits.call[graph.waits.why == why])
        if not len(calls):
            continue
        amount, change = case.per_step(events.covered(calls)), Change(without_waits=(why,))
        callers, worst = _callers(case, calls)
        name = case.trace.names[events.name[worst]]
        evidence = say(
            "It is stopped {times}, most by {name}, for {portion}, after which the device has nothing queued.",
            times=case.times(np.unique(callers)),
            name=name,
            portion=case.portion(amount),
        )
        if why == Why.UPLOAD:
            # Fixed, the copy runs on a stream of its own, beside the previous step.
            waiting, work = graph.waits.call[graph.waits.why == why], graph.queues.event
            operators = events.operator[waiting]
            copies = (events.kind[work] == int(Kind.COPY)) & np.isin(events.operator[work], operators[operators >= 0])
            copies |= graph.queues.blocks & np.isin(graph.queues.call, waiting)
            change += Change(work=((copies, 0),))
            copying = duration(case.per_step(events.covered(graph.queues.event[copies])))
            evidence = sentences(evidence, say("The copies themselves take {time}.", time=copying))
        yield case.propose(code, title, evidence, change, amount, calls, where=worst)


def _callers(case: Case, calls: Array) -> tuple[Array, int]:
    """Each call's outermost operator, which is what the user wrote; and the longest one of the costliest name."""
    events, rows = case.trace.events, case.host.rows
    around = nearest(events, outermost(events, rows[events.kind[rows] == int(Kind.OP)]))[calls]
    callers = np.where(around >= 0, around, calls)
    name = sum_by(events.name[callers], events.duration[calls], len(case.trace.names)).argmax()
    return callers, int(callers[np.where(events.name[callers] == name, events.duration[calls], -1).argmax()])
