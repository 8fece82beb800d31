"""Orders slices and finds which enclose which, before `derive` has worked out their nesting."""

import numpy as np

from stepscope.model.arrays import UNKNOWN, Ids, Integers, follow, latest_match, split_by
from stepscope.model.trace import Events


def in_order(events: Events, rows: Ids, lane: Ids) -> Ids:
    """The order of `rows` by lane and time, the longer first."""
    return np.lexsort((-events.duration[rows], events.start[rows], lane))


def outermost(events: Events, rows: Ids) -> Ids:
    """Those of `rows` that start inside no other on their track, by track and time."""
    rows = events.timed(rows)
    return outermost_by_lane(events, rows, events.track[rows])


def outermost_by_lane(events: Events, rows: Ids, lane: Ids) -> Ids:
    order = in_order(events, rows, lane)
    parts = split_by(rows := rows[order], lane[order])
    reached = [np.append([UNKNOWN], np.maximum.accumulate(events.end(part)))[:-1] for part in parts]
    return rows[events.start[rows] >= np.concatenate(reached)]


def latest(events: Events, offered: Ids, keys: Integers, rows: Ids, wanted: Integers, *, or_next: bool = False) -> Ids:
    """For each of `rows`, the last of `offered` to start by then with the wanted key, else -1; see `latest_match`."""
    return follow(offered, latest_match(keys, events.start[offered], wanted, events.start[rows], or_next=or_next))


def enclosing(events: Events, outer: Ids, rows: Ids) -> Ids:
    """For each of `rows`, the one of `outer` that it starts in, else -1. Those of `outer` do not overlap."""
    found = latest(events, outer, events.track[outer], rows, events.track[rows])
    return np.where(events.start[rows] < events.end(found), found, -1)
