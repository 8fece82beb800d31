"""An answer as an HTML fragment, for notebooks."""

from html import escape

from stepscope.model.answer import Answer, Table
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
    head = "".join(
        f'<th title="{escape(column.description)}">{escape(heading(column, language))}</th>' for column in columns
    )
    rows = "".join(
        "<tr>"
        + "".join(_cell(shown(row[column.name], column, language), is_numeric(column)) for column in columns)
        + "</tr>"
        for row in table.rows(_ROWS)
    )
    rest = translate(say("{count:,} more rows", count=len(table) - _ROWS), language)
    more = f"<p>{rest}</p>" if len(table) > _ROWS else ""
    return (
        f"<h4>{escape(table.schema.name)}</h4><table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>{more}"
    )


def _cell(text: str, numeric: bool) -> str:
    kept = text if len(text) <= _CHARACTERS else text[: _CHARACTERS - 1] + "…"
    return f'<td style="text-align:{"right" if numeric else "left"}" title="{escape(text)}">{escape(kept)}</td>'
