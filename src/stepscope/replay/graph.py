"""One trace as a graph whose nodes are moments, and whose edges are work or latency.

The threads that drive the step take turns, as the main thread does with the backward pass's. So they form one chain of
moments, in which each hand-over is program order.
"""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from stepscope.derive.collectives import Collectives, collectives_of
from stepscope.derive.requests import between_steps
from stepscope.derive.silences import SHORTEST_NS
from stepscope.derive.threads import driving_tracks
from stepscope.derive.unrecorded import unrecorded_time
from stepscope.derive.waits.account import HostWaits
from stepscope.derive.waits.table import Certainty, Why
from stepscope.model.arrays import UNKNOWN, Array, Codes, Floats, Ids, Integers, Mask, Times, distinct, is_any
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


_Edges = tuple[Array, Array, Array | int, Array | Link]


@dataclass(frozen=True)
class Change:
    """Factors on the durations of one trace. Where several apply, they multiply."""

    host: tuple[tuple[Intervals, float | Floats], ...] = ()  # a factor for all of those intervals, or for each
    work: tuple[tuple[Mask, float | Floats], ...] = ()  # masks over the rows of Queues; a factor for all, or for each
    without_waits: tuple[Mask, ...] = ()  # masks over the rows of Waits
    transfer: float = 1  # on the part of each collective or message that is not waiting for a peer
    durations: tuple[tuple[Ids, Times], ...] = ()  # rows of Queues, and what they take before any factor applies
    transfers: tuple[tuple[Mask, float], ...] = ()  # as `transfer`, for masks over the graph's collectives

    @property
    def scales_transfers(self) -> bool:
        return self.transfer != 1 or bool(self.transfers)

    def __add__(self, other: "Change") -> "Change":
        waits = self.without_waits + other.without_waits
        transfer, durations = self.transfer * other.transfer, self.durations + other.durations
        transfers = self.transfers + other.transfers
        return Change(self.host + other.host, self.work + other.work, waits, transfer, durations, transfers)


@dataclass(frozen=True)
class Graph:
    """Nodes: host moments, then each work's start, then each work's end, then the edges of steps."""

    queues: Queues
    waits: HostWaits
    blocked: Intervals  # when the host waited, by the best guess
    collectives: Collectives
    moments: Times
    steps: Ids  # rows of the trace's steps
    numbers: Integers  # of those steps
    host_step_nodes: Ids  # the moments at which the host begins the first step and ends each
    recorded: Times  # per node
    source: Ids
    target: Ids
    weight: Times
    link: Codes
    certainty: Codes
    wait_edges: WaitEdges = field(repr=False)
    relays: tuple[Ids, Times, Times] = field(repr=False)  # launch edges with host time in them, its start and end
    idle: Intervals = field(default_factory=Intervals.none)  # between a server's steps; the replay skips it
    has_host: bool = True  # if not, its moments only mark the steps, and take no time

    def wait_edge(self, rows: Ids) -> Ids:
        return len(self.moments) - 1 + len(self.queues) + rows

    def work_edge(self, rows: Ids) -> Ids:
        return len(self.moments) - 1 + rows

    @property
    def step_nodes(self) -> Ids:
        return np.arange(len(self.recorded) - len(self.steps) - 1, len(self.recorded))

    @property
    def recorded_steps(self) -> Times:
        edges = self.recorded[self.step_nodes]
        return np.diff(edges) - self.idle.within(edges[:-1], edges[1:])

    def host_weights(self, change: Change, waited: Mask) -> Times:
        """`waited` is a mask over the waits; the others count as work."""
        layers = (self.waits.blocked(waited), 0.0), (self.idle, 0.0), *change.host
        return _host_time(self.moments, layers) * self.has_host

    def relay_savings(self, change: Change) -> Times:
        """What a change of the host's time takes off each of `relays`."""
        _, start, end = self.relays
        moments = distinct(np.append(start, end))
        saved = np.append([0], np.cumsum(np.diff(moments) - _host_time(moments, change.host)))
        savings: Times = saved[np.searchsorted(moments, end)] - saved[np.searchsorted(moments, start)]
        return savings


