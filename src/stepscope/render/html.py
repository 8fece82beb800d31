"""An answer as an HTML fragment, for notebooks."""

from html import escape

from stepscope.model.answer import Answer, Column, Table
from stepscope.model.display import printable
from stepscope.model.message import say
from stepscope.render.cells import informative_columns, is_numeric
from stepscope.render.messages import heading, localised, shown, translate

_ROWS = 15
_CHARACTERS = 120


def as_html(answer: Answer, language: str = "en") -> str:
    answer = localised(answer, language)
    notes = (f"<p>{escape(printable(note))}</p>" for note in answer.notes)
    return "<div>" + "".join([*(_table(table, language) for table in answer.tables if len(table)), *notes]) + "</div>"


def _table(table: Table, language: str) -> str:
    columns = informative_columns(table)
    head = "".join(f'<th title="{escape(each.description)}">{escape(heading(each, language))}</th>' for each in columns)
    rows = ("".join(_cell(row[column.name], column, language) for column in columns) for row in table.rows(_ROWS))
    body = "".join(f"<tr>{cells}</tr>" for cells in rows)
    html = f"<h4>{escape(table.schema.name)}</h4><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    more = translate(say("{count:,} more rows", count=len(table) - _ROWS), language)
    return f"{html}<p>{more}</p>" if len(table) > _ROWS else html


def _cell(value: object, column: Column, language: str) -> str:
    text, side = shown(value, column, language), "right" if is_numeric(column) else "left"
    kept = text if len(text) <= _CHARACTERS else text[: _CHARACTERS - 1] + "…"
    return f'<td style="text-align:{side}" title="{escape(text)}">{escape(kept)}</td>'
