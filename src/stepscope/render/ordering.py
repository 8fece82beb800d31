"""The rows of a table that match a search, in a chosen order."""

from stepscope.model.answer import Table
from stepscope.render.messages import in_language


def reordered(
    table: Table, key: str, direction: str, search: str | None, top: int | None, language: str = "en"
) -> Table:
    """Searched, sorted by `key` with unknowns last, and cut. With no direction, text ascends and numbers descend."""
    rows = list(range(len(table)))
    texts = {column.name: table.columns[column.name] for column in table.schema.columns if column.unit == "text"}
    if search is not None:
        wanted = search.casefold()
        searched = [column for name, column in texts.items() if name != "run"]
        if language != "en":
            searched += [[in_language(value, language) for value in column] for column in searched]
        rows = [row for row in rows if any(wanted in str(column[row] or "").casefold() for column in searched)]
    if values := table.columns.get(key):
        if any(isinstance(value, list | dict) for value in values):  # a query can give these
            values = [value if value is None else str(value) for value in values]
        descending = direction == "desc" or (not direction and key not in texts)
        known = sorted((row for row in rows if values[row] is not None), key=values.__getitem__, reverse=descending)
        rows = known + [row for row in rows if values[row] is None]
    return table.take(rows[:top])
