"""Columns of an answer that cost a call per row, for tables of which only a few rows will be shown."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

_MOST_EAGER_ROWS = 5_000


@dataclass(frozen=True)
class Computed(Sequence[Any]):
    """Each value is worked out when it is read."""

    function: Callable[[Any], Any]
    inputs: Sequence[Any]

    def __len__(self) -> int:
        return len(self.inputs)

    def __iter__(self) -> Iterator[Any]:
        return map(self.function, self.inputs)

    def __getitem__(self, index: int | slice) -> Any:
        chosen = self.inputs[index]
        return [*map(self.function, chosen)] if isinstance(index, slice) else self.function(chosen)


def computed(function: Callable[[Any], Any], inputs: Sequence[Any]) -> Sequence[Any]:
    """`function` of each input: a list, or for many inputs a lazy sequence. `function` must pickle."""
    return Computed(function, inputs) if len(inputs) > _MOST_EAGER_ROWS else [*map(function, inputs)]
