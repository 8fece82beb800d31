"""Answers for programs and spreadsheets. These hold every row."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from types import NoneType
from typing import Any

from stepscope.model.answer import Answer, Table
from stepscope.model.display import printable

SCHEMA_VERSION = 1
_FORMULA_SIGNS = ("=", "+", "-", "@")  # a spreadsheet would run what starts with one


def as_dict(answer: Answer) -> dict[str, Any]:
    tables = {table.schema.name: table.rows() for table in answer.tables}
    return {
        "schema": SCHEMA_VERSION,
        "tables": tables,
        "findings": [asdict(each) for each in answer.findings],
        "notes": list(answer.notes),
    }


def as_json(value: Any) -> str:
    """ASCII only, so that neither a terminal nor a locale can misread it."""
    return json.dumps(value, allow_nan=False).replace("\x7f", "\\u007f")


def json_pieces(answer: Answer) -> Iterator[str]:
    """`as_json` of `as_dict`, a few rows at a time."""
    head, _, tail = as_json(as_dict(replace(answer, tables=[]))).partition("{}")
    yield head + "{"
    for place, table in enumerate(answer.tables):
        yield f"{', ' * bool(place)}{as_json(table.schema.name)}: "
        yield from json_row_pieces(table)
    yield "}" + tail


def json_row_pieces(table: Table) -> Iterator[str]:
    yield "["
    for place, piece in enumerate(table.pieces()):
        yield ", " * bool(place) + as_json(piece.rows())[1:-1]
    yield "]"


def as_csv(table: Table) -> str:
    return "".join(csv_pieces(table))


def csv_pieces(table: Table) -> Iterator[str]:
    yield _csv_lines([map(_csv_cell, table.columns)])
    for piece in table.pieces():
        yield _csv_lines(zip(*map(_csv_cells, piece.columns.values()), strict=True))


def _csv_lines(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _csv_cells(values: Sequence[Any]) -> Iterable[Any]:
    """Most columns need no change, which is far quicker to see for all values at once."""
    kinds = set(map(type, values)) - {NoneType}
    if kinds == {str}:
        texts = {*values} - {None}
        is_plain = "".join(texts).isprintable() and {text.lstrip()[:1] for text in texts}.isdisjoint(_FORMULA_SIGNS)
    else:
        is_plain = kinds <= {int, float}
    return values if is_plain else map(_csv_cell, values)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, bool | list | dict):
        return as_json(value)
    if not isinstance(value, str):
        return value
    text = printable(value, keep="\n\t")
    return f"'{text}" if text.lstrip().startswith(_FORMULA_SIGNS) else text
