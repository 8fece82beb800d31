"""The graphs of a job's ranks, joined where their collectives meet, and simulated."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope import _native
from stepscope.derive.meetings import match
from stepscope.model.arrays import UNKNOWN, Array, max_by
from stepscope.model.kinds import Operation
from stepscope.replay.clocks import align
from stepscope.replay.graph import Change, Graph, Link


@dataclass(frozen=True)
class Outcome:
    steps: list[Array]  # per rank, the length of each step
    time: Array
    weight: Array
    last_edge: Array


class Job:
    def __init__(self, graphs: Sequence[Graph]) -> None:
        self.graphs = graphs
        self.first_node = np.cumsum([0, *(len(graph.recorded) for graph in graphs)])
        self.first_edge = np.cumsum([0, *(len(graph.source) for graph in graphs)])
        matched = match([graph.collectives for graph in graphs])
        # Only where nobody can finish before everybody has begun is a collective a meeting.
        ids = [
            np.where(graph.collectives.operation <= Operation.BARRIER, each, -1)
            for graph, each in zip(graphs, matched.ids, strict=True)
        ]
        self.clocks = align(
            [each[each >= 0] for each in ids],
            [graph.collectives.end[each >= 0] for graph, each in zip(graphs, ids, strict=True)],
            [graph.collectives.origin_ns for graph in graphs],
        )

        # One entry per rank and meeting.
        found = [_attendance(graph, each) for graph, each in zip(graphs, ids, strict=True)]
        rank = np.repeat(np.arange(len(graphs)), [len(rows) for rows, _ in found])
        row, meeting = (np.concatenate(column) for column in zip(*found, strict=True))
        kept = np.bincount(meeting)[meeting] > 1
        self.rank, self.row = rank[kept], row[kept]
        numbers, self.meeting = np.unique(meeting[kept], return_inverse=True)
        moments, sizes = (
            np.array([len(getattr(graph, part)) for graph in graphs])[self.rank] for part in ("moments", "queues")
        )
        arrives = self.first_node[self.rank] + moments + self.row
        leaves, self._own_edge = arrives + sizes, self.first_edge[self.rank] + moments - 1 + self.row

        recorded = np.concatenate(
            [graph.recorded + clock.offset_ns for graph, clock in zip(graphs, self.clocks, strict=True)]
        )
        self.arrival = recorded[arrives]
        last_arrival = max_by(self.meeting, self.arrival, len(numbers))
        self.transfer = (recorded[leaves] - last_arrival[self.meeting]).clip(0)
        self.recorded = np.append(recorded, last_arrival)
        room = self.first_node[-1] + self.meeting
        shifted = list(zip(graphs, self.first_node, strict=False))
        self.source = np.concatenate([*(graph.source + first for graph, first in shifted), arrives, room]).astype(
            np.int32
        )
        self.target = np.concatenate([*(graph.target + first for graph, first in shifted), room, leaves]).astype(
            np.int32
        )
        self.link = np.concatenate(
            [*(graph.link for graph in graphs), np.repeat([Link.ORDER, Link.COMMUNICATION], len(room))]
        )

    def weights(self, changes: Sequence[Change] | None = None, absent: Collection[int] = ()) -> Array:
        """Nobody waits for the ranks that are `absent`, which count graphs."""
        weight = np.concatenate([*(graph.weight for graph in self.graphs), np.zeros(2 * len(self.row), np.int64)])
        weight[self._own_edge] = self.transfer
        for graph, change, first in zip(self.graphs, changes or (), self.first_edge, strict=False):
            if change.host:
                weight[first : first + len(graph.moments) - 1] = graph.host_weights(change)
                if len(graph.relays[0]):
                    weight[first + graph.relays[0]] -= graph.relay_savings(change)
            for chosen, factor in change.work:
                edges = first + graph.work_edge(np.flatnonzero(chosen))
                weight[edges] = (weight[edges] * factor).round()
            weight[first + graph.wait_edges[np.isin(graph.waits.why[graph.waits.waiter], change.without_waits)]] = (
                UNKNOWN
            )
        weight[len(weight) - len(self.row) :] = weight[self._own_edge]
        weight[self.first_edge[-1] + np.flatnonzero(np.isin(self.rank, list(absent)))] = UNKNOWN
        return weight

    def simulate(self, changes: Sequence[Change] | None = None, absent: Collection[int] = ()) -> Outcome:
        weight = self.weights(changes, absent)
        time, last_edge = np.full(len(self.recorded), UNKNOWN), np.empty(len(self.recorded), np.int32)
        _native.longest_paths(self.source, self.target, weight, self.recorded, time, last_edge)
        return Outcome(
            [np.diff(time[self.step_nodes(rank)]) for rank in range(len(self.graphs))], time, weight, last_edge
        )

    @cached_property
    def unchanged(self) -> Outcome:
        return self.simulate()

    @cached_property
    def as_recorded(self) -> Outcome:
        """The recorded times, with each node's last edge being the one that came closest to holding it back."""
        weight = self.unchanged.weight
        arrival = self.recorded[self.source] + weight
        decides = np.flatnonzero(arrival == max_by(self.target, arrival, len(self.recorded))[self.target])[::-1]
        last_edge = np.full(len(self.recorded), -1, np.int32)
        last_edge[self.target[decides]] = decides
        return Outcome(
            [np.diff(self.recorded[self.step_nodes(rank)]) for rank in range(len(self.graphs))],
            self.recorded,
            weight,
            last_edge,
        )

    def step_nodes(self, rank: int) -> Array:
        nodes: Array = self.first_node[rank] + self.graphs[rank].step_nodes
        return nodes

    def critical_path(self, outcome: Outcome, first_node: int, last_node: int) -> tuple[Array, Array, Array]:
        """Its edges in order, with their starts and ends, which tile the time between the two nodes.

        Where it runs into work that kept its recorded start, the time before that has the edge -1.
        """
        begin, end = outcome.time[[first_node, last_node]]
        edges = np.asarray(_native.trace_back(self.source, outcome.last_edge, outcome.time, last_node, begin))
        starts = np.minimum.accumulate(outcome.time[self.source[edges]]).clip(begin, end)[::-1]
        edges, starts = np.append(-1, edges[::-1]), np.append(begin, starts)
        ends = np.append(starts[1:], end)
        return edges[ends > starts], starts[ends > starts], ends[ends > starts]


def _attendance(graph: Graph, meetings: Array) -> tuple[Array, Array]:
    """The rows of the graph's queues that are in a meeting, and those meetings."""
    _, rows, places = np.intersect1d(graph.queues.event, graph.collectives.event[meetings >= 0], return_indices=True)
    return rows, meetings[meetings >= 0][places]
