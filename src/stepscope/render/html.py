"""An answer as an HTML fragment, for notebooks."""

from html import escape

from stepscope.model.answer import Answer, Table
from stepscope.model.display import printable
from stepscope.render.cells import cell, heading, is_numeric, telling_columns

_ROWS = 15
_CHARACTERS = 120


def as_html(answer: Answer) -> str:
    notes = (f"<p>{escape(printable(note))}</p>" for note in answer.notes)
    return "<div>" + "".join([*(_table(table) for table in answer.tables if len(table)), *notes]) + "</div>"


def _table(table: Table) -> str:
    columns = telling_columns(table)
    head = "".join(f'<th title="{escape(column.description)}">{escape(heading(column))}</th>' for column in columns)
    rows = "".join(
        "<tr>" + "".join(_cell(cell(row[column.name], column), is_numeric(column)) for column in columns) + "</tr>"
        for row in table.rows(_ROWS)
    )
    more = f"<p>{len(table) - _ROWS:,} more rows</p>" if len(table) > _ROWS else ""
    return (
        f"<h4>{escape(table.schema.name)}</h4><table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>{more}"
    )


def _cell(text: str, numeric: bool) -> str:
    shown = text if len(text) <= _CHARACTERS else text[: _CHARACTERS - 1] + "…"
    return f'<td style="text-align:{"right" if numeric else "left"}" title="{escape(text)}">{escape(shown)}</td>'
