"""Answers for programs and spreadsheets. These hold every row."""

import csv
import io
import json
from dataclasses import asdict
from typing import Any

from stepscope.model.answer import Answer, Table
from stepscope.model.display import printable

SCHEMA_VERSION = 1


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


def as_csv(table: Table) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_csv_cell, table.columns))
    writer.writerows(zip(*(map(_csv_cell, column) for column in table.columns.values()), strict=True))
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, bool | list | dict):
        return as_json(value)
    if not isinstance(value, str):
        return value
    text = printable(value, keep="\n\t")
    # A spreadsheet would run these as formulas.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
