"""What the findings share in which the host waits for the device, and so cannot launch ahead."""

import numpy as np

from stepscope.derive.idle_server import idle_time
from stepscope.derive.nesting import nearest, outermost
from stepscope.derive.waits.table import Certainty, Waits, Why
from stepscope.findings.candidate import Candidate, Case
from stepscope.model.arrays import Ids, Mask, sum_by
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import say, sentences
from stepscope.replay.graph import Change

_INFERRED = {
    Why.POLL: say("a loop that polls the device"),
    Why.THREAD: say("another thread, which waits for the device"),
    Why.SPIN: say("a wait that leaves no event, and ends with the device's work"),
}
_LARGEST_SCALAR_BYTES = 1024


def blocking_uploads(case: Case) -> Mask:
    """A mask over the graph's queues, of the uploads that the host waited for."""
    events, queues, waits = case.trace.events, case.rank.graph.queues, case.rank.graph.waits.rows
    calls = waits.event[waits.why == Why.UPLOAD]
    operators = events.operator[calls][events.operator[calls] >= 0]
    copies = (events.kind[queues.event] == int(Kind.COPY)) & np.isin(events.operator[queues.event], operators)
    chosen: Mask = copies | (queues.blocks & np.isin(queues.call, calls))
    return chosen


def uploads_only_scalars(case: Case) -> bool:
    """Then the copying costs nothing, and each upload is a sync in disguise."""
    trace, copies = case.trace, case.rank.graph.queues.event[blocking_uploads(case)]
    sizes = trace.arguments.as_floats(trace.cells(copies, "bytes"))
    return len(sizes) > 0 and bool((sizes <= _LARGEST_SCALAR_BYTES).all())


def waiting(case: Case, whys: tuple[Why, ...], *more: str) -> Candidate | None:
    """Proposes to remove the waits of these kinds, but for the allocator's. `more` is further evidence."""
    events, graph, waits = case.trace.events, case.rank.graph, case.rank.graph.waits.rows
    if case.matters(case.per_step(idle_time(case.trace))):
        return None  # a host that went on would only wait longer for the next request
    removed = np.isin(waits.why, whys) & (events.role[waits.event] != int(Role.ALLOCATION))
    is_chosen = removed & (waits.certainty >= Certainty.LIKELY)
    step = np.searchsorted(case.trace.steps.host_start, waits.begin, "right") - 1
    if not len(own := waits.take(is_chosen & np.isin(step, case.steps))):
        return None
    amount, (callers, worst) = case.per_step(graph.waits.blocked(is_chosen)), _callers(case, own)
    evidence = say(
        "It is stopped {times}, most by {name}, for {portion}, after which the device has nothing queued.",
        times=case.times(np.unique(callers)),
        name=_INFERRED.get(Why(own.why[worst])) or case.trace.names[events.name[callers[worst]]],
        portion=case.portion(amount),
    )
    change = Change(without_waits=(removed,))
    sampled = case.sampled_in(graph.waits.blocked(is_chosen))
    return case.candidate(
        sentences(evidence, *more), change, amount, own.event, where=int(callers[worst]), sampled=sampled
    )


def _callers(case: Case, waits: Waits) -> tuple[Ids, int]:
    """Each wait's outermost operator, which is what the user wrote; and the longest wait of the costliest name."""
    events, rows, length = case.trace.events, case.host.rows, waits.end - waits.begin
    around = nearest(events, outermost(events, rows[events.kind[rows] == int(Kind.OP)]))[waits.event]
    callers = np.where(around >= 0, around, waits.event)
    name = sum_by(events.name[callers], length, len(case.trace.names)).argmax()
    return callers, int(np.where(events.name[callers] == name, length, -1).argmax())
