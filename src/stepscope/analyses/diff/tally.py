"""Calls and time per step, by name. A trace may have a million names, so they are ids in a pool of texts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stepscope.model.arrays import Floats, Ids, Mask, numbers_in_order
from stepscope.model.texts import Texts


@dataclass(frozen=True)
class Tally:
    keys: tuple[Ids, ...]  # columns, of which the last is the name
    calls: Floats
    time: Floats
    variance: Floats  # of `time` as an estimate, from step-to-step noise

    @classmethod
    def of(cls, keys: tuple[Ids, ...], calls: Sequence[float] | Floats, time: Sequence[float] | Floats) -> Self:
        """Of unknown noise."""
        return cls(keys, np.asarray(calls, float), np.asarray(time, float), np.zeros(len(time)))

    @classmethod
    def stacked(cls, tallies: Sequence["Tally"]) -> Self:
        keys = tuple(map(np.concatenate, zip(*(each.keys for each in tallies), strict=True)))
        return cls(keys, *map(np.concatenate, zip(*(each._amounts for each in tallies), strict=True)))

    def __len__(self) -> int:
        return len(self.time)

    @property
    def name(self) -> Ids:
        return self.keys[-1]

    @property
    def _amounts(self) -> tuple[Floats, Floats, Floats]:
        return self.calls, self.time, self.variance

    def take(self, rows: Ids | Mask) -> "Tally":
        return Tally(tuple(key[rows] for key in self.keys), *(each[rows] for each in self._amounts))

    def renamed(self, ids: Ids) -> Self:
        """With `ids[text]` for each text."""
        return replace(self, keys=tuple(ids[key] for key in self.keys))

    def scaled(self, weight: float) -> "Tally":
        return Tally(self.keys, weight * self.calls, weight * self.time, weight**2 * self.variance)

    def summed(self) -> "Tally":
        """One row for each key, in order of first appearance."""
        group, firsts = numbers_in_order(*self.keys)
        sums = (np.bincount(group, each, len(firsts)).astype(float) for each in self._amounts)
        return Tally(tuple(key[firsts] for key in self.keys), *sums)

    def updated(self, other: "Tally") -> "Tally":
        """As `|` of two dictionaries."""
        both = Tally.stacked([self, other])
        group, rows = numbers_in_order(*both.keys)
        rows[group[len(self) :]] = np.arange(len(self), len(both))
        return both.take(rows)

    def at(self, names: Ids) -> "Tally":
        """A row for each of these names, in a tally that has one column of keys. An absent name has zeros."""
        row = np.full(max(self.name.max(initial=0), names.max(initial=0)) + 1, len(self))
        row[self.name] = np.arange(len(self))
        return Tally((names,), *(np.append(each, [0.0])[row[names]] for each in self._amounts))


def mean_of(tallies: Sequence[Tally], weights: Sequence[float]) -> Tally:
    if len(tallies) == 1:
        return tallies[0]
    return Tally.stacked([each.scaled(weight) for each, weight in zip(tallies, weights, strict=True)]).summed()


class Vocabulary:
    """A growing pool of texts. The empty text is 0, and stands for none."""

    def __init__(self) -> None:
        self._pools = [Texts.of([""])]

    @property
    def texts(self) -> Texts:
        if len(self._pools) > 1:
            self._pools = [Texts.joined(self._pools)]
        return self._pools[0]

    def add(self, texts: Texts) -> Ids:
        """The id of each, which is that of the first equal text."""
        known = self._append(texts)
        return self.texts.first_equal(np.arange(known + len(texts)))[known:]

    def add_labels(self, labels: Sequence[str]) -> Ids:
        """As `add`, but they are compared only with each other, so the size of the pool costs nothing."""
        unlike = [label for label in dict.fromkeys(labels) if label]
        ids = {label: place for place, label in enumerate(unlike, self._append(Texts.of(unlike)))} | {"": 0}
        return np.array([*map(ids.__getitem__, labels)], np.int64)

    def _append(self, texts: Texts) -> int:
        self._pools.append(texts)
        return sum(map(len, self._pools[:-1]))
