"""One trace as a graph whose nodes are moments, and whose edges are work or latency.

The threads that drive the step take turns, as the main thread does with the backward pass's. So they form one chain of
moments, in which each hand-over is program order.
"""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from stepscope.derive.collectives import Collectives, collectives_of
from stepscope.derive.silences import SHORTEST_NS
from stepscope.derive.threads import driving_tracks
from stepscope.derive.waits.account import HostWaits
from stepscope.derive.waits.table import Certainty, Why
from stepscope.model.arrays import UNKNOWN, Array, distinct, is_any
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Family, Kind, Role
from stepscope.model.trace import Trace
from stepscope.replay.queues import Queues, latencies_of, queues_of, waits_between_queues
from stepscope.replay.wait_edges import WaitEdges, wait_edges, waits_between


class Link(IntEnum):
    HOST = 0
    DATA_LOADING = 1
    COMPUTE = 2
    COMMUNICATION = 3
    COPY = 4
    LAUNCH = 5
    GAP = 6
    RETURN = 7
    ORDER = 8  # takes no time


@dataclass(frozen=True)
class Change:
    """Factors on the durations of one trace. Where several apply, they multiply."""

    host: tuple[tuple[Intervals, float], ...] = ()
    work: tuple[tuple[Array, float], ...] = ()  # masks over the rows of Queues
    without_waits: tuple[Why, ...] = ()
    transfer: float = 1  # on the part of each collective or message that is not waiting for a peer

    def __add__(self, other: "Change") -> "Change":
        waits = self.without_waits + other.without_waits
        return Change(self.host + other.host, self.work + other.work, waits, self.transfer * other.transfer)


@dataclass(frozen=True)
class Graph:
    """Nodes: host moments, then each work's start, then each work's end, then the edges of steps."""

    queues: Queues
    waits: HostWaits
    blocked: Intervals  # when the host waited, by the best guess
    collectives: Collectives
    moments: Array
    steps: Array  # rows of the trace's steps
    numbers: Array  # of those steps
    host_step_nodes: Array  # the moments at which the host begins the first step and ends each
    recorded: Array  # per node
    source: Array
    target: Array
    weight: Array
    link: Array
    certainty: Array
    wait_edges: WaitEdges = field(repr=False)
    relays: tuple[Array, Array, Array] = field(repr=False)  # launch edges with host time in them, its start and end

    def wait_edge(self, rows: Array) -> Array:
        return len(self.moments) - 1 + len(self.queues) + rows

    def work_edge(self, rows: Array) -> Array:
        return len(self.moments) - 1 + rows

    @property
    def step_nodes(self) -> Array:
        return np.arange(len(self.recorded) - len(self.steps) - 1, len(self.recorded))

    def host_weights(self, change: Change, waited: Array) -> Array:
        """`waited` is a mask over the waits; the others count as work."""
        return _host_time(self.moments, ((self.waits.blocked(waited), 0.0), *change.host))

    def relay_savings(self, change: Change) -> Array:
        """What a change of the host's time takes off each of `relays`."""
        _, start, end = self.relays
        moments = distinct(np.append(start, end))
        saved = np.append(0, np.cumsum(np.diff(moments) - _host_time(moments, change.host)))
        savings: Array = saved[np.searchsorted(moments, end)] - saved[np.searchsorted(moments, start)]
        return savings


