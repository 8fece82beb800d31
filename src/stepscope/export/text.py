"""Lines of text built a batch at a time, with no Python object per line."""

import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute

from stepscope.model.arrays import Array, Integers, Mask, Times, present
from stepscope.model.arrow import from_numbers, from_texts
from stepscope.model.texts import Texts
from stepscope.sources.compression import Write

_BATCH_BYTES = 8 << 20


def batches(sizes: Integers) -> Iterator[slice]:
    """Runs of rows with a few megabytes of text each, given a rough size for every row."""
    total = np.cumsum(sizes, dtype=np.int64)
    first = 0
    while first < len(total):
        end = max(int(np.searchsorted(total, total[first] + _BATCH_BYTES)), first + 1)
        yield slice(first, end)
        first = end


def scalar(text: str) -> pa.Scalar:
    return from_texts(Texts.of([text]))[0]


def concatenated(*parts: str | pa.Array, skip_nulls: bool = False) -> pa.Array:
    """Joins the parts row by row. A null part makes its row null, or with `skip_nulls` is left out."""
    columns = (scalar(part) if isinstance(part, str) else part for part in parts)
    return compute.binary_join_element_wise(
        *columns, scalar(""), null_handling="replace" if skip_nulls else "emit_null"
    )


def write_lines(write: Write, *parts: str | pa.Array) -> None:
    """Writes the parts row by row, without those that are null."""
    lines = concatenated(*parts, skip_nulls=True)
    _, offsets, data = lines.buffers()
    bounds = np.frombuffer(offsets, np.int64)
    write(memoryview(data)[bounds[lines.offset] : bounds[lines.offset + len(lines)]])


def digits(numbers: Integers, unknown: Mask | None = None) -> pa.Array:
    return from_numbers(numbers, unknown).cast(pa.large_string())


def microseconds(ns: Times) -> pa.Array:
    """Nanoseconds, none negative, as exact decimal microseconds."""
    return compute.binary_replace_slice(compute.ascii_lpad(digits(ns), 4, "0"), -3, -3, ".")


def pick(texts: pa.Array, rows: Array) -> pa.Array:
    return texts.take(from_numbers(rows))


def quoted(pool: Texts, *columns: Integers) -> pa.Array:
    """The pool as JSON strings, of which only those that the columns use are filled in."""
    texts = [""] * len(pool)
    used = present(np.concatenate(columns), len(pool))
    for number, text in zip(used.tolist(), pool.take(used), strict=True):
        texts[number] = json.dumps(text, ensure_ascii=False)
    return from_texts(Texts.of(texts))
