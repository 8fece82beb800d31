"""Orders slices and finds which enclose which, before `derive` has worked out their nesting."""

import numpy as np

from stepscope.model.arrays import UNKNOWN, Ids, follow, latest_match
from stepscope.model.trace import Events

ROUNDING_NS = 2  # times are in picoseconds, and the JSON's starts and durations are rounded apart


def in_order(events: Events, rows: Ids, lane: Ids) -> Ids:
    """The order of `rows` by lane and time, the longer first."""
    return np.lexsort((-events.duration[rows], events.start[rows], lane))


def outermost(events: Events, rows: Ids) -> Ids:
    """Those of `rows` that start inside no other on their track, by track and time."""
    rows = events.timed(rows)
    rows = rows[in_order(events, rows, events.track[rows])]
    parts = np.split(rows, np.flatnonzero(np.diff(events.track[rows])) + 1)
    reached = [np.append(UNKNOWN, np.maximum.accumulate(events.end(part)))[:-1] for part in parts]
    return rows[events.start[rows] >= np.concatenate(reached)]


def enclosing(events: Events, outer: Ids, rows: Ids) -> Ids:
    """For each of `rows`, the one of `outer` that it starts in, else -1. Those of `outer` do not overlap."""
    found = follow(
        outer, latest_match(events.track[outer], events.start[outer], events.track[rows], events.start[rows])
    )
    return np.where(events.start[rows] < events.end(found), found, -1)
