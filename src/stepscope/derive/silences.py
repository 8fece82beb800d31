"""Stretches of host time in which no event starts or ends. A wait that leaves no event of its own is one."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from stepscope.derive.memo import once_per_trace
from stepscope.derive.threads import driving_tracks, polls_of
from stepscope.model.arrays import UNKNOWN, Array, Ids, Integers, Times, follow, group_numbers, is_any, search, take
from stepscope.model.kinds import PAUSES, Kind, Role
from stepscope.model.trace import Trace

SHORTEST_NS = 50_000  # Python takes up to this between two calls
_LONG_ANNOTATION_NS = 1_000_000


@dataclass(frozen=True)
class Silences:
    """One row per stretch, sorted by time."""

    begin: Times
    end: Times
    before: Ids  # the last event to start before it
    after: Ids  # the event whose start ends it; -1 if the end of one does
    site: Ids  # equal for silences at the same place in the program, as far as the events around them tell
    entry: Integers  # the same, by the event before them alone

    def __len__(self) -> int:
        return len(self.begin)

    def take(self, kept: Array) -> Self:
        return type(self)(*(getattr(self, column.name)[kept] for column in fields(self)))


@once_per_trace
def _driving_events(trace: Trace) -> Ids:
    """Host events by start, without polls or Python frames, since a spin can call functions."""
    events = trace.events
    counts = ~is_any(events.kind, int(Kind.PYTHON), int(Kind.OTHER)) & (events.role != int(Role.PROFILER))
    counts &= take(driving_tracks(trace), events.track) & (events.start != UNKNOWN) & (events.duration >= 0)
    counts[polls_of(trace)] = False
    rows = events.in_order(counts)
    ordered: Ids = rows[np.argsort(take(events.start, rows), kind="stable")]
    return ordered


@once_per_trace
def silences_of(trace: Trace) -> Silences:
    """The silences of the threads that drive the step, outside the loader and other annotated stalls."""
    return _between(trace, _driving_events(trace))


def silences_between_calls(trace: Trace) -> Silences:
    """Like silences, but they may hold operators and short annotations, as a loop that reads a tensor does."""
    events, rows = trace.events, _driving_events(trace)
    rows = rows[take(events.kind, rows) != int(Kind.OP)]
    is_short = (events.kind[rows] == int(Kind.ANNOTATION)) & (events.duration[rows] < _LONG_ANNOTATION_NS)
    return _between(trace, rows[~is_short])


def _between(trace: Trace, rows: Ids) -> Silences:
    events = trace.events
    start = take(events.start, rows)
    begin, end = _long_gaps(start, start + take(events.duration, rows))
    pauses = np.flatnonzero(is_any(events.role, *map(int, PAUSES)))
    pauses = pauses[driving_tracks(trace)[events.track[pauses]] | (events.role[pauses] == Role.GARBAGE_COLLECTION)]
    is_unnamed = events.covered(pauses).within(begin, end) < (end - begin) // 2
    begin, end = begin[is_unnamed], end[is_unnamed]

    following = np.searchsorted(start, end)
    before, after = rows[following - 1], rows[following.clip(max=len(rows) - 1)]
    after = np.where(events.start[after] == end, after, -1)
    # Every step's marker has a name of its own.
    first, second = (
        np.where(follow(events.kind, each, 0) == Kind.STEP, -2, follow(events.name, each)) for each in (before, after)
    )
    entry = group_numbers(first, events.end(before) >= end)[0]
    return Silences(begin, end, before, after, group_numbers(entry, second)[0], entry)


def _long_gaps(start: Times, end: Times) -> tuple[Times, Times]:
    """Between neighbours among all these times. Each lies in a long gap between starts, so few ends need sorting."""
    if not len(start):
        return start, end
    last = np.append(np.flatnonzero(np.diff(start) >= SHORTEST_NS), [len(start) - 1])  # the last start before each gap
    reaches_gap = end > np.repeat(start[last], np.diff(last, prepend=-1))
    edges = np.sort(np.concatenate([start[last], start[last[:-1] + 1], end[reaches_gap]]))
    long = np.flatnonzero(np.diff(edges) >= SHORTEST_NS)
    long = long[search(start, edges[long], "right") == search(start, edges[long + 1])]
    return edges[long], edges[long + 1]


@once_per_trace
def _frame_edges(trace: Trace) -> Times:
    events, frames = trace.events, _driving_frames(trace)
    edges = np.concatenate([events.start[frames], events.end(frames), [UNKNOWN, np.iinfo(np.int64).max]])
    edges.sort()
    return edges


def _driving_frames(trace: Trace) -> Ids:
    frames = trace.events.of_kind(Kind.PYTHON)
    return trace.events.timed(frames[driving_tracks(trace)[trace.events.track[frames]]])


def within_frames(trace: Trace, begin: Times, end: Times, times: Times) -> tuple[Times, Times]:
    """The part of each stretch, around a time in it, in which no Python function starts or returns either."""
    if not len(times):
        return begin, end
    edges = _frame_edges(trace)
    place = np.searchsorted(edges, times)
    return np.maximum(begin, edges[place - 1]), np.minimum(end, edges[place])


def frames_spanning(trace: Trace, begin: Times, end: Times) -> Ids:
    """The Python frame that lasts exactly as long as each stretch, or -1."""
    events = trace.events
    frames = _driving_frames(trace) if len(begin) else np.zeros(0, int)
    frames = frames[events.duration[frames] >= SHORTEST_NS]
    frames = frames[np.lexsort((events.depth[frames], -events.duration[frames], events.start[frames]))]
    found = follow(frames, np.searchsorted(events.start[frames], begin, "right") - 1)
    return np.where((found >= 0) & (events.start[found] == begin) & (events.end(found) == end), found, -1)


def quiet_since(trace: Trace, times: Times) -> Times:
    """The last moment before each time at which a thread that drives the step started or ended anything."""
    if not len(times):
        return times
    events, rows = trace.events, _driving_events(trace)
    edges = np.sort(np.concatenate([events.start[rows], events.end(rows)]))
    since = follow(edges, np.searchsorted(edges, times) - 1, UNKNOWN)
    return within_frames(trace, since, times, times)[0]
