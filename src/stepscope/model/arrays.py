"""Array types, the values that stand for unknown, and a few operations that NumPy lacks."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stepscope import _native

Ids = NDArray[np.signedinteger[Any]]  # rows of a table, or numbers of names and groups; -1 for none
Times = NDArray[np.int64]  # instants and durations, in nanoseconds
Mask = NDArray[np.bool_]
Codes = NDArray[np.uint8]  # the values of an enum
Integers = NDArray[np.signedinteger[Any]]  # counts, sizes and other numbers
Floats = NDArray[np.floating[Any]]
Array = NDArray[Any]  # for code that takes more than one of the above

# Any other negative number is a possible start. Durations and ids are unknown whenever they are negative.
UNKNOWN = np.iinfo(np.int64).min
PIECE_ROWS = 1 << 16
_FEW = 1000
_ITEMS = {1: np.uint8, 4: np.int32, 8: np.int64}


def pieces(count: int) -> Iterator[slice]:
    """Runs of rows so short that what is worked out from one stays in the processor's cache."""
    return (slice(first, first + PIECE_ROWS) for first in range(0, count, PIECE_ROWS))


def by_pieces(count: int, dtype: Any, compute: Callable[[slice], Array]) -> Array:
    """A column whose intermediate values are never held for all rows at once."""
    column = np.empty(count, dtype)
    for piece in pieces(count):
        column[piece] = compute(piece)
    return column


def ids(count: int, fill: int = -1) -> Array:
    return np.full(count, fill, np.int32)


def take(values: Array, rows: Array) -> Array:
    """`values[rows]`, and several times as fast for a long column of 32-bit ids."""
    item = _ITEMS.get(values.itemsize) if values.dtype.kind in "biu" else None
    if _is_long(rows, np.int32) and item and _is_plain(values, values.dtype):
        taken: Array = np.empty(len(rows), values.dtype)
        _native.take(values.view(item), rows, taken.view(item))
    else:
        taken = values[rows]
    return taken


def search(ordered: Array, wanted: Array, side: Literal["left", "right"] = "left") -> Array:
    """`np.searchsorted`, and several times as fast for 64-bit values that are mostly in order themselves."""
    if not (_is_long(wanted, np.int64) and _is_plain(ordered, np.int64)):
        return np.searchsorted(ordered, wanted, side)
    _native.search_sorted(ordered, wanted, side == "right", places := np.empty(len(wanted), np.int64))
    return places


def _is_long(column: Array, dtype: Any) -> bool:
    return isinstance(column, np.ndarray) and column.size >= _FEW and _is_plain(column, dtype)


def _is_plain(column: Array, dtype: Any) -> bool:
    """Whether a native loop can use it without a copy."""
    return bool(column.ndim == 1 and column.flags.c_contiguous and column.dtype == dtype)


def follow(column: Array, rows: Array, missing: int = -1) -> Array:
    """`column[rows]`, with `missing` wherever the row is -1."""
    if not len(column):
        return np.full(len(rows), missing, column.dtype)
    values = take(column, rows)
    values[rows < 0] = missing
    return values


def listed(values: Array, is_known: Array) -> list[Any]:
    """As a column of an answer, with None for unknown."""
    column: list[Any] = values.tolist()
    for row in np.flatnonzero(~is_known).tolist():
        column[row] = None
    return column


def _wide(column: Array) -> Array:
    return np.ascontiguousarray(column, np.int64)


def sum_by(group: Array, values: Array, size: int) -> Array:
    """Exact integer sums; `np.bincount` would pass them through floats."""
    totals = np.zeros(size, np.int64)
    for piece in pieces(max(len(group), len(values))):
        _native.add_by(_wide(group[piece]), _wide(values[piece]), totals)
    return totals


def max_by(group: Array, values: Array, size: int) -> Array:
    highest = np.full(size, UNKNOWN, np.int64)
    for piece in pieces(max(len(group), len(values))):
        _native.raise_by(_wide(group[piece]), _wide(values[piece]), highest)
    return highest


def median_by(group: Array, values: Array, size: int) -> Array:
    """The lower median of each group, all of which have a value."""
    counts = np.bincount(group, minlength=size)
    return values[np.lexsort((values, group))][np.cumsum(counts) - counts + (counts - 1) // 2]


def present(values: Array, size: int) -> Array:
    """The distinct values of a column of ids below `size`, in order."""
    seen = np.zeros(size, bool)
    if _is_long(values, np.int32):
        _native.mark(values, seen)
    else:
        seen[values] = True
    return np.flatnonzero(seen)


def distinct(values: Array) -> Array:
    """As `np.unique`, which in recent versions hashes, and is many times slower where most values differ."""
    ordered = np.sort(values)
    kept: Array = ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]
    return kept


