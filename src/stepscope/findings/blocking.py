"""Calls that make the host wait for the device, so that it cannot launch ahead."""

from collections.abc import Iterator

import numpy as np

from stepscope.derive.nesting import nearest, outermost
from stepscope.derive.waits.table import SYNCS, Certainty, Waits, Why
from stepscope.findings.candidate import Candidate, Case
from stepscope.model.arrays import Array, sum_by
from stepscope.model.kinds import Kind
from stepscope.model.message import say, sentences
from stepscope.model.units import duration
from stepscope.replay.graph import Change

_INFERRED = {
    Why.POLL: say("a loop that polls the device"),
    Why.THREAD: say("another thread, which waits for the device"),
    Why.SPIN: say("a wait that leaves no event, and ends with the device's work"),
}


def propose(case: Case) -> Iterator[Candidate]:
    events, graph = case.trace.events, case.rank.graph
    waits = graph.waits.rows
    for whys, code, title in (
        (SYNCS, "host-sync", say("The host waits for the device")),
        ((Why.UPLOAD,), "blocking-copy", say("Copies to the device block the host")),
    ):
        is_chosen = np.isin(waits.why, whys) & (waits.certainty >= Certainty.LIKELY)
        own = waits.take(is_chosen & np.isin(_steps_of(case, waits), case.steps))
        if not len(own):
            continue
        amount, change = case.per_step(graph.waits.blocked(is_chosen)), Change(without_waits=whys)
        callers, worst = _callers(case, own)
        evidence = say(
            "It is stopped {times}, most by {name}, for {portion}, after which the device has nothing queued.",
            times=case.times(np.unique(callers)),
            name=_INFERRED.get(Why(own.why[worst])) or case.trace.names[events.name[callers[worst]]],
            portion=case.portion(amount),
        )
        if Why.UPLOAD in whys:
            # Fixed, the copy runs on a stream of its own, beside the previous step.
            waiting, work = waits.event[is_chosen], graph.queues.event
            operators = events.operator[waiting]
            copies = (events.kind[work] == int(Kind.COPY)) & np.isin(events.operator[work], operators[operators >= 0])
            copies |= graph.queues.blocks & np.isin(graph.queues.call, waiting)
            change += Change(work=((copies, 0),))
            copying = duration(case.per_step(events.covered(graph.queues.event[copies])))
            evidence = sentences(evidence, say("The copies themselves take {time}.", time=copying))
        yield case.propose(code, title, evidence, change, amount, own.event, where=int(callers[worst]))


def _steps_of(case: Case, waits: Waits) -> Array:
    return np.searchsorted(case.trace.steps.host_start, waits.begin, "right") - 1


def _callers(case: Case, waits: Waits) -> tuple[Array, int]:
    """Each wait's outermost operator, which is what the user wrote; and the longest wait of the costliest name."""
    events, rows, length = case.trace.events, case.host.rows, waits.end - waits.begin
    around = nearest(events, outermost(events, rows[events.kind[rows] == int(Kind.OP)]))[waits.event]
    callers = np.where(around >= 0, around, waits.event)
    name = sum_by(events.name[callers], length, len(case.trace.names)).argmax()
    return callers, int(np.where(events.name[callers] == name, length, -1).argmax())
