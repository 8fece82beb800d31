"""A job with what is known of each rank beside its graph, and the figures that are read off a simulation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from stepscope.model.arrays import Array
from stepscope.model.identity import Identity
from stepscope.model.message import say
from stepscope.model.trace import Trace
from stepscope.model.units import duration, percent
from stepscope.replay.graph import Change, Graph, Link, build_graph
from stepscope.replay.job import Job, Outcome
from stepscope.replay.remedies import HostTime
from stepscope.replay.workload import Workload, workload_of

TRUSTED_ERROR = 0.05
_EVENTS_OF_A_JOB = 2_000_000
_LEAST_SAMPLED_STEPS = 4
LIMITS = {
    Link.HOST: "host",
    Link.DATA_LOADING: "data-loading",
    Link.COMPUTE: "compute",
    Link.COMMUNICATION: "communication",
    Link.COPY: "copy",
    Link.LAUNCH: "launch-latency",
    Link.GAP: "launch-latency",
    Link.RETURN: "launch-latency",
}


@dataclass(frozen=True)
class Rank:
    """It holds no trace, so many can be kept at once."""

    identity: Identity
    graph: Graph
    numbers: Array  # of the graph's steps
    typical: Array  # the places among them that averages rest on
    workload: Workload
    doubt: str | None  # why its replay cannot be trusted, whatever its error


def sampled(trace: Trace, typical: Array, events: int) -> Array:
    """Steps in a row that hold about so many events, and fewer in a large job, whose graphs must all fit at once."""
    events = min(events, _EVENTS_OF_A_JOB // max(trace.capture.world_size or 1, 1))
    # A power of two, from the middle of all steps, so that ranks with nearly the same trace choose the same ones.
    fitting = max(events * len(trace.steps) // len(trace.events), 1)
    count = max(1 << fitting.bit_length(), _LEAST_SAMPLED_STEPS)
    if len(typical) <= 2 * count:
        return typical
    first = min(int(np.searchsorted(typical, len(trace.steps) // 2)), len(typical) - count)
    return typical[first : first + count]


def rank_of(trace: Trace, identity: Identity, typical: Array, steps: Array | None = None) -> tuple[Rank, HostTime]:
    """`typical` are rows of the trace's steps, and `steps` the consecutive rows to replay: by default, all."""
    steps = np.arange(len(trace.steps)) if steps is None else steps
    graph = build_graph(trace, steps, identity.rank)
    host, places = HostTime(trace, graph), np.flatnonzero(np.isin(steps, typical))
    doubt = None
    if trace.capture.missing_device_time:
        doubt = say("device time is unknown, so waits for the device are replayed as they were recorded")
    elif trace.capture.lacks_collectives:
        doubt = say("its collectives were not recorded, so waits for its peers look like work")
    elif trace.steps.partial[steps[places]].any():
        doubt = say("its steps are partial")
    elif trace.trust.overlong_excess_ns:
        doubt = say("some kernels have impossible durations")
    elif trace.work_by_device and (graph.queues.call < 0).all():
        doubt = say("none of its device work has a launch, so all of it keeps its recorded start")
    return Rank(identity, graph, trace.steps.number[steps], places, workload_of(trace, graph, host), doubt), host


class Ranks:
    def __init__(self, ranks: Sequence[Rank]) -> None:
        self.ranks = ranks
        self.job = Job([rank.graph for rank in ranks])

    def predict(
        self, changes: Sequence[Change] | None = None, absent: Collection[int] = ()
    ) -> tuple[Outcome, list[Array]]:
        """A rank that nobody waits for any more has been made as fast as its peers, so it gets their steps."""
        outcome = self.job.simulate(changes, absent)
        steps = list(outcome.steps)
        peers = [index for index in range(len(steps)) if index not in absent]
        for index in absent:
            theirs: dict[int, list[int]] = {}
            for peer in peers:
                for number, length in zip(self.ranks[peer].numbers.tolist(), steps[peer].tolist(), strict=True):
                    theirs.setdefault(number, []).append(length)
            own = zip(self.ranks[index].numbers.tolist(), steps[index].tolist(), strict=True)
            steps[index] = np.array([max(theirs.get(number, [length])) for number, length in own], np.int64)
        return outcome, steps

    def typical(self, steps: list[Array]) -> Array:
        """One length per typical step number: the mean over the ranks."""
        numbers = np.concatenate([rank.numbers[rank.typical] for rank in self.ranks])
        lengths = np.concatenate([each[rank.typical] for rank, each in zip(self.ranks, steps, strict=True)])
        place = np.unique(numbers, return_inverse=True)[1]
        means: Array = np.bincount(place, lengths) / np.bincount(place)
        return means

    def error(self, index: int) -> float:
        """The mean absolute error of a rank's replayed steps."""
        measured, replayed = (
            each.steps[index][self.ranks[index].typical] for each in (self.job.as_recorded, self.job.unchanged)
        )
        return float(np.mean(np.abs(replayed - measured) / measured.clip(1)))

    def doubt(self, index: int) -> str | None:
        if self.ranks[index].doubt or (error := self.error(index)) <= TRUSTED_ERROR:
            return self.ranks[index].doubt
        edges, start, end = self._path(self.job.as_recorded, index)
        edges, excess = edges[edges >= 0], (end - start - self.job.unchanged.weight[edges])[edges >= 0]
        link, lengths = self.job.link[edges], len(self.ranks[index].typical)
        on_device = excess[np.isin(link, (Link.LAUNCH, Link.GAP))].sum()
        on_host = excess[np.isin(link, (Link.HOST, Link.DATA_LOADING, Link.RETURN))].sum()
        time = duration(max(on_device, on_host) / lengths)
        if max(on_device, on_host) <= 0:
            why = say("an inferred dependency is wrong")
        elif on_device >= on_host:
            why = say("launched work waited {time} a step for something that was not recorded", time=time)
        else:
            why = say("the host waited {time} a step that no recorded work explains", time=time)
        return say("its replay is off by {error}: {why}", error=percent(error), why=why)

    def limits(self, outcome: Outcome, index: int) -> dict[str, float]:
        """The shares of a rank's critical path, largest first."""
        edges, start, end = self._path(outcome, index)
        totals: dict[str, float] = {}
        for link, length in enumerate(
            np.bincount(self.job.link[edges[edges >= 0]], (end - start)[edges >= 0]).tolist()
        ):
            if length and link in LIMITS:
                totals[LIMITS[Link(link)]] = totals.get(LIMITS[Link(link)], 0) + length / int((end - start).sum())
        return dict(sorted(totals.items(), key=lambda pair: -pair[1]))

    def _path(self, outcome: Outcome, index: int) -> tuple[Array, Array, Array]:
        nodes, typical = self.job.step_nodes(index), self.ranks[index].typical
        return self.job.critical_path(outcome, nodes[typical[0]], nodes[typical[-1] + 1])