def is_any(values: Array, *wanted: int) -> Array:
    """For a few wanted values, many times faster than `np.isin`."""
    found: Array = values == wanted[0]
    for value in wanted[1:]:
        found |= values == value
    return found


def group_numbers(*keys: Array) -> tuple[Array, Array]:
    """Numbers the distinct rows of several columns. Returns each row's number, and each number's first row."""
    order = np.lexsort(keys[::-1])
    opens = np.zeros(len(order), bool)
    opens[:1] = True
    for key in keys:
        ordered = key[order]
        opens[1:] |= ordered[1:] != ordered[:-1]
    numbers = np.empty(len(order), np.int64)
    numbers[order] = np.cumsum(opens) - 1
    return numbers, order[opens]


def numbers_in_order(*keys: Array) -> tuple[Array, Array]:
    """As `group_numbers`, but numbered in order of first appearance."""
    group, firsts = group_numbers(*keys)
    is_first = np.zeros(len(group), bool)
    is_first[firsts] = True
    return (np.cumsum(is_first) - 1)[firsts[group]], np.flatnonzero(is_first)


def earlier_equals(keys: Array) -> Array:
    """For each row, how many rows before it have the same key."""
    order, count = np.argsort(keys, kind="stable"), np.empty(len(keys), np.int64)
    count[order] = np.arange(len(keys)) - np.searchsorted(ordered := keys[order], ordered)
    return count


def split_by(values: Array, keys: Array) -> list[Array]:
    """`values`, cut wherever their key changes. No values give one empty part."""
    return np.split(values, np.flatnonzero(np.diff(keys)) + 1)


def window_at(start: Times, end: Times, times: Times) -> Ids:
    """For each time, the last window to start by then if it has not ended, else -1. `start` is sorted."""
    latest = np.searchsorted(start, times, "right") - 1
    return np.where(times < follow(end, latest, UNKNOWN), latest, -1)


def hashed_group_numbers(*columns: Array) -> tuple[Array, Array]:
    """As `group_numbers`, but in no order: it sorts one hash, however many columns there are."""
    mixed = np.zeros(len(columns[0]), np.uint64)
    for column in (each for each in columns if len(each) and each.min() != each.max()):
        mixed = (mixed ^ column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    kinds = np.unique(mixed)
    group, examples = np.searchsorted(kinds, mixed), np.empty(len(kinds), np.int64)
    examples[group[::-1]] = np.arange(len(group))[::-1]
    return group, examples


def latest_match(keys: Array, times: Array, wanted_keys: Array, wanted_times: Array, *, or_next: bool = False) -> Array:
    """For each wanted key, the index of the last equal key whose time is not later, else -1.

    With `or_next`, the earliest equal key is taken where all of them are later.
    """
    if not len(keys):
        return np.full(len(wanted_keys), -1)
    order = np.argsort(keys, kind="stable")
    first = search(ordered := keys[order], wanted_keys)
    if (ordered[1:] != ordered[:-1]).all():
        found = order[np.minimum(first, len(keys) - 1)]
        return np.where((keys[found] == wanted_keys) & (or_next | (times[found] <= wanted_times)), found, -1)
    order = np.lexsort((times, keys))
    keys, times = ordered, times[order]
    end = search(keys, wanted_keys, "right")
    low, high = first.copy(), end.copy()
    while len(unsettled := np.flatnonzero(low < high)):
        middle = (low[unsettled] + high[unsettled]) // 2
        early = times[middle] <= wanted_times[unsettled]
        low[unsettled[early]] = middle[early] + 1
        high[unsettled[~early]] = middle[~early]
    found = np.where(low > first, low - 1, np.where(or_next & (end > first), first, -1))
    return follow(order, found)


def ranges(firsts: Array, sizes: Array) -> Array:
    """Several ranges of indices, end to end."""
    indices: Array = np.repeat(firsts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
    return indices


def sequence_keys(values: Array, firsts: Array) -> Array:
    """A 64-bit hash of each stretch of `values`, from one of `firsts` to the next. Order counts."""
    position = np.arange(len(values)) - np.repeat(firsts, np.diff(firsts, append=len(values)))
    mixed = (values.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15) ^ position.astype(np.uint64) << np.uint64(32)
    mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xD1B54A32D192ED03)
    return np.add.reduceat(mixed ^ mixed >> np.uint64(29), firsts)


def runs_of(numbers: Array) -> tuple[tuple[int, int], ...]:
    """The first and last of each run of consecutive numbers, in order."""
    numbers = np.sort(numbers)
    opens = np.flatnonzero(np.diff(numbers, prepend=numbers[:1] - 2) > 1)
    return tuple(zip(numbers[opens].tolist(), np.append(numbers[opens[1:] - 1], numbers[-1:]).tolist(), strict=True))
