"""Counters and memory totals, summed up by bucket as slices are."""

from dataclasses import dataclass

import numpy as np

from stepscope import _native
from stepscope.derive.allocations import find_ledgers
from stepscope.derive.modules import find_modules
from stepscope.derive.phases import find_phases
from stepscope.model.arrays import UNKNOWN, Array, Floats, Times, follow, group_numbers
from stepscope.model.trace import Trace


@dataclass(frozen=True)
class Curve:
    meaning: str  # "allocated", "reserved", "change" or "counter"
    name: str | None  # of a counter
    device: int | None
    time: Times  # in order
    value: Floats


class Curves:
    def __init__(self, trace: Trace, zero: int) -> None:
        self.curves = [*_memory(trace), *_counters(trace)]
        self._zero = zero
        self._pyramids: dict[int, _native.Pyramid] = {}

    def buckets(self, number: int, edges: Times) -> tuple[Array, Array]:
        """Each bucket's highest level and its level at the end; NaN before the first sample."""
        curve = self.curves[number]
        if number not in self._pyramids:
            self._pyramids[number] = _native.Pyramid(_as_ordered_floats(curve.value))
        bounds = curve.time.searchsorted(edges + self._zero)
        places = np.empty(len(edges) - 1, np.int64)
        self._pyramids[number].over(np.maximum(bounds[:-1] - 1, 0), bounds[1:], places, np.empty(len(places)))
        highest, last = (np.where(rows < 0, np.nan, follow(curve.value, rows)) for rows in (places, bounds[1:] - 1))
        return highest, last


def _as_ordered_floats(values: Array) -> Array:
    """Ranks, as the bits of positive floats: they keep the order of values that a float32 cannot tell apart."""
    ranks: Array = np.unique(values, return_inverse=True)[1].astype(np.int32) + (1 << 23)
    return ranks.view(np.float32)


def _memory(trace: Trace) -> list[Curve]:
    if not len(trace.memory.start):
        return []
    curves = []
    for ledger in find_ledgers(trace, find_phases(trace), find_modules(trace)):
        totals = {"allocated": ledger.allocated, "reserved": ledger.reserved}
        if (ledger.allocated == UNKNOWN).all():
            totals["change"] = ledger.change
        for meaning, level in totals.items():
            if (known := level != UNKNOWN).any():
                curves.append(Curve(meaning, None, ledger.device, ledger.time[known], level[known].astype(np.float64)))
    return curves


def _counters(trace: Trace) -> list[Curve]:
    marks, names = trace.marks, trace.names
    rows, keys, cells = trace.arguments.members(
        marks, np.flatnonzero((marks.phase == ord("C")) & (marks.start != UNKNOWN))
    )
    values = trace.arguments.as_floats(cells)
    kept = np.flatnonzero(np.isfinite(values))
    if not len(kept):
        return []
    kept = kept[np.argsort(marks.start[rows[kept]], kind="stable")]
    rows, keys, values = rows[kept], keys[kept], values[kept]
    # In the Chrome format a counter belongs to its process, whichever thread sampled it.
    process = np.unique([track.process for track in trace.tracks], return_inverse=True)[1][marks.track[rows]]
    series, firsts = group_numbers(process, marks.name[rows], keys)
    members = np.split(np.argsort(series, kind="stable"), np.cumsum(np.bincount(series))[:-1])
    curves = []
    for first, own in zip(firsts, members, strict=True):
        track, words = trace.tracks[marks.track[rows[first]]], [names[marks.name[rows[first]]], names[keys[first]]]
        if process.min() < process.max():
            words.append(f"({track.process_name or track.process})")
        name = " ".join(dict.fromkeys(words))
        curves.append(Curve("counter", name, track.device, marks.start[rows[own]], values[own]))
    return curves
