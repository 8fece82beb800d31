"""What an analysis returns: tables whose columns explain themselves, findings and notes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from stepscope.model.columns import PIECE_ROWS, Encoded
from stepscope.model.finding import Finding
from stepscope.model.grouping import grouped_by

# "ns", "bytes" and "count" are integers with a unit; "share" runs from 0 to 1; "id" is an integer that is a name.
Unit = Literal["ns", "bytes", "count", "id", "share", "number", "text", "flag", "json"]
Row = dict[str, Any]
ColumnSpecs = dict[str, tuple[Unit, str]]  # as `Schema.of` takes them, for columns that several tables share


@dataclass(frozen=True)
class Column:
    name: str
    unit: Unit
    description: str


@dataclass(frozen=True)
class Schema:
    name: str
    description: str
    columns: tuple[Column, ...]
    hidden: tuple[str, ...] = ()  # columns that a terminal leaves out for lack of room
    hidden_on_pages: tuple[str, ...] = ()  # those that a page shows only on request; by default the same
    title: str = ""  # by default, the name
    # How a page links its rows to the timeline, and draws its cells.
    names_events: bool = False  # `name` is the name of events
    collective: tuple[str, str] | None = None  # the columns of a trace id and an event id, for one of its calls
    instant: str | None = None  # a column that holds a point in time
    of_devices: bool = False  # a null `device_id` is unknown, and not the host
    coloured: bool = True  # a `kind`, `cause` or the like has the colour that charts give it
    is_about_job: bool = False  # it has no rows of workers to pool
    is_query: bool = False  # the user chose the columns, so their names imply nothing

    @classmethod
    def of(cls, name: str, description: str, /, **columns: tuple[Unit, str]) -> Self:
        return cls(name, description, tuple(Column(key, *meaning) for key, meaning in columns.items()))

    def hiding(self, *names: str) -> Self:
        return replace(self, hidden=names)

    def shown_as(self, title: str = "", **hints: Any) -> Self:
        """With a title, and any other field that says how to draw it."""
        return replace(self, title=title, **hints)

    def table(self, rows: Iterable[Mapping[str, Any]], **shared: Any) -> "Table":
        """`shared` holds values that every row has. A column that a row lacks is unknown."""
        rows = list(rows)
        return self.filled({column.name: [row.get(column.name) for row in rows] for column in self.columns}, **shared)

    def filled(self, columns: Mapping[str, Any], **shared: Any) -> "Table":
        """From sequences or NumPy arrays, and values that every row has. A column that is not given is unknown."""
        count = len(next(iter(columns.values()), ()))
        given = {name: values.tolist() if hasattr(values, "tolist") else values for name, values in columns.items()}
        given |= {name: [value] * count for name, value in shared.items()}
        unknown = [None] * count if any(column.name not in given for column in self.columns) else []
        return Table(self, {column.name: given.get(column.name, unknown) for column in self.columns})


@dataclass(frozen=True)
class Table:
    """Plain Python values, None for unknown. Answers are small, and Arrow takes longer to import than to fill."""

    schema: Schema
    columns: Mapping[str, Sequence[Any]]
    arrow: Any = None  # the same as a pyarrow.Table, where the values came from one

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def rows(self, limit: int | None = None) -> list[dict[str, Any]]:
        values = (column[:limit] for column in self.columns.values())
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*values, strict=True)]

    def pieces(self) -> Iterator["Table"]:
        for first in range(0, len(self), PIECE_ROWS):
            yield Table(self.schema, {name: each[first : first + PIECE_ROWS] for name, each in self.columns.items()})

    def take(self, rows: Sequence[int]) -> "Table":
        def taken(column: Sequence[Any]) -> list[Any]:
            if isinstance(column, Encoded):  # a row on its own costs as much as fifty in a piece
                return [*map((column if len(rows) < len(column) // 50 else column[:]).__getitem__, rows)]
            is_unknown = len(column) and column[0] is None and column.count(None) == len(column)
            return [None] * len(rows) if is_unknown else [*map(column.__getitem__, rows)]

        return Table(self.schema, {name: taken(column) for name, column in self.columns.items()})

    def where(self, **wanted: Any) -> list[dict[str, Any]]:
        matching = self.rows_by(*wanted).get(tuple(wanted.values()), ()) if wanted else range(len(self))
        return [{key: column[index] for key, column in self.columns.items()} for index in matching]

    def rows_by(self, *keys: str) -> Mapping[tuple[Any, ...], list[int]]:
        """Row numbers by the values in those columns. It is kept, since layouts look up each rank's rows in turn."""
        if keys not in self._indexes:
            index: dict[tuple[Any, ...], list[int]] = {}
            for row, values in enumerate(zip(*(self.columns[key] for key in keys), strict=True) if len(self) else ()):
                index.setdefault(values, []).append(row)
            self._indexes[keys] = index
        return self._indexes[keys]

    @cached_property
    def _indexes(self) -> dict[tuple[str, ...], dict[tuple[Any, ...], list[int]]]:
        return {}


@dataclass(frozen=True)
class Answer:
    tables: list[Table]
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    needs_all_workers: bool = False  # it is about the job, and leaving a worker out would change it
    passed: bool | None = None  # of a gate or a budget

    @classmethod
    def empty(cls, schemas: Iterable[Schema], *notes: str) -> Self:
        """Tables with no rows, and notes that say why."""
        return cls([schema.table([]) for schema in schemas], list(notes))

    def __getitem__(self, name: str) -> Table:
        return {table.schema.name: table for table in self.tables}[name]


def grouped(rows: Iterable[Row], *keys: str) -> list[list[Row]]:
    """The rows that agree in those columns, in order of first appearance."""
    return grouped_by(rows, lambda row: tuple(row.get(key) for key in keys))


TRACE_ID: tuple[Unit, str] = ("id", "The trace, as in the `traces` table.")
TRACE_AND_RANK: ColumnSpecs = {"trace_id": TRACE_ID, "rank": ("id", "The worker's rank.")}
TRACE_AND_DEVICE: ColumnSpecs = {"trace_id": TRACE_ID, "device_id": ("id", "The device.")}
