"""The ranks that others wait for, step after step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from stepscope.model.arrays import Floats, Integers, Mask, Times, follow, sum_by
from stepscope.model.message import say, sentences
from stepscope.model.units import duration
from stepscope.replay.graph import Change
from stepscope.replay.predictions import Estimate, estimate, savings_of_fixes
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

    matched_calls: Integers
    times_last: Integers
    late_steps: Floats  # the share of steps in which it kept others waiting for longer than it waited
    caused_ns: Times  # how long its peers waited for it, on average
    waited_ns: Times


@dataclass(frozen=True)
class Straggler:
    fix: Fix
    together: tuple[int, ...]  # the ranks, itself among them, that must all be fixed for this cost to be saved
    cost: Estimate
    reason: str | None
    excess_ns: int | None  # per step, spent on that reason beyond its peers' median

    @property
    def index(self) -> int:
        return self.fix.index

    @property
    def leads(self) -> bool:
        return self.index == self.together[0]

    @property
    def explanation(self) -> str:
        why, others = say("The trace does not show why."), len(self.together) - 1
        if self.reason:
            excess, doing = duration(self.excess_ns), REASONS[self.reason]
            why = say("It spends {time} a step more than its peers {doing}.", time=excess, doing=doing)
        shared = say("The saving needs {count:,} more fixed too, being about as late.", count=others)
        return sentences(why, shared if others else "")


def lateness(ranks: Ranks, chosen: Sequence[Mask] | None = None) -> Lateness:
    """`chosen` masks each rank's collectives for the counts; by default all count."""
    arrivals, calls, count = ranks.job.arrivals, ranks.job.calls, len(ranks.ranks)
    places = []
    for rank, row in zip(ranks.ranks, arrivals.by_trace(calls.row), strict=True):
        edges = rank.graph.recorded[rank.graph.step_nodes]
        place = np.searchsorted(edges, follow(rank.graph.queues.start, row), "right") - 1
        places.append(np.where((row >= 0) & np.isin(place, rank.typical), place, -1))
    place = np.concatenate(places)
    is_typical = place >= 0
    caused = arrivals.caused // (follow(arrivals.ranks, arrivals.match) - 1).clip(1)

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
    """The ranks that others wait for in most steps, worst first, less those that another group held up."""
    net = late.caused_ns - late.waited_ns
    worst = np.argsort(-net, kind="stable")[: len(net) // 2].tolist()
    return [index for index in worst if net[index] > 0 and late.late_steps[index] >= _LEAST_STEPS]


def find_stragglers(ranks: Ranks, late: Lateness) -> list[Straggler]:
    """Late ranks are tried one by one. If that gains nothing, as for the ranks of one slow stage, then together."""
    least, net = _LEAST_COST * float(ranks.typical(ranks.job.unchanged.steps).mean()), late.caused_ns - late.waited_ns
    suspects = [index for index in late_ranks(late) if net[index] >= least / 2]
    found: list[Straggler] = []
    for index in suspects[:_MOST_STRAGGLERS]:
        found += _if_costly(ranks, [index], [each.fix for each in found], least)
    alike = [index for index in suspects if net[index] >= net[suspects[0]] / 2]
    return found or (_if_costly(ranks, alike, [], least) if len(alike) > 1 else [])


def _if_costly(ranks: Ranks, together: list[int], done: list[Fix], least: float) -> list[Straggler]:
    fixes = fixes_for(ranks, together)
    saved = savings_of_fixes(ranks, fixes, done)
    saving = saved[0]
    noise = 2 * saving.std(ddof=1) / np.sqrt(len(saving)) if len(saving) > 1 else 2 * least
    # A large saving in every step is no chance, however much it varies.
    if np.median(saving) < least or (saving.mean() <= noise and (len(saving) < 2 or saving.min() < 3 * least)):
        return []
    cost = estimate(ranks, saved)
    return [Straggler(fix, tuple(together), cost, *_reason(ranks, fix.index, together, cost.value)) for fix in fixes]


def fixes_for(ranks: Ranks, late: list[int]) -> list[Fix]:
    """Cuts what these ranks spend beyond the others' median; or, if that does too little, lets nobody wait."""
    cuts, dropped = [Fix(index, _cut_to_peers(ranks, index, late)) for index in late], [Fix(index) for index in late]
    # The stages of a pipeline cannot do without each other.
    if any(len(ranks.ranks[index].graph.collectives.messages) for index in late):
        return cuts
    before, *after = (float(ranks.typical(ranks.baseline(fixes)).mean()) for fixes in ([], cuts, dropped))
    return cuts if before - after[0] >= _EXPLAINED * (before - after[1]) else dropped


def _cut_to_peers(ranks: Ranks, index: int, late: list[int]) -> Change:
    change = Change()
    for name, removal in ranks.ranks[index].workload.removals.items():
        own, theirs = _own_and_peers(ranks, index, late, [rank.workload.times[name] for rank in ranks.ranks])
        if own > theirs:
            host = tuple((time, theirs / own) for time, _ in removal.host)
            change += Change(host, tuple((work, theirs / own) for work, _ in removal.work))
    return change


def _own_and_peers(ranks: Ranks, index: int, late: list[int], values: list[Integers]) -> tuple[float, float]:
    means = [float(each[rank.typical].mean()) for rank, each in zip(ranks.ranks, values, strict=True)]
    return means[index], float(np.median(np.delete(means, late)))


def _reason(ranks: Ranks, index: int, late: list[int], cost: float) -> tuple[str | None, int | None]:
    own_and_peers = partial(_own_and_peers, ranks, index, late)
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
