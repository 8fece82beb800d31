"""The arguments of events, stored sparsely and assembled when asked for.

An event has a *shape*, its keys in order, and one *cell* per key. An even cell is an integer times two; an odd one is
the id of a pooled JSON text, times two, plus one. Shapes and texts repeat, so a million events need few of either.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np

from stepscope import _native
from stepscope.model.arrays import UNKNOWN, Array, Codes, Floats, Ids, Integers, pieces, ranges, take
from stepscope.model.cores import on_spare_cores
from stepscope.model.texts import Texts

_DEEPEST = 100


class Scope(IntEnum):
    ARGUMENT = 0  # inside "args"
    OUTER = 1  # a field of the event that has no column, such as a flow's "id"
    REPLACED = 2  # by a later member with the same key


class HasArguments(Protocol):
    @property
    def shape(self) -> Array: ...
    @property
    def first_cell(self) -> Array: ...


def parse_json(text: str) -> Any:
    """The value of valid JSON, or None for thousands of digits, or nesting that a recursive walk might not survive."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    may_be_deep = len(text) > 2 * _DEEPEST and text.count("[") + text.count("{") > _DEEPEST
    return None if may_be_deep and _is_too_deep(value) else value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST + 1):
        if not (containers := [each for each in level if isinstance(each, list | dict)]):
            return False
        level = [part for each in containers for part in (each.values() if isinstance(each, dict) else each)]
    return True


def header_fields(header: Texts) -> dict[str, str]:
    """The JSON text of each value, from texts of the form `"key": value`."""
    fields = (
        re.match(r'("(?:[^"\\]|\\.)*")\s*:\s*(.*)', text, re.DOTALL) for text in header.take(np.arange(len(header)))
    )
    return {parse_json(field[1]): field[2] for field in fields if field}


def as_count(value: object, below: int = 2**63) -> int | None:
    """For what stepscope or PyTorch's own dumps write: an integer from 0, and no flag, float or text."""
    return value if type(value) is int and 0 <= value < below else None


def as_integer(value: Any) -> int | None:
    """Writers give integers as numbers, as whole floats and as strings."""
    if isinstance(value, str):
        try:
            value = int(value, 16 if value.startswith("0x") else 10)
        except ValueError:
            return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and abs(value) < 2**63 else None


@dataclass(frozen=True)
class Arguments:
    cells: Integers
    shape_start: Integers
    member_key: Ids
    member_scope: Codes
    keys: Texts
    values: Texts

    def cells_of(self, events: HasArguments, rows: Ids, *keys: str, scope: Scope = Scope.ARGUMENT) -> Integers:
        """Each row's cell for the first of `keys` that it has, else UNKNOWN. Equal cells hold equal values."""
        slot_of_shape = np.full(len(self.shape_start), -1, np.int32)
        for key in reversed(keys):
            members = np.flatnonzero((self.member_key == self.keys.find(key)) & (self.member_scope == scope))
            shapes = np.searchsorted(self.shape_start, members, "right") - 1
            slot_of_shape[shapes] = members - self.shape_start[shapes]
        if slot_of_shape.max() < 0 or not len(self.cells):
            return np.full(len(rows), UNKNOWN, np.int64)

        found = np.empty(len(rows), np.int64)

        def fill(piece: slice) -> None:
            slots = take(slot_of_shape, events.shape.take(rows[piece]))
            self.cells.take(events.first_cell.take(rows[piece]) + slots, mode="clip", out=found[piece])
            found[piece][slots < 0] = UNKNOWN

        on_spare_cores(fill, [*pieces(len(rows))], len(rows))
        return found

    def integers(self, events: HasArguments, rows: Ids, *keys: str, scope: Scope = Scope.ARGUMENT) -> Integers:
        """The value of the first of `keys` that each row has; UNKNOWN where there is none, or it is no integer."""
        numbers = self.cells_of(events, rows, *keys, scope=scope)
        texts = np.flatnonzero((numbers.astype(np.uint8) & 1).view(bool))
        np.right_shift(numbers, 1, out=numbers, where=numbers != UNKNOWN)
        if len(texts):
            # Quoted addresses are nearly all distinct. A float holds them exactly, and spares a loop in Python.
            floats = self.values.floats(numbers[texts])
            is_exact = (np.abs(floats) < 2**53) & (floats == np.floor(floats))
            numbers[texts[is_exact]], texts = floats[is_exact], texts[~is_exact]
            numbers[texts] = self.values.classify(numbers[texts], _integer_or_unknown, np.int64)
        return numbers

    def as_floats(self, cells: Integers, unit: str = "") -> Floats:
        """NaN for a cell that is absent or holds no number. In a string, `unit` may follow the number."""
        if (cells & 1).all():
            return self.values.floats(cells >> 1, unit)
        numbers = np.where(cells == UNKNOWN, np.nan, cells >> 1)
        if len(texts := np.flatnonzero(cells & 1)):
            numbers[texts] = self.values.floats(cells[texts] >> 1, unit)
        return numbers

    def members(self, events: HasArguments, rows: Ids) -> tuple[Integers, Ids, Integers]:
        """Every argument of `rows`, as three columns: its row, its key and its cell."""
        shape = events.shape[rows]
        sizes = np.diff(self.shape_start)[shape]
        members = ranges(self.shape_start[shape], sizes)
        kept = self.member_scope[members] == Scope.ARGUMENT
        cells = self.cells[ranges(events.first_cell[rows], sizes)]
        return np.repeat(rows, sizes)[kept], self.member_key[members[kept]], cells[kept]

    def value(self, cell: int) -> Any:
        if cell == UNKNOWN:
            return None
        return parse_json(self.values[cell >> 1]) if cell & 1 else int(cell) >> 1

    def described(self, cells: Integers, describe: Callable[[Any], Any]) -> list[Any]:
        """`describe` of each cell's value, called once per distinct one; None where there is no cell."""
        distinct, place = np.unique(cells, return_inverse=True)
        texts = iter(self.values.take(distinct[distinct & 1 == 1] >> 1))
        found = [
            None if cell == UNKNOWN else describe(parse_json(next(texts)) if cell & 1 else cell >> 1)
            for cell in distinct.tolist()
        ]
        return [*map(found.__getitem__, place.tolist())]

    def as_json(self, events: HasArguments, rows: Ids | slice, scope: Scope = Scope.ARGUMENT) -> Texts:
        """One JSON object per row, with every value as it was written."""
        offsets, data = _native.objects_as_text(
            events.shape[rows],
            events.first_cell[rows],
            scope,
            self.cells,
            self.shape_start,
            self.member_key,
            self.member_scope,
            self.keys.offsets,
            self.keys.data,
            self.values.offsets,
            self.values.data,
        )
        return Texts(np.asarray(offsets), np.asarray(data))


def _integer_or_unknown(text: str) -> int:
    number = as_integer(parse_json(text))
    return UNKNOWN if number is None else number
