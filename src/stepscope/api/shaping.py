"""Sorting, searching and cutting the long tables of an answer."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

from stepscope.model.answer import Answer, Table
from stepscope.model.errors import UsageError


def shaped(answer: Answer, names: Sequence[str], sort: str | None, search: str | None, top: int | None) -> Answer:
    """Shares stay those of the whole table."""
    if top is not None and top < 1:
        raise UsageError(f"top must be at least 1, not {top}")
    if sort is None and search is None and top is None:
        return answer
    key, _, direction = (sort or "").partition(":")
    columns = [*dict.fromkeys(name for table in answer.tables if table.schema.name in names for name in table.columns)]
    if sort is not None:
        key = next((name for name in (key, f"{key}_ns", f"{key}_bytes") if name in columns), key)
        if key not in columns or direction not in ("", "asc", "desc"):
            near = "".join(f" Did you mean {name}?" for name in get_close_matches(key, columns, 1) if name != key)
            raise UsageError(
                f"cannot sort by {sort!r}.{near} Use one of {', '.join(columns)}, with :asc or :desc if needed."
            )
    tables = [_shape(t, key, direction, search, top) if t.schema.name in names else t for t in answer.tables]
    return replace(answer, tables=tables)


def _shape(table: Table, key: str, direction: str, search: str | None, top: int | None) -> Table:
    rows = list(range(len(table)))
    texts = {column.name: table.columns[column.name] for column in table.schema.columns if column.unit == "text"}
    if search is not None:
        wanted = search.casefold()
        searched = [column for name, column in texts.items() if name != "run"]
        rows = [row for row in rows if any(wanted in (column[row] or "").casefold() for column in searched)]
    if values := table.columns.get(key):
        descending = direction == "desc" or (not direction and key not in texts)
        known = sorted((row for row in rows if values[row] is not None), key=values.__getitem__, reverse=descending)
        rows = known + [row for row in rows if values[row] is None]
    return Table(table.schema, {name: [column[row] for row in rows[:top]] for name, column in table.columns.items()})
