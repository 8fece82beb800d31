"""Finds where the usual step time jumps or creeps, by fitting flat and sloping pieces to blocks of steps."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stepscope.analyses.history.change import Change, between
from stepscope.analyses.history.log import Log, smoothed
from stepscope.model.arrays import Floats

# Sizes are logarithms of ratios.
_LEAST_CHANGE, _LEAST_MOVE, _LEAST_NOISE = 0.09, 0.035, 0.02
_SHORTEST_FLAT, _SHORTEST_SLOPE = 3, 9  # in blocks
_PENALTY = 4  # for each parameter of the fit, in variances times the logarithm of the number of blocks
_NOTABLE_QUEUE = 0.05  # of the step
_QUEUE_BLOCKS = 9
_CLEAN = 0.85


class _Move(NamedTuple):
    """From one edge of blocks to another; the two are equal for a jump."""

    first: int
    end: int
    size: float


def level_changes(log: Log) -> Iterator[Change]:
    """In the job's own time, and then in its wait for a core."""
    net = log.by_block(log.net)
    yield from (replace(change, priority=1) for change in _changes(log, net, log.net))
    if not log.is_on_device and log.queued.sum() > _NOTABLE_QUEUE * log.net.sum():
        queued = np.add.reduceat(log.queued, log.edges[:-1]) / np.diff(log.edges)
        around = np.lib.stride_tricks.sliding_window_view(np.pad(queued, _QUEUE_BLOCKS // 2, "edge"), _QUEUE_BLOCKS)
        yield from _changes(log, np.median(net) + np.median(around, axis=1), log.net + log.queued, least=0.4)


def _changes(log: Log, of_blocks: Floats, of_steps: Floats, least: float = _LEAST_CHANGE) -> Iterator[Change]:
    values = np.log(of_blocks)
    level, moves = _fitted(smoothed(values), _noise(values))
    moves = [move for move in _joined(moves) if abs(move.size) >= least]
    bounds = [log.edges[[move.first, move.end]].tolist() for move in moves]
    bounds = [
        [exact_row(log, move.first, move.size, of_steps)] * 2 if move.first == move.end else rows
        for move, rows in zip(moves, bounds, strict=True)
    ]
    for index, (earlier, later) in enumerate(pairwise(bounds)):  # a jump's exact row may lie within a creep beside it
        if moves[index].first < moves[index].end:
            earlier[1] = max(min(earlier[1], later[0]), earlier[0])
        elif later[0] < later[1]:
            later[0] = min(max(later[0], earlier[1]), later[1])
    for index, (move, (first, end)) in enumerate(zip(moves, bounds, strict=True)):
        since = bounds[index - 1][1] if index else 0
        until = bounds[index + 1][0] if index + 1 < len(moves) else len(log)
        if move.first == move.end:  # a creep that touches it leaves no flat stretch to compare
            since = bounds[index - 1][0] if index and moves[index - 1].end == move.first else since
            until = bounds[index + 1][1] if moves[index + 1 :] and moves[index + 1].first == move.end else until
        start, finish = level[max(move.first - (move.first == move.end), 0)], level[move.end - (move.first < move.end)]
        holds = (level[move.end :] - (start + finish) / 2) * move.size > 0
        held_until = int(log.edges[move.end + (len(holds) if holds.all() else int(holds.argmin()))])
        if since <= first <= end <= until and since < end and first < until:
            yield between(
                log,
                since,
                first,
                end,
                until,
                is_slower=bool(move.size > 0),
                affected_steps=held_until - (first + end) // 2,
                is_clean=bool(
                    np.quantile(values[: move.first + 1], _CLEAN) < np.quantile(values[move.end - 1 :], 1 - _CLEAN)
                ),
                lasts=bool(holds[-1:].all()),
                is_new_high=bool(finish - np.median(level[: move.first + 1]) > move.size / 2),
            )


def _noise(values: Floats) -> float:
    """The spread of a block, including the slow wander that neighbours share."""
    lags = {1, max(len(values) // 40, 1)}
    return max(_LEAST_NOISE, *(1.05 * float(np.median(np.abs(values[lag:] - values[:-lag]))) for lag in lags))


def _fitted(values: Floats, noise: float) -> tuple[Floats, list[_Move]]:
    """The pieces with the least squared error plus penalty, by dynamic programming."""
    count, penalty = len(values), _PENALTY * noise**2 * np.log(len(values))
    values = values - (centre := values.mean())
    sums, squares, moments = (np.append([0], each.cumsum()) for each in (values, values**2, values * np.arange(count)))
    best, starts, slopes = np.zeros(count + 1), np.zeros(count + 1, int), np.zeros(count + 1)
    for end in range(1, count + 1):
        first = np.arange(end)
        length, total = end - first, sums[end] - sums[:end]
        flat = squares[end] - squares[:end] - total**2 / length + 2 * penalty
        moment = moments[end] - moments[:end] - total * (first + end - 1) / 2
        slope = moment / np.maximum(length * (length**2 - 1) / 12, 1)
        gain = np.where(length >= _SHORTEST_SLOPE, slope * moment - penalty / 2, 0).clip(0)
        cost = np.where(length >= min(_SHORTEST_FLAT, count), best[:end] + flat - gain, np.inf)
        starts[end] = at = cost.argmin()
        best[end], slopes[end] = cost[at], slope[at] if gain[at] else 0
    edges = [count]
    while edges[0]:
        edges.insert(0, int(starts[edges[0]]))
    level, moves = np.empty(count), list[_Move]()
    for begin, end in pairwise(edges):
        level[begin:end] = values[begin:end].mean() + slopes[end] * (np.arange(begin, end) - (begin + end - 1) / 2)
        moves += [_Move(begin, begin, level[begin] - level[begin - 1])] if begin else []
        moves.append(_Move(begin, end, level[end - 1] - level[begin]))
    return level + centre, [move for move in moves if abs(move.size) >= _LEAST_MOVE]


def _joined(moves: list[_Move]) -> Iterator[_Move]:
    """Slopes and small jumps that follow one another in one direction are one creep."""
    creep = None
    for move in moves:
        is_jump = move.first == move.end and abs(move.size) >= _LEAST_CHANGE
        is_wobble = creep is not None and move.first == move.end and abs(move.size) < abs(creep.size) / 3
        if creep and (is_jump or (creep.size * move.size < 0 and not is_wobble)):
            yield creep
            creep = None
        if is_jump:
            yield move
        else:
            creep = _Move(creep.first, move.end, creep.size + move.size) if creep else move
    if creep:
        yield creep


def exact_row(log: Log, block: int, size: float, values: Floats) -> int:
    """The row at which most steps before are on one side of the midpoint, and most after on the other."""
    first, middle, end = log.edges[np.clip([block - 3, block, block + 3], 0, len(log.edges) - 1)].tolist()
    before, after = np.median(values[first:middle]), np.median(values[middle:end])
    if (after - before) * size <= 0:
        return int(middle)
    votes = np.clip((values[first:end] - (before + after) / 2) / (after - before), -0.5, 0.5)
    return int(first + 1 + votes.cumsum()[:-1].argmin())
