"""Encodes names and argument values for a draft. model/arguments.py describes the encoding."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from stepscope.model.arguments import Arguments, Scope
from stepscope.model.arrays import UNKNOWN, Array, Ids, Integers, group_numbers
from stepscope.model.texts import Texts

_LARGEST_INLINE = 10**18  # a larger integer is pooled as text
SCOPE_BITS = 2  # a member of a shape is its key's id, shifted by this, plus its scope


@dataclass(frozen=True)
class Coded:
    """A column of few distinct JSON values: each row is an index into them."""

    codes: Integers
    values: Sequence[Any]

    @classmethod
    def of_rows(cls, value: Callable[..., Any], *columns: Array) -> "Coded":
        """`value(*row)` for each row of the columns, called once per distinct row."""
        codes, examples = group_numbers(*columns)
        return cls(codes, [value(*row) for row in zip(*(column[examples].tolist() for column in columns), strict=True)])


# Integers (UNKNOWN for absent), floats (NaN for absent), or JSON values (None for absent).
ArgumentColumn = Array | Iterable[Any] | Coded


class CellEncoder:
    """Gives ids to names, values and shapes, after those that `base` already has."""

    def __init__(self, base: Arguments | None = None) -> None:
        empty = Texts.of([""])
        self._base = base or Arguments(
            np.zeros(0, np.int64), np.zeros(2, np.int64), np.zeros(0, np.int32), np.zeros(0, np.uint8), empty, empty
        )
        known = self._base.keys.take(np.arange(len(self._base.keys)))
        self._names = dict(zip(reversed(known), reversed(range(len(known))), strict=True))
        self._repeated_names = len(known) - len(self._names)
        self._values: dict[str, int] = {}
        self._shapes: dict[tuple[int, ...], int] = {} if base else {(): 0}
        self._first_value, self._first_shape = len(self._base.values), len(base.shape_start) - 1 if base else 0

    def name(self, text: str) -> int:
        return self._names.setdefault(text, len(self._names) + self._repeated_names)

    def names(self, texts: Iterable[str]) -> Ids:
        return np.array([*map(self.name, texts)], np.int32)

    def names_for(self, name: Callable[..., str], *columns: Array) -> Array:
        """The id of `name(*row)` for each row of the columns, called once per distinct row."""
        coded = Coded.of_rows(name, *columns)
        return self.names(coded.values).take(coded.codes)

    def cells(self, column: ArgumentColumn, absent: int | None = UNKNOWN) -> Integers:
        """A cell for each value, or UNKNOWN for none. Each row of a two-dimensional array is a list."""
        if isinstance(column, Coded):
            return self.cells(column.values).take(column.codes)
        if not isinstance(column, np.ndarray):
            return np.array([*map(self._cell, column)], np.int64)
        cells, pooled = np.full(len(column), UNKNOWN), np.ones(len(column), bool)
        if column.ndim == 1 and column.dtype.kind in "iu":
            is_inline = (column > -_LARGEST_INLINE) & (column < _LARGEST_INLINE)
            np.multiply(column.astype(np.int64, copy=False), 2, out=cells, where=is_inline)
            pooled = ~is_inline if absent is None else ~is_inline & (column != absent)
        values, inverse = np.unique(column[pooled], return_inverse=True, axis=0 if column.ndim > 1 else None)
        cells[pooled] = self.cells(values.tolist())[inverse.ravel()]
        return cells

    def _cell(self, value: Any) -> int:
        if value is None:
            return UNKNOWN
        if type(value) is int and abs(value) < _LARGEST_INLINE:
            return value * 2
        text = json.dumps(value, ensure_ascii=False)
        if "NaN" in text or "Infinity" in text:  # JSON has neither, so they become null
            text = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
        if text == "null":
            return UNKNOWN
        return self._values.setdefault(text, self._first_value + len(self._values)) * 2 + 1

    def shape(self, members: Iterable[int]) -> int:
        """The id of a list of members; see SCOPE_BITS."""
        return self._shapes.setdefault(tuple(members), self._first_shape + len(self._shapes))

    def arguments(self, cells: Integers) -> Arguments:
        """`cells`, with every name, value and shape so far. The names are its `keys`."""
        old = self._base
        shapes = [*islice(self._shapes, len(old.shape_start) - 1 - self._first_shape, None)]
        members = np.array([member for shape in shapes for member in _without_repeats(shape)], np.int64)
        self._base = Arguments(
            cells,
            np.append(old.shape_start, old.shape_start[-1] + np.cumsum([*map(len, shapes)], dtype=np.int64)),
            np.append(old.member_key, (members >> SCOPE_BITS).astype(np.int32)),
            np.append(old.member_scope, (members % (1 << SCOPE_BITS)).astype(np.uint8)),
            old.keys.plus(islice(self._names, len(old.keys) - self._repeated_names, None)),
            old.values.plus(islice(self._values, len(old.values) - self._first_value, None)),
        )
        return self._base


def _without_repeats(shape: tuple[int, ...]) -> list[int]:
    """Where a key is given twice, marks the earlier member as replaced."""
    last = {member: place for place, member in enumerate(shape)}
    return [
        member if last[member] == place else member >> SCOPE_BITS << SCOPE_BITS | Scope.REPLACED
        for place, member in enumerate(shape)
    ]
