"""What recording cost the host: modelled for stacks and shapes, and measured where unprofiled steps were timed."""

import numpy as np

from stepscope.model.arrays import Floats, Ids, Times, is_any
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind
from stepscope.model.trace import Trace

UNCERTAINTY = 0.5  # of the estimate, either way
# From `bench/overhead.py`: the most that one event costs, and its largest share of the time until the next.
_FRAME_NS, _FRAME_SHARE = 1200, 0.8
_SHAPE_NS, _SHAPE_SHARE = 1000, 0.5
_MOST_INTERVALS = 4096
# Before any measurement: what an operator or a launch costs to record, and how many times that could be believed.
_EVENT_NS, _MOST_TIMES = 2000, 4


def recording_overhead(trace: Trace, rows: Ids) -> Intervals:
    """The host time that stacks and shapes added to these events."""
    if trace.capture.framework != "pytorch":
        return Intervals.none()
    events = trace.events
    start = events.start[rows]
    time = _cost(start[events.kind[rows] == int(Kind.PYTHON)], _FRAME_NS, _FRAME_SHARE)
    if trace.capture.has_shapes:
        time |= _cost(start[events.kind[rows] == int(Kind.OP)], _SHAPE_NS, _SHAPE_SHARE)
    return time


def measured_overhead(
    trace: Trace, rows: Ids, modelled_ns: float, measured_ns: float, error_ns: float, stretch: float
) -> Intervals:
    """Spreads a measured cost evenly over these events. The noisier it is, the more the model counts.

    `stretch` is how much longer everything takes on this host for lack of a core.
    """
    kind = trace.events.kind[rows]
    is_call = is_any(kind, int(Kind.OP), int(Kind.RUNTIME))
    start = np.sort(trace.events.start[rows[is_call | (kind == int(Kind.PYTHON))]])
    expected = modelled_ns + _EVENT_NS * stretch * int(is_call.sum())
    if len(start) < 2 or not expected:
        return Intervals.none()
    weight = expected**2 / (expected**2 + error_ns**2)
    total = np.clip(expected + weight * (measured_ns - expected), 0, _MOST_TIMES * expected)
    # An event cannot have cost more than the time until the next, so the others make up for those that are close.
    room = _FRAME_SHARE * np.diff(start)
    ordered = np.sort(room)
    each = np.interp(
        total, np.append([0], ordered.cumsum() + ordered * np.arange(len(room))[::-1]), np.append([0], ordered)
    )
    return _as_intervals(start, np.minimum(room, min(each, _MOST_TIMES * total / len(room))))


def _cost(start: Times, most_ns: int, share: float) -> Intervals:
    """Where events follow each other closely, the host is fast and each costs less."""
    if len(start) < 2:
        return Intervals.none()
    start = np.sort(start)
    until_next = np.diff(start)
    cost = np.minimum(share * until_next, min(most_ns, 2 * float(np.median(until_next))))
    return _as_intervals(start, cost)


def _as_intervals(start: Times, cost: Floats) -> Intervals:
    """Neighbours share an interval."""
    firsts = np.arange(0, len(cost), len(cost) // _MOST_INTERVALS + 1)
    return Intervals.union_of(start[firsts], start[firsts] + np.add.reduceat(cost, firsts).astype(np.int64))