def build_graph(trace: Trace, steps: Ids, rank: int | None) -> Graph:
    """`steps` are consecutive rows. Work launched before them keeps its recorded start, unless they begin the trace."""
    return _Builder(trace, steps).graph(rank)


class _Builder:
    """Numbers the nodes. Each `_edges` method returns groups of sources, targets, weights and links."""

    def __init__(self, trace: Trace, steps: Ids) -> None:
        self.trace, self.steps, events = trace, steps, trace.events
        host_start, host_end = trace.steps.host_start[steps], _host_ends(trace)[steps]
        begin, end = int(host_start[0]), int(max(host_end.max(), host_start[-1]))
        self.waits = waits = waits_between(trace, begin, end)
        self.blocked = waits.blocked(waits.rows.certainty >= Certainty.LIKELY)
        self.idle = between_steps(trace)
        self.queues = queues = queues_of(trace, waits.rows, begin, end, int(trace.steps.end[steps[-1]]))
        self.latencies, self.awaits = latencies_of(trace, queues), wait_edges(trace, waits.rows, queues)
        loading = events.with_role(Role.DATA_LOADING)
        self.loads = events.covered(loading[driving_tracks(trace)[events.track[loading]]])
        self.launched = np.flatnonzero(queues.call >= 0)
        load_edges = np.append(self.loads.start, self.loads.end).clip(begin, end)
        moments = host_start, host_end, self.latencies.handed_over[self.launched], waits.rows.end, load_edges
        self.moments = distinct(np.concatenate(moments).clip(begin))
        self.starts = len(self.moments) + np.arange(len(queues))
        self.ends = self.starts + len(queues)
        self.step_nodes = len(self.moments) + 2 * len(queues) + np.arange(len(steps) + 1)
        self.host_step_nodes = self._node_at(np.append([begin], host_end))

    def graph(self, rank: int | None) -> Graph:
        trace, steps, queues, latencies, done = self.trace, self.steps, self.queues, self.latencies, self._work_ends()
        groups = [self._host_edges(), self._work_edges(done), *self._latency_edges(), *self._step_edges()]
        source, target, weight, link = (
            np.concatenate([np.broadcast_to(group[index], len(group[0])) for group in groups]).astype(dtype)
            for index, dtype in enumerate((np.int32, np.int32, np.int64, np.uint8))
        )
        step_edges = trace.steps.start[steps[:1]], trace.steps.end[steps]
        recorded = np.concatenate([self.moments, queues.start, done, *step_edges])
        first_wait = len(self.moments) - 1 + len(queues)
        first_launch = first_wait + len(self.awaits.waiter)
        certainty = np.full(len(source), Certainty.CERTAIN, np.uint8)
        certainty[first_wait:first_launch] = self.awaits.certainty
        relayed = np.flatnonzero(latencies.relayed[self.launched])
        since, length = latencies.handed_over[self.launched[relayed]], latencies.relayed[self.launched[relayed]]
        inputs = queues, self.waits, self.blocked, collectives_of(trace, rank)
        nodes = self.moments, steps, trace.steps.number[steps], self.host_step_nodes, recorded
        relays = first_launch + relayed, since, since + length
        edges = source, target, weight, link, certainty, self.awaits, relays
        return Graph(*(inputs + nodes + edges), self.idle, has_host=not trace.states_order)

    def _node_at(self, times: Times) -> Ids:
        return np.searchsorted(self.moments, times)

    def _work_ends(self) -> Times:
        """A message that was done when the program came to wait for it took some unknown, shorter time."""
        waits, queues = self.waits.rows, self.queues
        unseen = waits.work[(waits.why == Why.MESSAGE) & (waits.end - waits.begin < SHORTEST_NS)]
        return np.where(np.isin(queues.event, unseen), np.minimum(queues.end, queues.start + SHORTEST_NS), queues.end)

    def _host_edges(self) -> _Edges:
        nodes = np.arange(len(self.moments))
        link = np.where(self.loads.contains(self.moments[:-1]), Link.DATA_LOADING, Link.HOST)
        weight = _host_time(self.moments, ((self.blocked, 0.0), (self.idle, 0.0))) * (not self.trace.states_order)
        return nodes[:-1], nodes[1:], weight, link

    def _work_edges(self, done: Times) -> _Edges:
        events, queues = self.trace.events, self.queues
        is_collective = (events.family[queues.event] == int(Family.COMMUNICATION)) | queues.on_host
        is_copy = events.kind[queues.event] == int(Kind.COPY)
        link = np.select([is_collective, is_copy], [Link.COMMUNICATION, Link.COPY], Link.COMPUTE)
        return self.starts, self.ends, done - queues.start, link

    def _latency_edges(self) -> list[_Edges]:
        """From work to the host that waits for it, from a launch to its work, and from work to the work behind it."""
        starts, ends, latencies, awaits, launched = self.starts, self.ends, self.latencies, self.awaits, self.launched
        follows, (before, after) = self.queues.follows, waits_between_queues(self.trace, self.queues, latencies)
        return [
            (ends[awaits.awaited], self._node_at(self.waits.rows.end[awaits.waiter]), awaits.latency, Link.RETURN),
            (self._node_at(latencies.handed_over[launched]), starts[launched], latencies.launch[launched], Link.LAUNCH),
            (ends[follows - 1], starts[follows], latencies.gap[follows], Link.GAP),
            (ends[before], starts[after], latencies.gap[after].clip(0), Link.GAP),
        ]

    def _step_edges(self) -> list[_Edges]:
        """A step ends when its device work, its host part and the step before it have all ended."""
        queues, steps, nodes = self.queues, self.steps, self.step_nodes
        place = self.trace.events.step[queues.event] - steps[0]
        owned = np.flatnonzero(~queues.on_host & (place >= 0) & (place < len(steps)))
        earlier = np.flatnonzero(~queues.on_host & (queues.end <= self.trace.steps.start[steps[0]]))
        return [
            (self.ends[owned], nodes[place[owned] + 1], 0, Link.ORDER),
            (self.ends[earlier], nodes[0], 0, Link.ORDER),
            (self.host_step_nodes, nodes, 0, Link.ORDER),
            (nodes[:-1], nodes[1:], 0, Link.ORDER),
            *self._edges_behind_unrecorded_work(),
        ]

    def _edges_behind_unrecorded_work(self) -> list[_Edges]:
        """A first step that starts when earlier, unrecorded work ends does so whatever is changed."""
        queues, begin, start = self.queues, self.moments[:1], self.trace.steps.start[self.steps[:1]]
        if self.steps[0] or not any(time.within(begin, start)[0] > 0 for time in unrecorded_time(self.trace).values()):
            return []
        held = np.flatnonzero(~queues.on_host & (queues.issued < start) & (queues.start >= start))
        return [
            (self.host_step_nodes[:1], self.step_nodes[:1], start - begin, Link.ORDER),
            (np.full(len(held), self.step_nodes[0]), self.starts[held], 0, Link.ORDER),
        ]


