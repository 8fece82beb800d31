"""The ranks, nodes and stages that others wait for, step after step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepscope.model.arrays import Array, Floats, Ids, Integers, Mask, Times, follow, group_numbers, median_by, sum_by
from stepscope.model.message import listed, say, sentences
from stepscope.model.units import duration
from stepscope.replay.balance import Balance, positions_of, stage_label
from stepscope.replay.graph import Change
from stepscope.replay.predictions import Estimate, estimate, savings_of_fixes
from stepscope.replay.ranks import Fix, Ranks

_LEAST_COST = 0.05  # of the step
_LEAST_STEPS = 0.75  # the share of steps in which it must be late; someone is last in every collective
_MOST_STRAGGLERS = 4
_MORE_WORK = 1.1
_EXPLAINED = 0.85
_LEAST_AWAITED = 0.1  # of the saving; the rest could be in the rank's own step, which nobody waits for
REASONS = {
    "data-loading": say("loading data"),
    "garbage-collection": say("in garbage collection"),
    "compilation": say("compiling"),
    "host-work": say("in host work outside operators"),
    "more-work": say("computing, on more work than theirs"),
    "slower": say("computing, on the same work"),
    "compute": say("computing, with as many calls; record shapes to tell larger inputs from a slower device"),
    "long-stage": say("computing its stage of the pipeline"),
}
_COMPUTING = ("more-work", "slower", "compute", "host-work")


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
    scope: str  # what `together` have in common: "rank" for nothing, "node" or "stage"
    origin: str  # its name
    names: tuple[str, ...]  # of `together`
    may_be_stage: bool  # it was compared with all ranks of a pipeline, whose stages are unknown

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
        if self.may_be_stage:
            why = sentences(why, say("The pipeline's stages are unknown, so a long stage would look the same."))
        rest = (name for index, name in zip(self.together, self.names, strict=True) if index != self.index)
        shared = say("The saving needs {ranks} fixed too, being about as late.", ranks=listed(rest))
        if self.scope != "rank":
            shared = say(
                "So do the other ranks of {origin}, and the saving is for all {count:,}.",
                origin=self.origin,
                count=others + 1,
            )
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
    """Late ranks are tried one by one, then together, as for a slow node; then the ranks of a pipeline's longest stage.

    A rank that is late only through waiting for another spends no more than its peers, so fixing it gains nothing.
    """
    least, net = _LEAST_COST * float(ranks.typical(ranks.job.unchanged.steps).mean()), late.caused_ns - late.waited_ns
    if least <= 0 or not ranks.job.is_joined.any():  # beside steps of no length, no saving at all would count
        return []
    position = positions_of(ranks)
    excess = _excess_over_peers(ranks, position)
    late_ones = [index for index in late_ranks(late) if net[index] >= least / 2]
    busy_ones = [index for index in np.argsort(-excess, kind="stable").tolist() if excess[index] >= least / 2]
    has_peers = np.bincount(position)[position] > 1
    suspects = [index for index in dict.fromkeys(busy_ones + late_ones) if has_peers[index]]
    alike = _alike(busy_ones, excess)
    # A slow node or replica is one fault, even where fixing a part of it would gain something.
    is_one_fault = len(alike) > 1 and (_node_of(ranks, alike) or 0 < position.max() < len(set(position[alike])))
    found = _if_costly(ranks, late, alike, [], least) if is_one_fault else []
    for index in _without(suspects, found)[:_MOST_STRAGGLERS]:
        found += _if_costly(ranks, late, [index], found, least)
    alike = (
        _alike(_without(busy_ones, found), excess) if busy_ones or found or position.any() else _alike(suspects, net)
    )
    if len(alike) > 1:
        found += _if_costly(ranks, late, alike, found, least)
    return found + (_in_longest_stage(ranks, late, position, found, least) if position.any() else [])


def _alike(worst_first: list[int], measure: Array) -> list[int]:
    return [index for index in worst_first if measure[index] >= measure[worst_first[0]] / 2]


def _without(indices: list[int], found: Sequence[Straggler]) -> list[int]:
    known = {each.index for each in found}
    return [index for index in indices if index not in known]


def _excess_over_peers(ranks: Ranks, position: Ids) -> Floats:
    """The most that each rank spends on one thing beyond the median of its stage's ranks, in three steps of four."""
    numbers = np.concatenate([rank.numbers[rank.typical] for rank in ranks.ranks])
    counts = np.array([len(rank.typical) for rank in ranks.ranks])
    index = np.repeat(np.arange(len(counts)), counts)
    group, firsts = group_numbers(position[index], numbers)
    most = np.zeros(len(counts))
    for name in ranks.ranks[0].workload.times:
        times = np.concatenate([rank.workload.times[name][rank.typical] for rank in ranks.ranks])
        excess = times - median_by(group, times, len(firsts))[group]
        usual = excess[np.lexsort((excess, index))][np.cumsum(counts) - np.ceil(_LEAST_STEPS * counts).astype(int)]
        most = np.maximum(most, usual)
    return most


