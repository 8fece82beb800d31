"""Values and headings as people read them, in a terminal or a page."""

from typing import Any

from stepscope.model import units
from stepscope.model.answer import Column, Table
from stepscope.model.columns import Computed
from stepscope.model.display import printable
from stepscope.model.message import say, term

_CONTEXT_COLUMNS = ("trace_id", "run", "span")
TIMES = {
    "host_total_ns": say("host total"),
    "host_self_ns": say("host self"),
    "device_total_ns": say("device total"),
    "device_self_ns": say("device self"),
    "backward_host_total_ns": say("backward host"),
    "backward_device_total_ns": say("backward device"),
}


def cell(value: Any, column: Column) -> str:
    if value is None:
        return "-"
    match column.unit:
        case "ns":
            return units.duration(value)
        case "bytes":
            return units.size(value)
        case "share":
            return units.percent(value)
        case "count":
            return f"{value:,}"
        case "number" if column.description:  # a query's column has none, and keeps every digit
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        case "flag":
            return term("yes") if value else term("no")
    return printable(str(value))


def short_path(path: str, width: int) -> str:
    """Drops leading names of a module's path until it fits the width."""
    names = path.split("/")
    while len(names) > 1 and len("/".join(names)) > width - 4 and len(path) > width:
        names.pop(0)
    return path if (kept := "/".join(names)) == path else f".../{kept}"


def is_numeric(column: Column) -> bool:
    return column.unit not in ("text", "json", "flag")


def informative_columns(table: Table) -> list[Column]:
    """Without the columns that say nothing here: all unknown, or naming the only trace there is."""

    def is_informative(column: Column) -> bool:
        values = table.columns[column.name]
        if column.name in _CONTEXT_COLUMNS:
            return len(set(values)) > 1
        if column.name == "operator" and values == table.columns.get("name"):
            return False
        return isinstance(values, Computed) or any(value is not None for value in values)

    return [
        column for column in table.schema.columns if not column.description or not len(table) or is_informative(column)
    ]
