"""Pairs the steps of two sides whose times share a pattern, such as a ramp or an optimizer step in every fourth.

A shared pattern is not noise, and it cancels within pairs. But two drifting machines look alike by chance, and a ramp
fits itself at any shift, so a pairing has to be proved. Without one, the steps are compared as two samples.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stepscope.analyses.diff import noise
from stepscope.model.arrays import Floats

_LEAST_PAIRS = 4
_LONGEST_SHIFT = 64  # steps
_MOST_SEARCHED = 200  # steps; enough to find a phase or a slope, which compare each with many
_SLOPE_ALLOWANCE = 1.3  # a slope is an estimate too
# The share of the sides' variance that may be left within pairs: of a pattern that jumps, and of a smooth one.
_MOST_LEFT, _MOST_LEFT_IF_SMOOTH = 0.5, 0.1
_LEAST_Z = 3.1  # one chance in a thousand

Run = Mapping[int, float]  # step times by number


@dataclass(frozen=True)
class Pairing:
    steps: tuple[list[list[int]], list[list[int]]]  # the paired numbers of each run, before and after
    margin: float  # half the 95% interval of the change over those steps, from step-to-step noise
    left_out: tuple[int, int]  # how many steps of each side have no partner


def pair_steps(before: Sequence[Run], after: Sequence[Run]) -> Pairing | None:
    """A pairing by number, by position or by phase, if the sides share a pattern and it narrows the interval."""
    runs = [*before, *after]
    if min(map(len, runs)) < _LEAST_PAIRS or min(min(run.values()) for run in runs) <= 0:
        return None
    unpaired = noise.between_steps(*([[run[n] for n in sorted(run)] for run in side] for side in (before, after)))
    for offsets in _alignments(runs):
        steps = _common_steps(runs, offsets)
        margin = _margin(runs, steps, len(before)) if steps else None
        if margin is not None and margin < unpaired:
            old, new = (sum(len(run) - len(steps[0]) for run in side) for side in (before, after))
            return Pairing((steps[: len(before)], steps[len(before) :]), margin, (old, new))
    return None


def _alignments(runs: list[Run]) -> Iterator[list[int]]:
    """Offsets to take from each run's numbers, the most natural first."""
    yield [0] * len(runs)
    if len(set(firsts := [min(run) for run in runs])) > 1:
        yield firsts
    phases = [0]
    for run in runs[1:]:
        if (phase := _phase(runs[0], run)) is None:
            return
        phases.append(phase)
    yield phases


def _phase(reference: Run, run: Run) -> int | None:
    """The least offset at which the run's jumps match the reference's."""
    reference, run = ({n: each[n] for n in sorted(each)[:_MOST_SEARCHED]} for each in (reference, run))
    longest = min(max(len(reference), len(run)) // 2, _LONGEST_SHIFT)
    start = min(run) - min(reference)
    least_z = math.sqrt(_LEAST_Z**2 + 2 * math.log(2 * longest + 1))  # each shift is another chance to be fooled
    for shift in sorted(range(-longest, longest + 1), key=abs):
        if steps := _common_steps([reference, run], [0, start + shift]):
            old, new = np.log(_times([reference, run], steps))
            if _jump_together(old, new, least_z):
                return start + shift
    return None


def _common_steps(runs: list[Run], offsets: list[int]) -> list[list[int]]:
    """Each run's numbers that have a partner in every other; none if they are under half of the shortest run."""
    common = set.intersection(*({n - offset for n in run} for run, offset in zip(runs, offsets, strict=True)))
    if len(common) < max(_LEAST_PAIRS, min(map(len, runs)) / 2):
        return []
    return [[n + offset for n in sorted(common)] for offset in offsets]


def _times(runs: list[Run], steps: list[list[int]]) -> Floats:
    return np.array([[run[n] for n in numbers] for run, numbers in zip(runs, steps, strict=True)], float)


def _margin(runs: list[Run], steps: list[list[int]], runs_before: int) -> float | None:
    """Half the interval under this pairing, or None if the sides share no pattern in it."""

    def side_means(values: Sequence[float] | Floats) -> tuple[Floats, Floats]:
        return np.mean(values[:runs_before], axis=0), np.mean(values[runs_before:], axis=0)

    old, new = side_means(_times(runs, steps))
    # A change may scale every step, or add the same to each.
    scale = min(1, new.mean() / old.mean(), key=lambda each: np.var(new - each * old))
    old_scaled = scale * old
    if not _share_pattern(old_scaled, new):
        return None
    slope = _trend(np.array(steps[0]), (old_scaled + new) / 2)
    if not all(_rest_is_alike(run, numbers, slope) for run, numbers in zip(runs, steps, strict=True)):
        return None
    margin = noise.within_pairs(new - old_scaled)

    # A ramp may follow the step's number or its place in the recording. Partners that differ in either could differ
    # by the ramp alone, unless that would be far more than anything that was seen.
    seen = max(abs(new.mean() - old.mean()), abs(slope) * len(old))
    numbers = [each[0] for each in steps]
    places = [each[0] - min(run) for run, each in zip(runs, steps, strict=True)]
    drifts = (abs(slope * float(np.subtract(*side_means(each)))) for each in (numbers, places))
    return margin + _SLOPE_ALLOWANCE * max((drift for drift in drifts if drift <= 2 * seen), default=0)


def _share_pattern(old: Floats, new: Floats) -> bool:
    left = _share_left(old, new)
    if left < _MOST_LEFT and _jump_together(old, new, _LEAST_Z):
        return True
    return left < _MOST_LEFT_IF_SMOOTH and _z(left, len(old)) > _LEAST_Z


def _jump_together(old: Floats, new: Floats, least_z: float) -> bool:
    """Whether the changes from step to step agree. Unlike the times, those of drifting machines are independent."""
    left = _share_left(np.diff(old), np.diff(new))
    # Neighbouring changes share a step, so they count as two thirds as many.
    return left < _MOST_LEFT and _z(left, 3 + (len(old) - 4) * 2 / 3) > least_z


def _share_left(old: Floats, new: Floats) -> float:
    """The variance within pairs over that of both sides: 0 for the same pattern, and about 1 for unrelated ones."""
    total = old.var() + new.var()
    return float(np.var(new - old) / total) if total > 1e-20 else 1


def _z(left: float, count: float) -> float:
    """Fisher's z score of the correlation `1 - left`."""
    return math.atanh(1 - max(left, 1e-12)) * math.sqrt(count - 3)


def _trend(numbers: Floats, times: Floats) -> float:
    """The Theil-Sen slope per step, which spikes do not move; 0 unless Kendall's test shows a trend."""
    stride = math.ceil(len(times) / _MOST_SEARCHED)
    numbers, times = numbers[::stride], times[::stride]
    count = len(times)
    first, second = np.triu_indices(count, 1)
    slopes = (times[second] - times[first]) / (numbers[second] - numbers[first])
    is_shown = abs(np.sign(slopes).sum()) > 1.5 * math.sqrt(count * (count - 1) * (2 * count + 5) / 18)
    return float(np.median(slopes)) if is_shown else 0


def _rest_is_alike(run: Run, paired: list[int], slope: float) -> bool:
    """Whether the steps without a partner look like the others. A new stall among them must not be set aside."""
    kept = [run[n] - slope * n for n in paired]
    slack = max(max(kept) - min(kept), abs(slope) * len(run)) / 2
    low, high = min(kept) - slack, max(kept) + slack
    return all(low <= time - slope * n <= high for n, time in run.items())
