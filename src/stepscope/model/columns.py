"""Columns of an answer whose values are made when they are read, as making all would cost too much time or memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import eq
from typing import Any

_MOST_EAGER_ROWS = 5_000
_MOST_DECODED_ROWS = 100_000
PIECE_ROWS = 10_000

_Decoder = Callable[[Any], list[Any]]


@dataclass(frozen=True)
class Computed(Sequence[Any]):
    """Each value is worked out when it is read."""

    function: Callable[[Any], Any]
    inputs: Sequence[Any]
    together: _Decoder | None = None  # `function` of many inputs, where that is quicker

    def __len__(self) -> int:
        return len(self.inputs)

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self[first : first + PIECE_ROWS] for first in range(0, len(self), PIECE_ROWS))

    def __getitem__(self, index: int | slice) -> Any:
        chosen = self.inputs[index]
        if not isinstance(index, slice):
            return self.function(chosen)
        return self.together(chosen) if self.together else [*map(self.function, chosen)]


def computed(function: Callable[[Any], Any], inputs: Sequence[Any], together: _Decoder | None = None) -> Sequence[Any]:
    """`function` of each input: a list, or for many inputs a lazy sequence. The functions must pickle."""
    return Computed(function, inputs, together) if len(inputs) > _MOST_EAGER_ROWS else [*map(function, inputs)]


@dataclass(frozen=True, eq=False)
class Encoded(Sequence[Any]):
    """Arrays, one after another, each with the function that makes a list of any slice of it."""

    parts: Sequence[tuple[_Decoder, Any]]

    def __len__(self) -> int:
        return sum(len(array) for _, array in self.parts)

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self[first : first + PIECE_ROWS] for first in range(0, len(self), PIECE_ROWS))

    def __getitem__(self, index: int | slice) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self._between(rows, rows + 1)[0]
        return self._between(rows.start, rows.stop) if rows.step == 1 else [*self][index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(eq, self, other))

    def count(self, value: Any) -> int:
        return sum(self[first : first + PIECE_ROWS].count(value) for first in range(0, len(self), PIECE_ROWS))

    def _between(self, first: int, end: int) -> list[Any]:
        values: list[Any] = []
        for decode, array in self.parts:
            if max(first, 0) < min(end, size := len(array)):
                values += decode(array[max(first, 0) : end])
            first, end = first - size, end - size
        return values


def decoded(decode: _Decoder, array: Any) -> Sequence[Any]:
    """`decode` of a NumPy or Arrow array: a list, or for a long array a lazy sequence. `decode` must pickle."""
    return Encoded([(decode, array)]) if len(array) > _MOST_DECODED_ROWS else decode(array)


def chained(columns: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """One column after another. What is encoded stays so."""
    if not any(isinstance(column, Encoded) for column in columns):
        return [*chain.from_iterable(columns)]
    return Encoded([part for each in columns for part in (each.parts if isinstance(each, Encoded) else [(list, each)])])
