"""Sets of time intervals, for every figure that must not count overlapping work twice."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import or_
from typing import Self

import numpy as np

from stepscope.model.arrays import Ids, Mask, Times, ranges, search, sum_by

_ALWAYS = np.iinfo(np.int64)


@dataclass(frozen=True)
class Intervals:
    """Disjoint half-open intervals, in order."""

    start: Times
    end: Times

    @classmethod
    def none(cls) -> Self:
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int64))

    @classmethod
    def union_of(cls, start: Times, end: Times) -> Self:
        if len(start) < 2:
            return cls(start, end)
        order = np.argsort(start, kind="stable")
        start, reach = start[order], np.maximum.accumulate(end[order])
        breaks = np.ones(len(start) + 1, bool)
        breaks[1:-1] = start[1:] > reach[:-1]
        return cls(start[breaks[:-1]], reach[breaks[1:]])

    def __or__(self, other: "Intervals") -> Self:
        if not len(other.start):
            return self
        return self.union_of(np.concatenate([self.start, other.start]), np.concatenate([self.end, other.end]))

    def __sub__(self, other: "Intervals") -> "Intervals":
        return self & Intervals(np.append([_ALWAYS.min], other.end), np.append(other.start, [_ALWAYS.max]))

    def __and__(self, other: "Intervals") -> "Intervals":
        first = search(other.end, self.start, "right")
        count = (search(other.start, self.end) - first).clip(0)
        met = ranges(first, count)
        start = np.maximum(np.repeat(self.start, count), other.start[met])
        end = np.minimum(np.repeat(self.end, count), other.end[met])
        return self.union_of(start[start < end], end[start < end])

    def where(self, kept: Mask) -> "Intervals":
        return Intervals(self.start[kept], self.end[kept])

    def at_least(self, length: int) -> "Intervals":
        return self.where(self.end - self.start >= length)

    @property
    def length(self) -> int:
        return int((self.end - self.start).sum())

    def within(self, start: Times, end: Times) -> Times:
        """The length covered inside each of the given windows."""
        return self.before(end) - self.before(start)

    def contains(self, times: Times) -> Mask:
        return search(self.start, times, "right") > search(self.end, times, "right")

    def before(self, times: Times) -> Times:
        """The length covered up to each time."""
        if not len(self.start):
            return np.zeros(len(times), np.int64)
        times = np.maximum(times, self.start[0])
        last = search(self.start, times, "right") - 1
        covered: Times = self._through[last] - np.maximum(self.end[last] - times, 0)
        return covered

    @cached_property
    def _through(self) -> Times:
        return np.cumsum(self.end - self.start)


def covered_by(group: Ids, start: Times, end: Times, size: int) -> Times:
    """The length of the union of each group's intervals."""
    # Sorting starts and ends apart keeps what is covered, and leaves no interval inside another.
    group = group.astype(np.min_scalar_type(size))
    start, end, group = start[np.lexsort((start, group))], end[np.lexsort((end, group))], np.sort(group, kind="stable")
    start[1:] = np.where(group[1:] == group[:-1], np.maximum(start[1:], end[:-1]), start[1:])
    return sum_by(group, end - start, size)


def partition(layers: list[Intervals], start: Times, end: Times) -> list[Times]:
    """Splits windows among layers, giving each instant to the first that covers it. The last part is the rest."""
    return partition_nested(accumulate(layers, or_), start, end)


def partition_nested(unions: Iterable[Intervals], start: Times, end: Times) -> list[Times]:
    """`partition`, for layers that each hold all those before them."""
    parts, taken = [], np.zeros(len(start), np.int64)
    for so_far in unions:
        covered = so_far.within(start, end)
        parts.append(covered - taken)
        taken = covered
    return [*parts, end - start - taken]
