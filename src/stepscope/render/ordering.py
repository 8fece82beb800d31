"""The rows of a table that match a search, in a chosen order."""

from collections.abc import Sequence

from stepscope.model.answer import Table
from stepscope.render.cells import cell, informative_columns
from stepscope.render.messages import in_language


def reordered(
    table: Table,
    key: str,
    direction: str,
    search: str | None,
    top: int | None,
    language: str = "en",
    *,
    with_numbers: bool = False,
) -> Table:
    """Searched, sorted by `key` with unknowns last, and cut. With no direction, text ascends and numbers descend.

    A search covers text; and numbers as they are shown, in a query's table or `with_numbers`.
    """
    rows: Sequence[int] = range(len(table))
    texts = {column.name: table.columns[column.name] for column in table.schema.columns if column.unit == "text"}
    if search is not None:
        wanted = search.casefold()
        searched = [column for name, column in texts.items() if name != "run" or table.schema.is_query]
        if language != "en":
            searched += [[in_language(value, language) for value in column] for column in searched]
        if table.schema.is_query or (with_numbers and wanted.lstrip("-")[:1].isdecimal()):
            numbers = (column for column in informative_columns(table) if column.name not in texts)
            searched += [[v if v is None else cell(v, each) for v in table.columns[each.name]] for each in numbers]
        rows = [row for row in rows if any(_holds(column[row], wanted) for column in searched)]
    if values := table.columns.get(key):
        if any(isinstance(value, list | dict) for value in values):  # a query can give these
            values = [value if value is None else str(value) for value in values]
        values = [None if value != value else value for value in values]  # NaN has no place in an order
        descending = direction == "desc" or (not direction and key not in texts)
        known = sorted((row for row in rows if values[row] is not None), key=values.__getitem__, reverse=descending)
        rows = known + [row for row in rows if values[row] is None]
    return table.take(rows[:top])


def _holds(value: object, wanted: str) -> bool:
    return value is not None and wanted in str(value).casefold()
