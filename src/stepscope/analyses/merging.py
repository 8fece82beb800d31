"""Ways to join the small answers of single traces into one."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from stepscope.model.answer import Answer, Table


def stacked(tables: Sequence[Table]) -> Table:
    first = tables[0]
    return Table(first.schema, {key: [*chain.from_iterable(t.columns[key] for t in tables)] for key in first.columns})


def concatenated(answers: Sequence[Answer]) -> Answer:
    tables = [stacked(same) for same in zip(*(answer.tables for answer in answers), strict=True)]
    findings = sorted((each for answer in answers for each in answer.findings), key=lambda each: -(each.saving_ns or 0))
    return Answer(tables, [*dict.fromkeys(note for answer in answers for note in answer.notes)], findings)


def summed(table: Table, keys: Sequence[str]) -> list[dict[str, Any]]:
    """Adds up the counts, times and sizes of rows with equal keys. A sum is unknown only if all its terms are."""
    additive = [c.name for c in table.schema.columns if c.unit in ("ns", "count", "bytes") and c.name not in keys]
    merged: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in table.rows():
        total = merged.setdefault(tuple(row[key] for key in keys), row)
        for name in additive if total is not row else ():
            if row[name] is not None:
                total[name] = (total[name] or 0) + row[name]
    return list(merged.values())


def ranked(rows: list[dict[str, Any]], by: str, share: str | None = None) -> list[dict[str, Any]]:
    """Largest first. With `share`, each row also gets its part of the column's total under that name."""
    if share:
        whole = sum(row[by] or 0 for row in rows)
        for row in rows:
            row[share] = row[by] / whole if whole and row[by] is not None else None
    return sorted(rows, key=lambda row: -(row[by] or 0))
