"""How evenly a job's work is shared among its stages, ranks and microbatches, and the changes that would even it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope.derive.stages import Pass
from stepscope.model.arrays import Array, Floats, Ids, Integers, Mask, earlier_equals, follow, group_numbers, median_by
from stepscope.model.message import say, sentences
from stepscope.model.units import duration
from stepscope.replay.graph import Change
from stepscope.replay.passes import OPTIMIZER
from stepscope.replay.ranks import Ranks

_LEAST_SPREAD = 0.05  # of a pass's time, on a typical rank
_CORRELATED = 0.9  # the study's threshold
_CORRELATED_WITH_INPUTS = 0.6
_MOST_EVENTS = 20
_BEYOND_CHANCE = 4  # standard errors


@dataclass(frozen=True)
class Unevenness:
    """Passes that vary with their inputs."""

    shortest_ns: float  # of a forward pass through one stage, without the outer twentieths
    longest_ns: float
    correlation: float | None  # of a microbatch's forward and backward passes; None if shapes are the evidence

    @property
    def explanation(self) -> str:
        spread = say(
            "The same forward pass takes from {low} to {high}, and no rank is always the slow one.",
            low=duration(self.shortest_ns),
            high=duration(self.longest_ns),
        )
        if self.correlation is None:
            return sentences(spread, say("A step is slower where its inputs are larger."))
        together = say(
            "Its backward pass varies with it (correlation {correlation:.2f}), so the cause is its input.",
            correlation=self.correlation,
        )
        return sentences(spread, together)


@dataclass(frozen=True)
class LongStage:
    ranks: list[int]  # indices
    stages: tuple[int, ...]  # several, if they are interleaved
    is_last: bool
    busy_ns: float  # of one of those ranks, per step
    others_ns: float


class Balance:
    """Arrays have a row for each pass of each rank. Only those of typical steps count, and only those are changed.

    The ranks in `slow` are taken as already made as fast as their peers.
    """

    def __init__(self, ranks: Ranks, slow: Collection[int] = ()) -> None:
        self.ranks, self.slow = ranks, set(slow)
        self._passes = [(index, each) for index, rank in enumerate(ranks.ranks) if (each := rank.workload.passes)]
        columns = [np.zeros((7, 0), np.int64)]
        for index, each in self._passes:
            rank = ranks.ranks[index]
            own = np.full(len(each.step), index), np.isin(each.step, rank.typical), rank.numbers[each.step]
            columns.append(np.stack([*own, each.kind, each.stage, each.microbatch, each.busy]))
        table = np.concatenate(columns, axis=1)
        self._counts = table[1] > 0
        self.rank, _, self.step, self.kind, self.stage, self.microbatch, busy = table[:, self._counts]
        self.busy: Floats = busy.astype(float)
        is_slow = np.isin(self.rank, list(slow))
        peers = _mean(self.busy, self.kind, self.stage, among=~is_slow)
        self.busy *= np.where(is_slow & (peers > 0), peers / _mean(self.busy, self.kind, self.stage, self.rank), 1)

    def ideal(self) -> list[Change]:
        """As ByteDance's study defines it: each kind of pass takes its mean, and each kind of transfer its median."""
        computing = self._changes(self._means() / self.busy)
        parts = zip(computing, _typical_transfers(self.ranks), _mean_of_the_rest(self.ranks), strict=True)
        return [passes + transfers + rest for passes, transfers, rest in parts]

    def with_even_stages(self) -> list[Change]:
        """The same work, spread evenly over the stages."""
        shares = self._means() / _mean(self.busy, self.kind, self.stage)
        return self._changes(np.where(self.stage >= 0, shares, 1))

    def with_even_inputs(self) -> list[Change]:
        """Each step's work, spread evenly over its replicas and microbatches."""
        shares = _mean(self.busy, self.kind, self.stage, self.step) / self.busy
        return self._changes(np.where(self.kind != OPTIMIZER, shares, 1))

    def _means(self) -> Floats:
        """Of each row's kind. Representatives hold more than their share of slow ranks, and of their stages."""
        if self.ranks.given == len(self.ranks.ranks):
            return _mean(self.busy, self.kind)
        _, of_rank = group_numbers(self.kind, self.stage, self.rank)
        cell, of_stage = group_numbers(self.kind[of_rank], self.stage[of_rank])
        usual = median_by(cell, _mean(self.busy, self.kind, self.stage, self.rank)[of_rank], len(of_stage))
        kind = self.kind[of_rank[of_stage]]
        means: Floats = (np.bincount(kind, usual) / np.bincount(kind).clip(1))[self.kind]
        return means

    def _changes(self, factors: Floats) -> list[Change]:
        every, changes = np.ones(len(self._counts)), [Change()] * len(self.ranks.ranks)
        every[self._counts] = factors
        parts = np.split(every, np.cumsum([len(each.step) for _, each in self._passes]))
        for (index, passes), own in zip(self._passes, parts, strict=False):
            changes[index] = passes.scaled(own)
        return changes

    def longest_passes(self, index: int) -> list[int]:
        """Their events, or the rank's collectives where no event marks a pass."""
        passes = dict(self._passes)[index]
        marked = passes.event[np.argsort(-passes.busy, kind="stable")]
        events = marked[marked >= 0] if marked.max() >= 0 else self.ranks.ranks[index].graph.collectives.event
        return [int(event) for event in events[:_MOST_EVENTS]]

    @cached_property
    def long_stage(self) -> LongStage | None:
        """The pipeline's position whose ranks compute for longest."""
        position = positions_of(self.ranks)
        if not position.any():
            return None
        busy = np.bincount(self.rank, self.busy * (self.stage >= 0), len(position))
        loads = np.bincount(position, busy / [len(rank.typical) for rank in self.ranks.ranks]) / np.bincount(position)
        members = np.flatnonzero(position == loads.argmax()).tolist()
        stages = self.ranks.ranks[members[0]].workload.stages
        is_last = self.stage.max() in stages and not self.ranks.share_lacking_peers
        return LongStage(members, stages, is_last, float(loads.max()), float(np.delete(loads, loads.argmax()).mean()))

    @cached_property
    def unevenness(self) -> Unevenness | None:
        """Longer sequences slow a microbatch's forward and backward passes alike, and on any rank.

        A slow rank also slows both, and a busy machine whole steps. So each rank's and each step's mean is left out.
        """
        forward = np.flatnonzero(self.kind == Pass.FORWARD)
        if not len(forward):
            return None
        rank, stage, step, time = self.rank[forward], self.stage[forward], self.step[forward], self.busy[forward]
        own = time / _mean(time, rank, stage) - 1
        spreads = np.sqrt(np.bincount(rank, own**2) / np.bincount(rank).clip(1))[np.unique(rank)]
        if np.sort(spreads)[(len(spreads) - 1) // 2] < _LEAST_SPREAD:
            return None
        longest = np.percentile(time[stage == stage[time.argmax()]], [5, 95]).tolist()
        microbatch, firsts = group_numbers(self.rank, self.stage, self.step, self.microbatch)
        later = np.bincount(microbatch, self.busy * np.isin(self.kind, (Pass.BACKWARD, Pass.WEIGHT)), len(firsts))
        correlation = _correlation(time, later[microbatch[forward]], rank, stage, step)
        if correlation >= _CORRELATED:
            return Unevenness(longest[0], longest[1], correlation)
        return Unevenness(longest[0], longest[1], None) if self._follows_inputs() else None

    def _follows_inputs(self) -> bool:
        """Whether a rank's step takes longer when its operators' inputs are larger."""
        turn, firsts = group_numbers(self.rank, self.step)
        sizes = []
        for index in np.unique(self.rank).tolist():
            rank = self.ranks.ranks[index]
            if rank.workload.elements is None:
                return False
            order = np.argsort(rank.numbers)
            steps = order[np.searchsorted(rank.numbers[order], self.step[firsts[self.rank[firsts] == index]])]
            sizes.append(rank.workload.elements[steps].astype(float))
        rank = self.rank[firsts]
        places = rank, positions_of(self.ranks)[rank], self.step[firsts]
        return _correlation(np.bincount(turn, self.busy), np.concatenate(sizes), *places) >= _CORRELATED_WITH_INPUTS

    def is_slow_beyond_chance(self, indices: list[int]) -> bool:
        """Whether these ranks' passes are longer than their peers' by more than uneven inputs would make them."""
        is_own = np.isin(self.rank, indices)[self.kind == Pass.FORWARD]
        time, stage, rank = (each[self.kind == Pass.FORWARD] for each in (self.busy, self.stage, self.rank))
        if is_own.all() or not is_own.any():
            return True
        spread = (time / _mean(time, rank, stage))[~is_own].std()
        excess = (time / _mean(time, stage, among=~is_own).clip(1))[is_own].mean() - 1
        return bool(excess > _BEYOND_CHANCE * spread * np.sqrt(1 / is_own.sum() + 1 / (~is_own).sum()))


def stage_label(stages: tuple[int, ...]) -> str:
    if len(stages) == 1:
        return say("stage {stage}", stage=stages[0])
    return say("stages {stages}", stages=", ".join(map(str, stages)))


def positions_of(ranks: Ranks) -> Ids:
    """A number that the ranks of the same stages share. It is 0 for all, unless each rank's stages are known."""
    stages = [rank.workload.stages for rank in ranks.ranks]
    numbers = {each: number for number, each in enumerate(sorted(set(stages)))}
    return np.array([numbers[each] for each in stages] if all(stages) else [0] * len(stages))


def _mean(values: Floats, *keys: Array, among: Mask | None = None) -> Floats:
    """For each row, the mean of the rows with its keys; 0 if none of those is `among` the chosen."""
    group = group_numbers(*keys)[0]
    weights = np.ones(len(values)) if among is None else among.astype(float)
    means: Floats = np.bincount(group, values * weights) / np.bincount(group, weights).clip(1)
    return means[group]


def _correlation(one: Array, other: Array, rank: Ids, stage: Integers, step: Integers) -> float:
    """Of what is left of two measures without each rank's and each step's mean; 0 if chance could have given it."""
    left = []
    for values in (one, other):
        relative = values / _mean(values, rank, stage).clip(1)
        left.append(relative - _mean(relative, stage, step))
    taken = sum(len(group_numbers(*keys)[1]) for keys in ((rank, stage), (stage, step))) - len(np.unique(stage))
    freedom, spreads = len(one) - taken - 1, [float(each.std()) for each in left]
    if freedom < 1 or min(spreads) < _LEAST_SPREAD / 2:
        return 0
    correlation = min(float(np.mean(left[0] * left[1])) / (spreads[0] * spreads[1]), 1)
    return correlation if correlation**2 * freedom >= _BEYOND_CHANCE**2 * (1 - correlation**2) else 0


def _mean_of_the_rest(ranks: Ranks) -> list[Change]:
    """Computation outside the passes, where the trace names its kinds."""
    rows, names, lengths = [], [], []
    for rank in ranks.ranks:
        passes, queues = rank.workload.passes, rank.graph.queues
        own = passes.other_names if passes and passes.other_names is not None else np.zeros(0, np.int64)
        rows.append(np.flatnonzero(own >= 0))
        names.append(own[rows[-1]])
        lengths.append(queues.end[rows[-1]] - queues.start[rows[-1]])
    means = _mean(np.concatenate(lengths).astype(float), np.concatenate(names)).round().astype(np.int64)
    parts = np.split(means, np.cumsum([len(each) for each in rows[:-1]], dtype=np.int64))
    return [Change(durations=(own,)) for own in zip(rows, parts, strict=True)]


def _typical_transfers(ranks: Ranks) -> list[Change]:
    """Calls are of one kind by name, else by operation and size, else by their place in the step."""
    job, calls = ranks.job, ranks.job.calls
    names, steps = [], []
    for rank in ranks.ranks:
        passes, step = rank.workload.passes, rank.graph.collectives.step
        names.append(passes.call_names if passes and passes.call_names is not None else np.full(len(step), -1))
        steps.append(np.where(np.isin(step, rank.numbers[rank.typical]), step, -1))
    name, step = np.concatenate(names), np.concatenate(steps)
    # Without its peers, a call's duration holds its waiting.
    rows = np.flatnonzero((calls.row >= 0) & (step >= 0) & ((job.is_joined & ~job.lacks_peers) | (name >= 0)))
    name, rank_of_call, size = name[rows], calls.rank[rows], calls.size[rows]
    turn = group_numbers(rank_of_call, step[rows], calls.operation[rows])[0]
    place = earlier_equals(turn)
    placed = (each * (size < 0) for each in (place, follow(np.bincount(turn), turn)))
    likeness = calls.operation[rows], job.arrivals.group_size[rows], size, *placed
    kind, firsts = group_numbers(name, *(each * (name < 0) for each in likeness))
    typical = median_by(kind, job.unchanged.weight[calls.edge[rows]], len(firsts))[kind]
    bounds = np.searchsorted(rank_of_call, np.arange(1, len(ranks.ranks)))
    return [
        Change(durations=(own,))
        for own in zip(*(np.split(each, bounds) for each in (calls.row[rows], typical)), strict=True)
    ]
