"""The graphs of a job's ranks, joined into one, and simulated."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope import _native
from stepscope.derive.arrivals import Arrivals
from stepscope.derive.waits.table import Certainty, Why
from stepscope.model.arrays import UNKNOWN, Ids, Mask, Times, follow, group_numbers, max_by
from stepscope.replay.clocks import align, shared_moments
from stepscope.replay.graph import Change, Graph, Link
from stepscope.replay.joins import CollectiveJoins, JobCalls, MessageJoins, join_collectives, join_messages
from stepscope.replay.longest_paths import longest_paths


@dataclass(frozen=True)
class Outcome:
    steps: list[Times]  # per rank, the length of each step
    time: Times
    weight: Times
    last_edge: Ids


@dataclass(frozen=True)
class Start:
    """Per rank: how much later than recorded it starts, and how much further its host is then ahead of its device."""

    delay: Times
    lead: Times


class Job:
    """A `reading` is the least certainty at which a wait or a dependency is taken for real."""

    def __init__(self, graphs: Sequence[Graph], is_complete: Sequence[Mask] = ()) -> None:
        """`is_complete` masks each rank's calls that are known to hold no wait for an absent rank."""
        self.graphs = graphs
        self.first_node = np.cumsum([0, *(len(graph.recorded) for graph in graphs)])
        self.first_edge = np.cumsum([0, *(len(graph.source) for graph in graphs)])
        traces = [graph.collectives for graph in graphs]
        self.arrivals = arrivals = Arrivals(traces)
        self.clocks = align(*shared_moments(traces, arrivals), [each.origin_ns for each in traces])
        offsets = [clock.offset_ns for clock in self.clocks]
        self.calls = calls = JobCalls.of(graphs, self.first_node, self.first_edge, offsets)
        joined, sent = join_collectives(calls, arrivals), join_messages(calls, arrivals)
        recorded = [graph.recorded + offset for graph, offset in zip(graphs, offsets, strict=True)]
        self.recorded = np.concatenate([*recorded, joined.last_arrival])
        self.recorded[calls.end_node[sent.call]] = sent.done
        self._join_edges(joined, sent)
        self._not_waits = self._settle_message_waits(sent)
        self._mark_unjoined(joined, sent)
        if is_complete:
            self.lacks_peers &= ~np.concatenate(is_complete)

    def _join_edges(self, joined: CollectiveJoins, sent: MessageJoins) -> None:
        """The ranks' own edges, then those into each barrier node, out of it, and between the sides of each message."""
        graphs, calls = self.graphs, self.calls
        barrier, leaving = self.first_node[-1] + joined.barrier, joined.call[joined.waits]
        shifted = list(zip(graphs, self.first_node, strict=False))
        sources = calls.start_node[joined.call], barrier[joined.waits], calls.start_node[sent.started]
        targets = barrier, calls.end_node[leaving], calls.end_node[sent.ends]
        self.source = np.concatenate([*(each.source + first for each, first in shifted), *sources]).astype(np.int32)
        self.target = np.concatenate([*(each.target + first for each, first in shifted), *targets]).astype(np.int32)
        # The last edges take as long as the transfer of the call that they end.
        self._transfers = calls.edge[np.append(leaving, sent.ends)]
        self._arriving_rank = calls.rank[joined.call]
        links = np.array([Link.ORDER, Link.COMMUNICATION], np.uint8).repeat([len(joined.call), len(self._transfers)])
        self.link = np.concatenate([*(graph.link for graph in graphs), links])
        sure = np.full(len(joined.call) + len(leaving), Certainty.CERTAIN)
        self._certainty = np.concatenate([*(each.certainty for each in graphs), sure, sent.certainty]).astype(np.uint8)
        self._weight = np.concatenate([*(graph.weight for graph in graphs), np.zeros(len(links), np.int64)])
        self._weight[calls.edge[joined.call]], self._weight[calls.edge[sent.call]] = joined.transfer, sent.transfer

    def _mark_unjoined(self, joined: CollectiveJoins, sent: MessageJoins) -> None:
        arrivals = self.arrivals
        self.is_joined = np.zeros(len(self.calls.rank), bool)
        self.is_joined[joined.call] = self.is_joined[sent.call] = True
        is_alone = ~arrivals.is_message & (arrivals.group_size == 1)
        # Its duration may hold a wait for a rank whose trace is absent, or that could not be matched.
        self.lacks_peers = (~self.is_joined | (follow(arrivals.missing, arrivals.match, 0) > 0)) & ~is_alone
        self.is_unmatched = self.lacks_peers & ~self.is_joined & ~arrivals.is_matched
        self.is_unmatched[sent.impossible] = ~self.is_joined[sent.impossible]

    def _settle_message_waits(self, sent: MessageJoins) -> list[Mask]:
        """A silence before the end of a message was work if the peer shows that the message had long been done."""
        not_waits = []
        for rank, graph in enumerate(self.graphs):
            waits, edges = graph.waits.rows, graph.wait_edges
            not_waits.append(np.zeros(len(waits), bool))
            own = slice(*np.searchsorted(self.calls.rank[sent.call], [rank, rank + 1]))
            if own.start == own.stop:
                continue
            done = np.full(len(graph.queues), UNKNOWN)
            done[self.calls.row[sent.call[own]]] = sent.done[own] - self.clocks[rank].offset_ns
            rows = np.flatnonzero((waits.why[edges.waiter] == Why.MESSAGE) & (done[edges.awaited] != UNKNOWN))
            waiter, done = edges.waiter[rows], done[edges.awaited[rows]]
            lag = waits.end[waiter] - done
            not_waits[-1][waiter] = lag > done - waits.begin[waiter]
            self._weight[self.first_edge[rank] + graph.wait_edge(rows)] = np.where(not_waits[-1][waiter], 0, lag)
        return not_waits

    def readings(self, changes: Sequence[Change] = ()) -> list[Certainty]:
        """The readings that give different results for these changes, the best guess first."""
        levels = {
            *np.flatnonzero(np.bincount(self._certainty)).tolist(),
            *(level for graph in self.graphs for level in np.unique(graph.waits.rows.certainty).tolist()),
        }
        if any(change.scales_transfers for change in changes) and self.lacks_peers.any():
            levels |= {Certainty.LIKELY, Certainty.POSSIBLE}
        doubts = ((Certainty.LIKELY, Certainty.CERTAIN), (Certainty.POSSIBLE, Certainty.POSSIBLE))
        return [Certainty.LIKELY, *(reading for level, reading in doubts if level in levels)]

    def weights(self, changes: Sequence[Change], absent: Collection[int], reading: Certainty) -> Times:
        """Each edge's duration after the changes. Nobody waits for the `absent`, which are indices of graphs."""
        weight = self._weight.copy()
        for rank, (graph, change) in enumerate(zip(self.graphs, changes or [Change()] * len(self.graphs), strict=True)):
            own = weight[self.first_edge[rank] : self.first_edge[rank + 1]]
            certainty = graph.waits.rows.certainty
            waited = (certainty >= reading) & ~self._not_waits[rank]
            if change.host or (waited != (certainty >= Certainty.LIKELY)).any():
                own[: len(graph.moments) - 1] = graph.host_weights(change, waited)
            if change.host and len(graph.relays[0]):
                own[graph.relays[0]] -= graph.relay_savings(change)
            for rows, durations in change.durations:
                own[graph.work_edge(rows)] = durations
            for chosen, factor in change.work:
                edges = graph.work_edge(np.flatnonzero(chosen))
                own[edges] = (own[edges] * factor).round()
            for removed in change.without_waits:
                own[graph.wait_edge(np.flatnonzero(removed[graph.wait_edges.waiter]))] = UNKNOWN
        if any(change.scales_transfers for change in changes):
            self._scale_transfers(weight, changes, reading)
        weight[len(weight) - len(self._transfers) :] = weight[self._transfers]
        weight[self.first_edge[-1] + np.flatnonzero(np.isin(self._arriving_rank, list(absent)))] = UNKNOWN
        weight[self._certainty < reading] = UNKNOWN
        return weight

    def _scale_transfers(self, weight: Times, changes: Sequence[Change], reading: Certainty) -> None:
        """With peers missing, a call's transfer is unknown: at least 0, at most all, likely its kind's shortest."""
        calls, rows = self.calls, np.flatnonzero(self.calls.row >= 0)
        whole = weight[calls.edge[rows]]
        kind, firsts = group_numbers(calls.rank[rows], calls.operation[rows], calls.size[rows])
        shortest = np.where(calls.size[rows] >= 0, -max_by(kind, -whole, len(firsts))[kind], whole)
        guess = {Certainty.CERTAIN: 0 * whole, Certainty.LIKELY: shortest, Certainty.POSSIBLE: whole}[reading]
        transfer = np.where(self.lacks_peers[rows], guess, whole)
        factor = np.array([change.transfer for change in changes], float)[calls.rank]
        for own, change in zip(self.arrivals.by_trace(factor), changes, strict=True):
            for chosen, each in change.transfers:
                own[chosen] *= each
        weight[calls.edge[rows]] = whole + (transfer * (factor[rows] - 1)).round()

    def simulate(self, weight: Times, start: Start | None = None) -> Outcome:
        time = np.full(len(self.recorded), UNKNOWN)
        recorded = self.recorded if start is None else self._started(start, time)
        last_edge = longest_paths(self.source, self.target, weight, recorded, time)
        return Outcome(
            [np.diff(time[self.step_nodes(rank)]) for rank in range(len(self.graphs))], time, weight, last_edge
        )

    def _started(self, start: Start, earliest: Times) -> Times:
        """The times of the nodes that wait for nothing. Fills in `earliest`, so that a host can start ahead."""
        recorded = self.recorded.copy()
        for rank, graph in enumerate(self.graphs):
            first, step = self.first_node[rank], self.step_nodes(rank)[0]
            recorded[first : self.first_node[rank + 1]] += start.delay[rank]
            recorded[first] -= start.lead[rank]
            if start.lead[rank] > 0:
                held = np.append(first + len(graph.moments) + graph.queues.first_launched, step)
                earliest[held] = np.minimum(recorded[held], recorded[step])
        return recorded

    @cached_property
    def unchanged(self) -> Outcome:
        return self.simulate(self.weights((), (), Certainty.LIKELY))

    @cached_property
    def as_recorded(self) -> Outcome:
        """The recorded times, with each node's last edge being the one that came closest to holding it back."""
        weight = self.unchanged.weight
        arrival = self.recorded[self.source] + weight
        decides = np.flatnonzero(arrival == max_by(self.target, arrival, len(self.recorded))[self.target])[::-1]
        last_edge = np.full(len(self.recorded), -1, np.int32)
        last_edge[self.target[decides]] = decides
        return Outcome(
            [graph.recorded_steps for graph in self.graphs],
            self.recorded,
            weight,
            last_edge,
        )

    def step_nodes(self, rank: int) -> Ids:
        nodes: Ids = self.first_node[rank] + self.graphs[rank].step_nodes
        return nodes

    def critical_path(self, outcome: Outcome, first_node: int, last_node: int) -> tuple[Ids, Times, Times]:
        """Its edges in order, with their starts and ends, which tile the time between the two nodes.

        Where it runs into work that kept its recorded start, the time before that has the edge -1.
        """
        begin, end = outcome.time[[first_node, last_node]]
        edges = np.asarray(_native.trace_back(self.source, outcome.last_edge, outcome.time, last_node, begin))
        starts = np.minimum.accumulate(outcome.time[self.source[edges]]).clip(begin, end)[::-1]
        edges, starts = np.append([-1], edges[::-1]), np.append(begin, starts)
        ends = np.append(starts[1:], end)
        return edges[ends > starts], starts[ends > starts], ends[ends > starts]
