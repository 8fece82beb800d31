"""A prediction with its range: every reading of what the trace leaves in doubt, widened by what a rerun would vary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepscope.model.arrays import Floats, Times
from stepscope.replay.graph import Change
from stepscope.replay.job import Outcome
from stepscope.replay.ranks import Fix, Ranks

# Durations are replayed as recorded, but shift a little from run to run, and more as the load on the machine changes.
_DRIFT = 0.04  # of the step
_SIDE_EFFECTS = 0.035  # of the change
# A GPU that no longer rests lowers its clock. An H200's matmuls slowed by a third of the rise in its busy share.
_THROTTLING = 0.35
_SATURATED = 0.9
_LONE_STEP_NOISE = 0.03
_LONGEST_NS = 2**63 - 1


class Estimate(NamedTuple):
    value: int
    low: int
    high: int


@dataclass(frozen=True)
class Prediction:
    outcome: Outcome
    # Per rank, each step.
    steps: list[Times]
    low: list[Times]
    high: list[Times]


def predict(ranks: Ranks, changes: Sequence[Change], fixes: Sequence[Fix] = ()) -> Prediction:
    replays = [ranks.replay(changes, fixes, reading) for reading in ranks.readings(changes)]
    outcome, steps = replays[0]
    before, after = float(ranks.typical(ranks.job.unchanged.steps).mean()), ranks.typical(steps)
    # A rerun of as many steps has as much noise again.
    noise = np.hypot(np.sqrt(2) * _standard_error(after, _LONE_STEP_NOISE * after.mean()), _DRIFT * after.mean())
    means = [float(ranks.typical(each).mean()) for _, each in replays]
    low, high = _bounds(ranks, outcome, before, means, noise)
    below, above = (min(round(margin), _LONGEST_NS) for margin in (means[0] - low, high - means[0]))
    highs = [np.minimum(each, _LONGEST_NS - above) + above for each in steps]
    return Prediction(outcome, steps, [(each - below).clip(0) for each in steps], highs)


def savings(ranks: Ranks, changes: Sequence[Change], done: Sequence[Fix]) -> list[Floats]:
    """For each reading, the best guess first: what each typical step saves, once the fixes in `done` are made."""
    return [
        ranks.typical(ranks.baseline(done, reading)) - ranks.typical(ranks.replay(changes, done, reading)[1])
        for reading in ranks.readings(changes)
    ]


def savings_of_fixes(ranks: Ranks, fixes: Sequence[Fix], done: Sequence[Fix] = ()) -> list[Floats]:
    """For each reading, what each typical step saves by `fixes`, once those in `done` are made."""
    return [
        ranks.typical(ranks.baseline(done, reading)) - ranks.typical(ranks.baseline([*done, *fixes], reading))
        for reading in ranks.readings()
    ]


def estimate(ranks: Ranks, saved: Sequence[Floats]) -> Estimate:
    """The mean of the first of `savings`, and its range."""
    means, step = [float(each.mean()) for each in saved], float(ranks.typical(ranks.job.unchanged.steps).mean())
    noise = _standard_error(saved[0], _LONE_STEP_NOISE * step)
    shortest, longest = _bounds(ranks, ranks.job.unchanged, step, [step - each for each in means], noise)
    value = round(means[0])
    return Estimate(value, min(max(round(step - longest), 0), value), max(round(step - max(shortest, 0)), value))


def _standard_error(values: Floats, unknown: float) -> float:
    """The standard error times Student's t for 95%, approximated by a series in the degrees of freedom."""
    if (freedom := len(values) - 1) < 1:
        return unknown
    return float((1.96 + 2.4 / freedom + 3 / freedom**2) * values.std(ddof=1) / np.sqrt(len(values)))


def _bounds(ranks: Ranks, outcome: Outcome, before: float, readings: list[float], noise: float) -> tuple[float, float]:
    """The shortest and longest that the changed step could be, given its mean in each reading, the best guess first."""
    after, measured = readings[0], float(ranks.typical(ranks.job.as_recorded.steps).mean())
    change, waiting = after - before, ranks.share_lacking_peers * before
    # Absent peers may not gain what these ranks do, and then are waited for longer; or they may gain, and wait less.
    unchanged_peers = after - np.clip(change, -waiting, waiting)
    changed_peers = after + waiting * np.clip(change / max(before - waiting, 1), -1, 1)
    ends = [*readings, unchanged_peers, changed_peers]
    margin = np.hypot(noise, _SIDE_EFFECTS * change) + abs(measured - before)
    return min(ends) - margin, max(ends) + margin + _throttling(ranks, outcome, before, after)


def _throttling(ranks: Ranks, outcome: Outcome, before: float, after: float) -> float:
    """How much longer a step's matrix work could take, if the change leaves the device no rest."""
    job, most = ranks.job, 0.0
    for index, rank in enumerate(ranks.ranks):
        edges = job.first_edge[index] + rank.graph.work_edge(np.flatnonzero(rank.workload.is_matrix_work))
        old, new = (int(each.weight[edges].sum()) / len(rank.graph.steps) for each in (job.unchanged, outcome))
        share = min(new / max(after, 1), 1)
        if share >= _SATURATED:
            most = max(most, _THROTTLING * (share - old / max(before, 1)) * min(new, after))
    return most
