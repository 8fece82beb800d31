"""Which of several patterns is the first to be found in each of very many names."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from stepscope.model.arrays import Ids, Integers, Mask
from stepscope.model.texts import Texts

MANY_NAMES = 5_000  # from here on, importing Arrow pays
_AT_ONCE = 8  # patterns in one pass; many more would outgrow the automaton's memory
_LOOKAROUND = re.compile(r"\(\?<?[!=](?:[^()]|\([^()]*\))*\)")


def first_found(patterns: Sequence[str], names: Sequence[str]) -> Integers:
    """Per name, that pattern's index, or else the number of patterns.

    Arrow's automata rule out most names many times faster than Python would. They know no lookarounds, and agree
    with Python only on printable ASCII, so elsewhere it has the last word.
    """
    import pyarrow as pa
    import pyarrow.compute as compute

    from stepscope.model.arrow import from_numbers, from_texts

    def mask(flags: pa.Array) -> Mask:
        return np.unpackbits(np.frombuffer(flags.buffers()[1], np.uint8), count=len(flags), bitorder="little") > 0

    texts, found = from_texts(Texts.of(names)), np.full(len(names), len(patterns))
    is_plain = mask(compute.ascii_is_printable(texts))

    def may_match(rows: Ids, alternatives: Sequence[str]) -> Ids:
        among = texts if len(rows) == len(names) else texts.take(from_numbers(rows))
        either = "|".join(f"(?:{_LOOKAROUND.sub('', each)})" for each in alternatives)
        return rows[mask(compute.match_substring_regex(among, either)) | ~is_plain[rows]] if len(rows) else rows

    for first in range(0, len(patterns), _AT_ONCE):
        group = patterns[first : first + _AT_ONCE]
        candidates = may_match(np.flatnonzero(found == len(patterns)), group)
        for index, pattern in enumerate(group, first):
            rows = may_match(candidates[found[candidates] == len(patterns)], [pattern])
            is_sure, search = is_plain[rows] & (_LOOKAROUND.search(pattern) is None), re.compile(pattern).search
            found[rows[is_sure]] = index
            found[[row for row in rows[~is_sure].tolist() if search(names[row])]] = index
    return found


def screened(classifier: Callable[[str], int], signs: Sequence[str], names: list[str]) -> list[int]:
    """`classifier` of each, for one that gives 0 unless the lower-cased name holds one of the patterns `signs`."""
    if len(names) < MANY_NAMES or not signs:
        return [*map(classifier, names)]
    found = first_found(signs, [*map(str.lower, names)]).tolist()
    return [classifier(name) if sign < len(signs) else 0 for name, sign in zip(names, found, strict=True)]