def _in_longest_stage(
    ranks: Ranks, late: Lateness, position: Ids, found: list[Straggler], least: float
) -> list[Straggler]:
    """The stage itself; or most of its ranks, if some keep pace with the other stages."""
    own = np.array([sum(each[rank.typical].mean() for each in rank.workload.times.values()) for rank in ranks.ranks])
    left = np.array(_without(list(range(len(own))), found), np.int64)
    if not len(left):
        return []
    loads = np.bincount(position[left], own[left]) / np.bincount(position[left]).clip(1)
    members, others = left[position[left] == loads.argmax()], left[position[left] != loads.argmax()]
    if not len(others):
        return []
    slow = members[own[members] > (np.median(own[members]) + np.median(own[others])) / 2]
    if 0 < len(slow) < len(members) and (most := _if_costly(ranks, late, slow.tolist(), found, least)):
        return most
    return _if_costly(ranks, late, members.tolist(), found, least, is_stage=True)


def _if_costly(
    ranks: Ranks, late: Lateness, together: list[int], found: list[Straggler], least: float, *, is_stage: bool = False
) -> list[Straggler]:
    fixes = fixes_for(ranks, together, is_stage=is_stage)
    saved = savings_of_fixes(ranks, fixes, [each.fix for each in found])
    saving = saved[0]
    noise = 2 * saving.std(ddof=1) / np.sqrt(len(saving)) if len(saving) > 1 else 2 * least
    # A large saving in every step is no chance, however much it varies.
    if np.median(saving) < least or (saving.mean() <= noise and (len(saving) < 2 or saving.min() < 3 * least)):
        return []
    if np.delete(late.waited_ns, together).max(initial=0) < _LEAST_AWAITED * saving.mean():
        return []
    cost, peers = estimate(ranks, saved), _Peers(ranks, together, is_stage)
    reasons = [peers.reason(index, cost.value) for index in together]
    if not is_stage and reasons[0][0] in _COMPUTING:
        balance = Balance(ranks)
        if balance.unevenness and not balance.is_slow_beyond_chance(together):
            return []
    scope, origin = _place(ranks, together, is_stage)
    names, is_unplaced = tuple(ranks.ranks[index].identity.label for index in together), not positions_of(ranks).any()
    return [
        Straggler(
            *(fix, tuple(together), cost, *why, scope, origin or name),
            names=names,
            may_be_stage=is_unplaced and why[0] in _COMPUTING and ranks.ranks[fix.index].is_in_pipeline,
        )
        for fix, why, name in zip(fixes, reasons, names, strict=True)
    ]


def _place(ranks: Ranks, together: list[int], is_stage: bool) -> tuple[str, str | None]:
    """The scope of a fault that these ranks share, and its name if that is not each rank's own."""
    if is_stage:
        return "stage", stage_label(ranks.ranks[together[0]].workload.stages)
    if host := _node_of(ranks, together):
        return "node", say("node {host}", host=host)
    return "rank", None


def _node_of(ranks: Ranks, together: list[int]) -> str | None:
    """The host whose ranks these are, if they are several, and all that it has."""
    hosts = [rank.graph.collectives.host for rank in ranks.ranks]
    own = {index for index, host in enumerate(hosts) if host == hosts[together[0]]}
    return hosts[together[0]] if len(own) > 1 and own == set(together) else None


def fixes_for(ranks: Ranks, late: list[int], *, is_stage: bool = False) -> list[Fix]:
    """Cuts what these ranks spend beyond their peers' median; or, if that does too little, lets nobody wait."""
    peers = _Peers(ranks, late, is_stage)
    cuts, dropped = [Fix(index, peers.cut(index)) for index in late], [Fix(index) for index in late]
    # The stages of a pipeline cannot do without each other.
    if len(late) == len(ranks.ranks) or any(len(ranks.ranks[index].graph.collectives.messages) for index in late):
        return cuts
    before, *after = (float(ranks.typical(ranks.baseline(fixes)).mean()) for fixes in ([], cuts, dropped))
    return cuts if before - after[0] >= _EXPLAINED * (before - after[1]) else dropped


