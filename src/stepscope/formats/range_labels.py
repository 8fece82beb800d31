"""Separates a range's name from the fields that PyTorch's emit_nvtx appends to it, such as `, seq = 3`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from stepscope.model.arguments import parse_json
from stepscope.model.arrays import UNKNOWN, Array

_FIELDS = r"(?s), (op_id|seq|stashed seq|sizes) ?= ?[\d\[].*"


@dataclass(frozen=True)
class Labels:
    """The distinct names and shapes, which the columns "name" and "shapes" index."""

    names: list[str]
    shapes: list[Any]


def parse_labels(texts: pa.Array) -> tuple[dict[str, Array], Labels]:
    """Takes texts as bytes. Each operator's is unique, so they are taken apart in Arrow."""
    bare = compute.replace_substring_regex(texts, _FIELDS, b"", max_replacements=1)
    has_fields = compute.not_equal(compute.binary_length(bare), compute.binary_length(texts))
    names = bare.dictionary_encode()
    shapes = compute.fill_null(_field(texts, r", sizes ?= ?(?P<field>\[[\[\]\d, -]*\])"), b"").dictionary_encode()
    columns = {
        "name": names.indices.to_numpy(),
        "shapes": shapes.indices.to_numpy(),
        "sequence": integers_in(texts, r", (?:stashed )?seq ?= ?(?P<field>\d{1,17})"),
        "has_fields": has_fields.to_numpy(zero_copy_only=False),
    }
    return columns, Labels(
        [name.decode(errors="replace") or "(unnamed)" for name in names.dictionary.to_pylist()],
        [parse_json(text.decode()) if text else None for text in shapes.dictionary.to_pylist()],
    )


def integers_in(texts: pa.Array, pattern: str) -> Array:
    """The number that the pattern's named group finds in each text, or UNKNOWN."""
    return np.asarray(compute.fill_null(_field(texts, pattern).cast(pa.large_string()).cast(pa.int64()), int(UNKNOWN)))


def _field(texts: pa.Array, pattern: str) -> pa.Array:
    return compute.struct_field(compute.extract_regex(texts, pattern), [0])