def build_graph(trace: Trace, steps: Array, rank: int | None) -> Graph:
    """`steps` are consecutive rows. Work launched before them keeps its recorded start, unless they begin the trace."""
    events = trace.events
    driving, collectives = driving_tracks(trace), collectives_of(trace, rank)
    host_start, host_end = trace.steps.host_start[steps], _host_ends(trace)[steps]
    begin, end = int(host_start[0]), int(max(host_end.max(), host_start[-1]))
    waits = waits_between(trace, begin, end)
    blocked = waits.blocked(waits.rows.certainty >= Certainty.LIKELY)
    queues = queues_of(trace, waits.rows, begin, end, int(trace.steps.end[steps[-1]]))
    latencies, awaits = latencies_of(trace, queues), wait_edges(trace, waits.rows, queues)
    loading = events.with_role(Role.DATA_LOADING)
    loads = events.covered(loading[driving[events.track[loading]]])
    launched = np.flatnonzero(queues.call >= 0)
    moments = np.concatenate(
        [
            host_start,
            host_end,
            latencies.handed_over[launched],
            waits.rows.end,
            loads.start.clip(begin, end),
            loads.end.clip(begin, end),
        ]
    )
    moments = distinct(moments.clip(begin))
    count, size = len(moments), len(queues)
    rows, first_step = np.arange(size), len(moments) + 2 * size
    starts, ends = count + rows, count + size + rows

    def at(times: Array) -> Array:
        return np.searchsorted(moments, times.clip(begin))

    is_collective = (events.family[queues.event] == int(Family.COMMUNICATION)) | queues.on_host
    is_copy = events.kind[queues.event] == int(Kind.COPY)
    follows, (before, after) = queues.follows, waits_between_queues(trace, queues, latencies)
    place = events.step[queues.event] - steps[0]
    owned = np.flatnonzero(~queues.on_host & (place >= 0) & (place < len(steps)))
    earlier = np.flatnonzero(~queues.on_host & (queues.end <= trace.steps.start[steps[0]]))
    # A message that was done when the program came to wait for it took some unknown, shorter time.
    messages = waits.rows.take((waits.rows.why == Why.MESSAGE) & (waits.rows.end - waits.rows.begin < SHORTEST_NS))
    is_unseen = np.isin(queues.event, messages.work)
    done = np.where(is_unseen, np.minimum(queues.end, queues.start + SHORTEST_NS), queues.end)
    host_step_nodes = at(np.append(begin, host_end))
    step_nodes = first_step + np.arange(len(steps) + 1)
    parts = [
        (
            np.arange(count - 1),
            np.arange(1, count),
            _host_time(moments, ((blocked, 0.0),)),
            np.where(loads.contains(moments[:-1]), Link.DATA_LOADING, Link.HOST),
        ),
        (
            starts,
            ends,
            done - queues.start,
            np.where(is_collective, Link.COMMUNICATION, np.where(is_copy, Link.COPY, Link.COMPUTE)),
        ),
        (ends[awaits.awaited], at(waits.rows.end[awaits.waiter]), awaits.latency, Link.RETURN),
        (at(latencies.handed_over[launched]), starts[launched], latencies.launch[launched], Link.LAUNCH),
        (ends[follows - 1], starts[follows], latencies.gap[follows], Link.GAP),
        (ends[before], starts[after], latencies.gap[after].clip(0), Link.GAP),
        (ends[owned], step_nodes[place[owned] + 1], 0, Link.ORDER),
        (ends[earlier], step_nodes[0], 0, Link.ORDER),
        (host_step_nodes, step_nodes, 0, Link.ORDER),
        (step_nodes[:-1], step_nodes[1:], 0, Link.ORDER),
    ]
    source, target, weight, link = (
        np.concatenate([np.broadcast_to(np.asarray(part[index]), len(part[0])) for part in parts]).astype(dtype)
        for index, dtype in enumerate((np.int32, np.int32, np.int64, np.uint8))
    )
    recorded = np.concatenate([moments, queues.start, done, trace.steps.start[steps[:1]], trace.steps.end[steps]])
    certainty, first_wait = np.full(len(source), Certainty.CERTAIN, np.uint8), count - 1 + size
    certainty[first_wait : first_wait + len(awaits.waiter)] = awaits.certainty
    relayed = np.flatnonzero(latencies.relayed[launched])
    since, length = latencies.handed_over[launched[relayed]], latencies.relayed[launched[relayed]]
    relays = first_wait + len(awaits.waiter) + relayed, since, since + length
    places = moments, steps, trace.steps.number[steps], host_step_nodes, recorded
    return Graph(queues, waits, blocked, collectives, *places, source, target, weight, link, certainty, awaits, relays)


def _host_ends(trace: Trace) -> Array:
    events, steps = trace.events, trace.steps
    if (steps.host_end != UNKNOWN).all():
        return steps.host_end
    is_host = (trace.track_device < 0)[events.track] & (events.role != int(Role.PROFILER))
    rows = events.placed(np.flatnonzero(is_host & ~is_any(events.kind, int(Kind.PYTHON), int(Kind.OTHER))))
    last = events.end(rows).max(initial=steps.host_start[-1]) if trace.work_by_device else steps.end[-1]
    return np.where(steps.host_end == UNKNOWN, np.append(steps.host_start[1:], last), steps.host_end)


def _host_time(moments: Array, layers: tuple[tuple[Intervals, float], ...]) -> Array:
    """The time from each moment to the next, with each layer's factor applied where it covers."""
    edges = np.concatenate([moments, *(side for intervals, _ in layers for side in (intervals.start, intervals.end))])
    edges = np.sort(edges.clip(moments[0], moments[-1]), kind="stable")
    length = np.diff(edges).astype(float)
    for intervals, factor in layers:
        length[intervals.contains(edges[:-1])] *= factor
    return np.diff(np.append(0, np.cumsum(length)).round().astype(np.int64)[np.searchsorted(edges, moments)])
