"""A pool of distinct texts, which columns refer to by id."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from stepscope import _native
from stepscope.model.arrays import Array, Floats, Ids, Integers, present, take

_MANY = 10_000


@dataclass(frozen=True)
class Texts:
    """UTF-8, end to end, as in Arrow's large strings. Text 0 is empty."""

    offsets: Integers
    data: Array

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        encoded = [text.encode(errors="replace") for text in texts]
        return cls(np.cumsum([0, *map(len, encoded)], dtype=np.int64), np.frombuffer(b"".join(encoded), np.uint8))

    def plus(self, texts: Iterable[str]) -> "Texts":
        if not len(added := Texts.of(texts)):
            return self
        return Texts(np.append(self.offsets, self.offsets[-1] + added.offsets[1:]), np.append(self.data, added.data))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int | np.integer[Any]) -> str:
        return str(self.data[self.offsets[index] : self.offsets[index + 1]].data, "utf-8")

    def take(self, indices: Array) -> list[str]:
        view = self.data.data
        bounds = zip(self.offsets[indices].tolist(), self.offsets[indices + 1].tolist(), strict=True)
        # Slices of one string cost a third as much, and are worth decoding the whole pool for.
        if len(indices) > max(_MANY, len(view) // 200) and self.data.max(initial=0) < 128:
            whole = str(view, "ascii")
            return [whole[first:end] for first, end in bounds]
        return [str(view[first:end], "utf-8") for first, end in bounds]

    def find(self, text: str) -> int:
        """The id of `text`, or -1."""
        wanted = text.encode()
        candidates = np.flatnonzero(np.diff(self.offsets) == len(wanted))
        for position, byte in enumerate(wanted):
            candidates = candidates[self.data[self.offsets[candidates] + position] == byte]
        return int(candidates[0]) if len(candidates) else -1

    def floats(self, indices: Ids, unit: str = "") -> Floats:
        """Each text as a JSON number, quoted or not; NaN if it is none."""
        numbers = np.empty(len(indices))
        _native.texts_as_floats(self.offsets, self.data, indices.astype(np.int64), unit, numbers)
        return numbers

    def classify(self, column: Integers, classifier: Callable[[str], int], dtype: Any = np.uint8) -> Array:
        """`classifier` of each text in `column`, which is called once per distinct text."""
        used = present(column, len(self))
        classes = np.zeros(len(self), dtype)
        classes[used] = [classifier(text) for text in self.take(used)]
        return take(classes, column)

    def classify_by_words(self, column: Integers, classifier: Callable[[str], int], dtype: Any = np.uint8) -> Array:
        """For a classifier that reads no number of three or more digits, beyond its length and first digit.

        Names that only such a number tells apart, as a program's made-up ones often are, then share one call.
        """
        return self.classify_together(column, lambda texts: [*map(classifier, texts)], dtype)

    def classify_together(
        self, column: Integers, classifier: Callable[[list[str]], Sequence[int]], dtype: Any = np.uint8
    ) -> Array:
        """As `classify_by_words`, for a classifier that takes all the texts in one call."""
        used, classes = present(column, len(self)), np.zeros(len(self), dtype)
        if len(used) < _MANY:
            classes[used] = classifier(self.take(used))
        else:
            texts = self._with_numbers_rounded.take(used)
            found = dict(zip(unlike := [*dict.fromkeys(texts)], classifier(unlike), strict=True))
            classes[used] = [*map(found.__getitem__, texts)]
        return take(classes, column)

    @property
    def _with_numbers_rounded(self) -> "Texts":
        is_digit = self.data - np.uint8(ord("0")) < 10
        continues = np.zeros(len(is_digit) + 2, bool)  # shifted by one
        continues[2:-1] = is_digit[1:] & is_digit[:-1]
        continues[self.offsets + 1] = False
        data = self.data.copy()
        data[continues[1:-1] & (continues[:-2] | continues[2:])] = ord("0")
        return Texts(self.offsets, data)