class _Peers:
    """Compares late ranks with the others of their stage; or, as a stage, with the other stages."""

    def __init__(self, ranks: Ranks, late: list[int], is_stage: bool) -> None:
        self._ranks, self._is_stage, self._position = ranks.ranks, is_stage, positions_of(ranks)
        self._is_late = np.isin(np.arange(len(ranks.ranks)), late)
        loads = [rank.workload for rank in ranks.ranks]
        self._times = {name: self._means([load.times[name] for load in loads]) for name in loads[0].times}
        elements = [load.elements for load in loads if load.elements is not None]
        self._has_shapes = len(elements) == len(loads)
        self._work = [self._means(each) for each in [[load.calls for load in loads], *[elements] * self._has_shapes]]

    def _means(self, values: list[Integers]) -> Floats:
        return np.array([each[rank.typical].mean() for rank, each in zip(self._ranks, values, strict=True)])

    def _theirs(self, index: int, means: Floats) -> float:
        peers = ~self._is_late & ((self._position == self._position[index]) != self._is_stage)
        return float(np.median(means[peers]) if peers.any() else means[index])

    def cut(self, index: int) -> Change:
        change = Change()
        for name, removal in self._ranks[index].workload.removals.items():
            own, theirs = float(self._times[name][index]), self._theirs(index, self._times[name])
            if own > theirs:
                host = tuple((time, theirs / own) for time, _ in removal.host)
                change += Change(host, tuple((work, theirs / own) for work, _ in removal.work))
        return change

    def reason(self, index: int, cost: float) -> tuple[str | None, int | None]:
        """Where the rank spends most beyond its peers, and how much."""
        excess = {name: float(means[index]) - self._theirs(index, means) for name, means in self._times.items()}
        reason = max(excess, key=excess.__getitem__)
        if excess[reason] < cost / 3:
            return None, None
        if reason == "compute" or (self._is_stage and reason == "host-work" and self._is_in_passes(index)):
            return self._kind_of_compute(index), round(excess[reason])
        return reason, round(excess[reason])

    def _is_in_passes(self, index: int) -> bool:
        """Without a device, a stage's own Python is its compute too."""
        passes = self._ranks[index].workload.passes
        return bool(passes and passes.stretches is not None)

    def _kind_of_compute(self, index: int) -> str:
        has_more = any(means[index] > _MORE_WORK * self._theirs(index, means) for means in self._work)
        if self._is_stage:
            is_alone = (self._position == self._position[index]).sum() == 1
            on_device = not self._is_in_passes(index)
            return "slower" if is_alone and on_device and self._has_shapes and not has_more else "long-stage"
        # Larger inputs would slow every stage that they pass through.
        spares_a_stage = len(set(self._position[self._is_late])) <= self._position.max()
        return "more-work" if has_more else "slower" if self._has_shapes or spares_a_stage else "compute"


def victims_of(ranks: Ranks, late: Lateness, found: Sequence[Straggler], origin: Straggler) -> str:
    """A sentence on the ranks that keep others waiting only because they wait for `origin`; empty if there are none."""
    victims = [
        ranks.ranks[index].identity.label
        for index, each in enumerate(origins(awaited_most(ranks), found))
        if each and each.together == origin.together and each.index != index
        if late.caused_ns[index] >= origin.cost.value / 2
    ]
    if not victims:
        return ""
    return say("These are victims, late only because they wait in turn: {ranks}.", ranks=listed(victims))


def awaited_most(ranks: Ranks) -> Ids:
    """For each rank, the one that it waited for longest, or -1."""
    arrivals, count = ranks.job.arrivals, len(ranks.ranks)
    calls = np.flatnonzero((arrivals.wait > 0) & (ranks.job.calls.row >= 0))
    waiter, last = arrivals.trace[calls], arrivals.trace[arrivals.shortest[arrivals.match[calls]]]
    pair, firsts = group_numbers(waiter, last)
    longest_last = firsts[np.argsort(sum_by(pair, arrivals.wait[calls], len(firsts)), kind="stable")]
    awaited = np.full(count, -1)
    awaited[waiter[longest_last]] = last[longest_last]
    return np.where(awaited == np.arange(count), -1, awaited)


def origins(awaited: Ids, found: Sequence[Straggler]) -> list[Straggler | None]:
    """For each rank, the straggler that its waiting leads to, through those who waited in turn."""
    onward = np.where(awaited < 0, np.arange(len(awaited)), awaited)
    roots = {each.index: each for each in found}
    onward[list(roots)] = list(roots)
    for _ in range(len(awaited).bit_length()):
        onward = onward[onward]
    # Neighbouring stages can wait for each other in turn. With one cause, that is still where it began.
    only = found[0] if len({each.together for each in found}) == 1 else None
    return [
        roots.get(end, only if first >= 0 else None)
        for first, end in zip(awaited.tolist(), onward.tolist(), strict=True)
    ]
