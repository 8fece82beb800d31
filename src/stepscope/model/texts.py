"""A pool of distinct texts, which columns refer to by id."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from stepscope import _native
from stepscope.model.arrays import Array, Floats, Ids, Integers, Mask, present, ranges, take

_MANY = 10_000
_SHORTEST_HASH = 8
_TYPES = (b"bf16", b"f16", b"f32", b"f64", b"f8")  # a list of them, as in `bf16bf16`, looks like a hash


@dataclass(frozen=True)
class Texts:
    """UTF-8, end to end, as in Arrow's large strings. Text 0 is empty."""

    offsets: Integers
    data: Array

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        encoded = [text.encode(errors="replace") for text in texts]
        return cls(np.cumsum([0, *map(len, encoded)], dtype=np.int64), np.frombuffer(b"".join(encoded), np.uint8))

    @classmethod
    def joined(cls, pools: Sequence["Texts"]) -> Self:
        lengths = np.concatenate([[0], *(np.diff(each.offsets) for each in pools)])
        return cls(np.cumsum(lengths, dtype=np.int64), np.concatenate([each.data for each in pools]))

    def plus(self, texts: Iterable[str]) -> "Texts":
        return Texts.joined([self, added]) if len(added := Texts.of(texts)) else self

    def only(self, indices: Ids) -> "Texts":
        """A pool of these texts alone. The ids must ascend."""
        lengths, is_kept = np.diff(self.offsets), np.zeros(len(self), bool)
        is_kept[indices] = True
        return Texts(np.append([0], np.cumsum(lengths[indices])), self.data[np.repeat(is_kept, lengths)])

    def first_equal(self, indices: Ids) -> Ids:
        """For each of these texts, the place in `indices` of the first that is the same."""
        first = np.empty(len(indices), np.int64)
        _native.first_equal_bytes(self.data, self.offsets[indices], self.offsets[indices + 1], first)
        return first

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int | np.integer[Any]) -> str:
        return str(self.data[self.offsets[index] : self.offsets[index + 1]].data, "utf-8")

    def take(self, indices: Array | list[int]) -> list[str]:
        view, indices = self.data.data, np.asarray(indices, None if len(indices) else int)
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
            if not len(candidates):
                break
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
        """For a classifier that reads no hash, and of a number of three or more digits only the length and first digit.

        Names that nothing else tells apart, as a program's made-up ones often are, then share one call.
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
            words, alike = self._words
            unlike = present(alike[used], len(words))
            classes[unlike] = classifier(words.take(unlike))
            classes[used] = classes[alike[used]]
        return take(classes, column)

    @cached_property
    def _words(self) -> tuple["Texts", Ids]:
        """The distinct texts once hashes and long numbers are blanked, and which of them each text became."""
        data = self.with_hashes_blanked().data
        continues = self._continues(data - np.uint8(ord("0")) < 10)
        is_blanked = continues[1:-1] & (continues[:-2] | continues[2:])
        data -= (data - np.uint8(ord("0"))) * is_blanked
        blanked = Texts(self.offsets, data)
        unlike = present(first := blanked.first_equal(np.arange(len(self))), len(self))
        return blanked.only(unlike), np.searchsorted(unlike, first)

    def with_hashes_blanked(self) -> "Texts":
        """A hash is a word of eight or more hexadecimal digits, with both figures and letters.

        It keeps its length, and becomes `0eeeeeee`, or `e0eeeeee` if it starts with a letter.
        """
        data = self.data.copy()
        is_digit, is_letter = data - np.uint8(ord("0")) < 10, data - np.uint8(ord("a")) < 6
        continues = self._continues(is_digit | is_letter)
        is_long = continues[1:-1]
        for shift in (1, 2, 3):  # true where seven bytes in a row continue a run
            is_long = is_long[:-shift] & is_long[shift:]
        if not is_long.any():
            return Texts(self.offsets, data)
        edges = np.flatnonzero(np.diff(is_long, prepend=False, append=False))
        start, end = edges[::2] - 1, edges[1::2] + _SHORTEST_HASH - 2
        in_word = self._continues(is_digit | ((data | 32) - np.uint8(ord("a")) < 26))
        is_hash = ~in_word[start + 1] & ~in_word[end + 1]
        for has in (is_digit, is_letter):
            is_hash &= np.logical_or.reduceat(np.append(has, False), np.stack([start, end], 1).ravel())[::2]
        for name in _TYPES:
            is_hash &= ~np.all([data[start + place] == byte for place, byte in enumerate(name)], 0)
        start, end = start[is_hash], end[is_hash]
        data[ranges(start, end - start)] = ord("e")
        data[start + is_letter[start]] = ord("0")
        return Texts(self.offsets, data)

    def _continues(self, is_wanted: Mask) -> Mask:
        """Shifted by one: whether a byte and the one before it are both wanted, and in the same text."""
        continues = np.zeros(len(is_wanted) + 2, bool)
        continues[2:-1] = is_wanted[1:] & is_wanted[:-1]
        continues[self.offsets + 1] = False
        return continues
