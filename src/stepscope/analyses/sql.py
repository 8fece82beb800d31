"""Any question, as DuckDB SQL over the documented tables."""

import math
import os
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import duckdb
import pyarrow as pa

from stepscope.analyses.sql_tables import BUILDERS
from stepscope.analyses.subject import Subject
from stepscope.model.answer import Answer, Column, Schema, Table
from stepscope.model.errors import UsageError
from stepscope.sources.cache_paths import cache_folder


def query(subjects: Sequence[Subject], text: str) -> Answer:
    words = re.findall(r"\w+|\*", re.sub(r"count\s*\(\s*\*\s*\)", "", text.lower()))
    wanted = [schema for schema in BUILDERS if schema.name in words]
    if not wanted or {"information_schema", "tables", "columns"} & set(words):
        wanted = list(BUILDERS)
    # Leaving arguments out is only an economy, so any doubt keeps them in.
    with_arguments = (
        words[:1] not in (["select"], ["with"])
        or words.count("select") < words.count("from")
        or bool({"*", "args", "fields", "columns", "describe", "summarize", "table", "duckdb_columns"} & set(words))
    )
    settings = {
        "autoinstall_known_extensions": "false",
        "python_enable_replacements": "false",
        "temp_directory": os.path.join(cache_folder(), f"sql-{os.urandom(6).hex()}"),
    }
    with duckdb.connect(config={**settings}) as connection:
        connection.execute("SET enable_progress_bar = false")
        for schema in wanted:
            parts = [BUILDERS[schema](subject, with_arguments) for subject in subjects]
            connection.register(schema.name, pa.concat_tables(parts, promote_options="permissive"))
        try:
            relation = connection.sql(text)
            result = pa.table({}) if relation is None else relation.to_arrow_table()
        except duckdb.Error as error:
            tables = f"\nThe tables are {', '.join(schema.name for schema in BUILDERS)}."
            hint = tables if "Table with name" in str(error) else ""
            raise UsageError(f"the query failed: {str(error).strip()}{hint}") from None
    return Answer([_as_table(result)])


def _as_table(result: pa.Table) -> Table:
    names: list[str] = []
    for name in result.column_names:
        names.append(next(n for n in (name, *(f"{name}_{i}" for i in range(1, len(names) + 1))) if n not in names))
    arrays = [_narrowed(column) for column in result.columns]
    columns = tuple(
        Column(name, "number" if pa.types.is_floating(a.type) else "id" if pa.types.is_integer(a.type) else "text", "")
        for name, a in zip(names, arrays, strict=True)
    )
    values = {name: _plain_values(array) for name, array in zip(names, arrays, strict=True)}
    return Table(Schema("result", "The query's rows.", columns), values, pa.Table.from_arrays(arrays, names))


def _narrowed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """DuckDB sums integers into 128 bits, which Arrow holds as decimals."""
    if pa.types.is_decimal(column.type):
        try:
            return column.cast(pa.float64() if column.type.scale else pa.int64())
        except pa.ArrowInvalid:
            pass
    return column


def _plain_values(column: pa.ChunkedArray) -> list[Any]:
    values: list[Any] = column.to_pylist()
    is_plain = pa.types.is_integer(column.type) or pa.types.is_string(column.type)
    return values if is_plain else [_plain(value) for value in values]


def _plain(value: Any) -> Any:
    """As strict JSON can hold it."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, int | str) else str(value)
