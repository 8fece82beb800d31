"""What recording Python stacks and input shapes cost the host. It is modelled: no trace records it."""

import numpy as np

from stepscope.model.arrays import Ids, Times
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind
from stepscope.model.trace import Trace

UNCERTAINTY = 0.5  # of the estimate, either way
# From `bench/overhead.py`: the most that one event costs, and its largest share of the time until the next.
_FRAME_NS, _FRAME_SHARE = 1200, 0.8
_SHAPE_NS, _SHAPE_SHARE = 1000, 0.5
_MOST_INTERVALS = 4096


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


def _cost(start: Times, most_ns: int, share: float) -> Intervals:
    """Where events follow each other closely, the host is fast and each costs less. Neighbours share an interval."""
    if len(start) < 2:
        return Intervals.none()
    start = np.sort(start)
    until_next = np.diff(start)
    cost = np.minimum(share * until_next, min(most_ns, 2 * float(np.median(until_next))))
    firsts = np.arange(0, len(cost), len(cost) // _MOST_INTERVALS + 1)
    return Intervals.union_of(start[firsts], start[firsts] + np.add.reduceat(cost, firsts).astype(np.int64))
