"""Parents, depths, frames and self time."""

import numpy as np

from stepscope import _native
from stepscope.derive.forest import Forest
from stepscope.model.arrays import Array, Ids, Integers, Times, follow, sum_by, take
from stepscope.model.cores import threads_for
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Events, Links, Trace
from stepscope.sources.scratch import Scratch

_SAMPLE = 20_000


def nest(trace: Trace, links: Links, scratch: Scratch) -> None:
    events = trace.events
    nests = np.array([track.nests for track in trace.tracks], bool)
    # Kinds are numbered from the outside in, with Python frames at the scanner's frame level.
    level = np.where(take(nests, events.track), events.kind, np.uint8(_native.FLAT_LEVEL))
    level[events.role == int(Role.PROFILER)] = _native.FLAT_LEVEL
    events.order, events.parent, events.depth, events.frame = (scratch.empty(len(events), np.int32) for _ in range(4))
    events.self_time = scratch.empty(len(events), np.int64)
    trace.trust.crossing_slices = _native.nest(
        events.track,
        *(links.nesting_times or (events.start, events.duration)),
        level,
        len(trace.tracks),
        _writes_children_first(events),
        events.order,
        events.parent,
        events.depth,
        events.frame,
        events.self_time,
        threads_for(len(events)),
    )
    if links.nesting_times:
        children = np.flatnonzero(events.parent >= 0)
        inside = sum_by(events.parent[children], events.known_duration(children), len(events))
        events.self_time[:] = np.where(events.duration < 0, -1, np.maximum(events.duration - inside, 0))
    # A phase within a phase, such as a layer within the forward pass, is part of the outer one.
    if len(phases := events.of_kind(Kind.PHASE)):
        events.kind[np.setdiff1d(events.placed(phases), outermost(events, phases), assume_unique=True)] = Kind.OTHER
    if len(trace.memory.owner) < len(trace.memory.start):
        trace.memory.owner = enclosing(events, trace.memory.track, trace.memory.start)


def _writes_children_first(events: Events) -> bool:
    """Some writers list a slice when it ends. Their habit decides which of two slices with equal times is outside."""
    rows = events.timed(np.flatnonzero(np.isin(events.kind[:_SAMPLE], (Kind.OP, Kind.OTHER))))
    same_track = np.diff(events.track[rows]) == 0
    later_start, later_end = np.diff(events.start[rows]), np.diff(events.end(rows))
    child_follows = same_track & (later_start > 0) & (later_end < 0)
    parent_follows = same_track & (later_start < 0) & (later_end > 0)
    return bool(parent_follows.sum() > child_follows.sum())


def nearest(events: Events, rows: Ids) -> Ids:
    """For every event, the innermost of `rows` that is it or contains it, else -1."""
    found = np.full(len(events), -1, np.int32)
    found[rows] = rows
    _native.inherit(events.order, events.parent, found)
    return found


def outermost(events: Events, rows: Ids) -> Ids:
    """Those of `rows` that no other of them contains, in order of time."""
    rows = events.placed(rows)
    if len(rows):
        parent = events.parent[rows]
        rows = rows[(parent < 0) | (nearest(events, rows)[parent] < 0)]
    return rows[np.argsort(events.start[rows], kind="stable")]


def enclosing(events: Events, track: Ids, time: Times, *, frames: bool = False) -> Ids:
    """The innermost event, or with `frames` the innermost Python frame, on each track at each time; else -1."""
    on_track = np.zeros(max(events.track.max(initial=0), track.max(initial=0)) + 1, bool)
    on_track[track] = True
    in_tree = ((events.kind == int(Kind.PYTHON)) == frames) & (events.role != int(Role.PROFILER))
    rows = events.in_order(in_tree & take(on_track, events.track))
    # The times are nested as slices of no length.
    columns = [(events.track, track), (events.start, time), (events.duration, np.zeros(len(time), np.int64))]
    lane, start, duration = (np.append(own[rows], asked.astype(own.dtype)) for own, asked in columns)
    return follow(rows, Forest.of(lane, start, duration, np.zeros(len(lane), np.uint8)).parent[len(rows) :])


def subtree_sums(events: Events, values: Array) -> Integers:
    totals = values.astype(np.int64)
    _native.add_to_ancestors(events.order, events.parent, totals)
    return totals
