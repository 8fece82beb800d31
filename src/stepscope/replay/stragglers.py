"""The ranks that others wait for, step after step."""

from dataclasses import dataclass

import numpy as np

from stepscope.model.arrays import Array, max_by, sum_by
from stepscope.model.message import say
from stepscope.model.units import duration
from stepscope.replay.ranks import Ranks

_LEAST_COST = 0.05  # of the step
_LEAST_STEPS = 0.75  # the share of steps in which it must be late; someone is last in every collective
_MOST_STRAGGLERS = 4
_MORE_WORK = 1.1
REASONS = {
    "data-loading": say("loading data"),
    "garbage-collection": say("in garbage collection"),
    "compilation": say("compiling"),
    "host-work": say("in host work outside operators"),
    "more-work": say("computing, on more work than theirs"),
    "slower": say("computing, on the same work"),
    "compute": say("computing, with as many calls; record shapes to tell larger inputs from a slower device"),
}


@dataclass(frozen=True)
class Lateness:
    """Per rank, over the typical steps."""

    meetings: Array
    times_last: Array
    late_steps: Array  # the share of steps in which it kept others waiting for longer than it waited
    caused_ns: Array  # per step: how long its peers waited for it, on average
    waited_ns: Array


@dataclass(frozen=True)
class Straggler:
    index: int
    cost_ns: int
    reason: str | None
    excess_ns: int | None  # per step, spent on that reason beyond its peers' median

    @property
    def explanation(self) -> str:
        if not self.reason:
            return say("The trace does not show why.")
        return say(
            "It spends {time} a step more than its peers {doing}.",
            time=duration(self.excess_ns),
            doing=REASONS[self.reason],
        )


def lateness(ranks: Ranks) -> Lateness:
    job, count = ranks.job, len(ranks.ranks)
    place, counts = np.zeros(len(job.rank), np.int64), np.zeros(len(job.rank), bool)
    for index, rank in enumerate(ranks.ranks):
        own = slice(*np.searchsorted(job.rank, [index, index + 1]))
        edges = rank.graph.recorded[rank.graph.step_nodes]
        place[own] = np.searchsorted(edges, rank.graph.queues.start[job.row[own]], "right") - 1
        counts[own] = np.isin(place[own], rank.typical)
    size = int(job.meeting.max(initial=-1)) + 1
    wait = max_by(job.meeting, job.arrival, size)[job.meeting] - job.arrival
    peers = np.bincount(job.meeting, minlength=size) - 1
    caused = np.where(wait == 0, (sum_by(job.meeting, wait, size) // peers.clip(1))[job.meeting], 0)

    steps = np.array([len(rank.typical) for rank in ranks.ranks])
    width = int(place.max(initial=0)) + 1
    net = sum_by((job.rank * width + place)[counts], (caused - wait)[counts], count * width).reshape(count, width)

    def total(values: Array) -> Array:
        return sum_by(job.rank[counts], values[counts], count)

    return Lateness(
        total(counts),
        total((wait == 0) & (caused > 0)),
        (net > 0).sum(axis=1) / steps,
        total(caused) // steps,
        total(wait) // steps,
    )


def find_stragglers(ranks: Ranks, late: Lateness) -> list[Straggler]:
    """A rank that is late only because it waited in another group has waited as much as it delays, and drops out."""
    before = ranks.typical(ranks.job.unchanged.steps)
    least = _LEAST_COST * float(before.mean())
    net = late.caused_ns - late.waited_ns
    found: list[Straggler] = []
    for index in np.argsort(-net)[: min(_MOST_STRAGGLERS, len(net) // 2)].tolist():
        if net[index] < least / 2 or late.late_steps[index] < _LEAST_STEPS:
            continue
        after = ranks.typical(ranks.predict(absent=[*(each.index for each in found), index])[1])
        saving = before - after
        noise = 2 * saving.std(ddof=1) / np.sqrt(len(saving)) if len(saving) > 1 else 2 * least
        if np.median(saving) >= least and saving.mean() > noise:
            found.append(Straggler(index, round(float(saving.mean())), *_reason(ranks, index, float(saving.mean()))))
            before = after
    return found


def _reason(ranks: Ranks, index: int, cost: float) -> tuple[str | None, int | None]:
    def own_and_peers(values: list[Array]) -> tuple[float, float]:
        means = [float(each[rank.typical].mean()) for rank, each in zip(ranks.ranks, values, strict=True)]
        return means.pop(index), float(np.median(means))

    loads = [rank.workload for rank in ranks.ranks]
    excess = {
        name: float(np.subtract(*own_and_peers([load.times[name] for load in loads]))) for name in loads[index].times
    }
    reason = max(excess, key=excess.__getitem__)
    if excess[reason] < cost / 3:
        return None, None
    amount = round(excess[reason])
    if reason == "compute":
        elements = [load.elements for load in loads if load.elements is not None]
        measures = [[load.calls for load in loads], *([elements] if len(elements) == len(loads) else [])]
        if any(own > _MORE_WORK * theirs for own, theirs in map(own_and_peers, measures)):
            return "more-work", amount
        return "slower" if len(measures) > 1 else "compute", amount
    return reason, amount
