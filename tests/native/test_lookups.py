"""The native lookups give what NumPy gives."""

import numpy as np
import pytest
from support import load, op

from stepscope.derive import silences
from stepscope.model import arrays
from stepscope.model.arrays import UNKNOWN
from stepscope.model.intervals import Intervals


def times(chance, count, disorder):
    return np.sort(chance.integers(0, 3 * count + 1, count)) + chance.integers(-disorder, disorder + 1, count)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int32, np.int64, np.float64, "U2"])
def test_take(dtype):
    chance = np.random.default_rng(0)
    values, rows = chance.integers(0, 9, 100).astype(dtype), chance.integers(-50, 50, 4000).astype(np.int32)
    for column, chosen in ((values, rows), (values[::2], rows), (values, rows[::2]), (values, rows.astype(np.int64))):
        assert np.array_equal(taken := arrays.take(column, chosen), column[chosen])
        assert taken.dtype == column.dtype
    assert np.array_equal(arrays.present(rows, 100), np.unique(rows % 100))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("disorder", [0, 5, 200, 10**6])
@pytest.mark.parametrize("count", [0, 1, 70, 20_000])
def test_search(side, disorder, count):
    chance = np.random.default_rng(count)
    ordered, wanted = times(chance, count, 0), times(chance, 3000, disorder)
    for each in (wanted, wanted[::-1].copy(), wanted * 7, np.append(wanted, [UNKNOWN, -(UNKNOWN + 1), UNKNOWN])):
        assert np.array_equal(arrays.search(ordered, each, side), np.searchsorted(ordered, each, side))


@pytest.mark.parametrize("disorder", [0, 5, 1000])
def test_covered_time(disorder):
    chance = np.random.default_rng(disorder)
    events = load([op("a", at, 1) for at in range(300)])._traces.subject(0).trace.events
    for _ in range(50):
        events.start = np.where(chance.random(300) < 0.1, UNKNOWN, times(chance, 300, disorder))
        events.duration = chance.integers(-1, chance.integers(1, 12), 300)
        rows = np.flatnonzero(chance.random(300) < chance.random() ** 3)
        timed = rows[(events.start[rows] != UNKNOWN) & (events.duration[rows] >= 0)]
        assert np.array_equal(events.timed(rows), timed)
        found, expected = events.covered(rows), Intervals.union_of(events.start[timed], events.end(timed))
        assert (found.start.tolist(), found.end.tolist()) == (expected.start.tolist(), expected.end.tolist())


def test_silences_are_the_long_gaps_among_all_starts_and_ends():
    chance, unit = np.random.default_rng(0), silences.SHORTEST_NS // 4
    for count in [0, 1, 2, *[40] * 300]:
        start = times(chance, count, 0) * unit
        end = start + chance.integers(0, chance.integers(1, 60), count) * unit
        edges = np.sort(np.concatenate([start, end]))
        long = np.flatnonzero(np.diff(edges) >= silences.SHORTEST_NS)
        assert np.array_equal(silences._long_gaps(start, end), (edges[long], edges[long + 1]))