def _host_ends(trace: Trace) -> Times:
    events, steps = trace.events, trace.steps
    if (steps.host_end != UNKNOWN).all():
        return steps.host_end
    is_host = (trace.track_device < 0)[events.track] & (events.role != int(Role.PROFILER))
    rows = events.placed(np.flatnonzero(is_host & ~is_any(events.kind, int(Kind.PYTHON), int(Kind.OTHER))))
    last = events.end(rows).max(initial=steps.host_start[-1]) if trace.work_by_device else steps.end[-1]
    return np.where(steps.host_end == UNKNOWN, np.append(steps.host_start[1:], last), steps.host_end)


def _host_time(moments: Times, layers: tuple[tuple[Intervals, float | Floats], ...]) -> Times:
    """The time from each moment to the next, with each layer's factor applied where it covers."""
    edges = np.concatenate([moments, *(side for intervals, _ in layers for side in (intervals.start, intervals.end))])
    edges = np.sort(edges.clip(moments[0], moments[-1]), kind="stable")
    length = np.diff(edges).astype(float)
    for intervals, factor in layers:
        inside = intervals.contains(edges[:-1])
        if isinstance(factor, np.ndarray):
            factor = factor[np.searchsorted(intervals.start, edges[:-1][inside], "right") - 1]
        length[inside] *= factor
    return np.diff(np.append([0], np.cumsum(length)).round().astype(np.int64)[np.searchsorted(edges, moments)])
