"""The ranks that others wait for, step after step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from stepscope.model.arrays import Array, follow, sum_by
from stepscope.model.message import say
from stepscope.model.units import duration
from stepscope.replay.graph import Change
from stepscope.replay.predictions import Estimate, estimate, savings_of_fix
from stepscope.replay.ranks import Fix, Ranks

_LEAST_COST = 0.05  # of the step
_LEAST_STEPS = 0.75  # the share of steps in which it must be late; someone is last in every collective
_MOST_STRAGGLERS = 4
_MORE_WORK = 1.1
_EXPLAINED = 0.85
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
    """Per rank. Counts are those of `comms`, and times are per typical step."""

    meetings: Array
    times_last: Array
    late_steps: Array  # the share of steps in which it kept others waiting for longer than it waited
    caused_ns: Array  # how long its peers waited for it, on average
    waited_ns: Array


@dataclass(frozen=True)
class Straggler:
    fix: Fix
    cost: Estimate
    reason: str | None
    excess_ns: int | None  # per step, spent on that reason beyond its peers' median

    @property
    def index(self) -> int:
        return self.fix.index

    @property
    def explanation(self) -> str:
        if not self.reason:
            return say("The trace does not show why.")
        return say(
            "It spends {time} a step more than its peers {doing}.",
            time=duration(self.excess_ns),
            doing=REASONS[self.reason],
        )


def lateness(ranks: Ranks, chosen: Sequence[Array] | None = None) -> Lateness:
    """`chosen` masks each rank's collectives for the counts; by default all count."""
    arrivals, calls, count = ranks.job.arrivals, ranks.job.calls, len(ranks.ranks)
    places = []
    for rank, row in zip(ranks.ranks, arrivals.by_trace(calls.row), strict=True):
        edges = rank.graph.recorded[rank.graph.step_nodes]
        place = np.searchsorted(edges, follow(rank.graph.queues.start, row), "right") - 1
        places.append(np.where((row >= 0) & np.isin(place, rank.typical), place, -1))
    place = np.concatenate(places)
    is_typical = place >= 0
    caused = arrivals.caused // (follow(arrivals.ranks, arrivals.meeting) - 1).clip(1)

    steps = np.array([len(rank.typical) for rank in ranks.ranks])
    width = int(place.max(initial=0)) + 1
    net = sum_by((calls.rank * width + place)[is_typical], (caused - arrivals.wait)[is_typical], count * width)
    counts = arrivals.is_matched & (True if chosen is None else np.concatenate(chosen))
    return Lateness(
        sum_by(calls.rank, counts, count),
        sum_by(calls.rank, counts & arrivals.is_last, count),
        (net.reshape(count, width) > 0).sum(axis=1) / steps,
        sum_by(calls.rank, caused * is_typical, count) // steps,
        sum_by(calls.rank, arrivals.wait * is_typical, count) // steps,
    )


def late_ranks(late: Lateness) -> list[int]:
    """Those that others wait for in most steps, worst first. One that only waited in another group drops out."""
    net = late.caused_ns - late.waited_ns
    worst = np.argsort(-net, kind="stable")[: min(_MOST_STRAGGLERS, len(net) // 2)].tolist()
    return [index for index in worst if net[index] > 0 and late.late_steps[index] >= _LEAST_STEPS]


def find_stragglers(ranks: Ranks, late: Lateness) -> list[Straggler]:
    least = _LEAST_COST * float(ranks.typical(ranks.job.unchanged.steps).mean())
    found: list[Straggler] = []
    for index in late_ranks(late):
        if late.caused_ns[index] - late.waited_ns[index] < least / 2:
            continue
        fix = fix_for(ranks, index)
        saved = savings_of_fix(ranks, fix, [each.fix for each in found])
        saving = saved[0]
        noise = 2 * saving.std(ddof=1) / np.sqrt(len(saving)) if len(saving) > 1 else 2 * least
        # A large saving in every step is no chance, however much it varies.
        if np.median(saving) >= least and (saving.mean() > noise or saving.min() >= 3 * least):
            found.append(Straggler(fix, estimate(ranks, saved), *_reason(ranks, index, float(saving.mean()))))
    return found


def fix_for(ranks: Ranks, index: int) -> Fix:
    """Cuts what the rank spends beyond its peers' median. Where that is not why it is late, nobody waits for it."""
    change = Change()
    for name, removal in ranks.ranks[index].workload.removals.items():
        own, theirs = _own_and_peers(ranks, index, [rank.workload.times[name] for rank in ranks.ranks])
        if own > theirs:
            host = tuple((time, theirs / own) for time, _ in removal.host)
            change += Change(host, tuple((work, theirs / own) for work, _ in removal.work))
    cut, dropped = Fix(index, change), Fix(index)
    if len(ranks.ranks[index].graph.collectives.messages):  # the stages of a pipeline cannot do without each other
        return cut
    before, *after = (float(ranks.typical(ranks.baseline(fixes)).mean()) for fixes in ([], [cut], [dropped]))
    return cut if before - after[0] >= _EXPLAINED * (before - after[1]) else dropped


def _own_and_peers(ranks: Ranks, index: int, values: list[Array]) -> tuple[float, float]:
    means = [float(each[rank.typical].mean()) for rank, each in zip(ranks.ranks, values, strict=True)]
    return means.pop(index), float(np.median(means))


def _reason(ranks: Ranks, index: int, cost: float) -> tuple[str | None, int | None]:
    own_and_peers = partial(_own_and_peers, ranks, index)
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
