"""Any question, as DuckDB SQL over the documented tables."""

import os
import re
from collections.abc import Sequence

import duckdb
import pyarrow as pa

from stepscope.analyses.sql_mistakes import mistake_in
from stepscope.analyses.sql_result import as_table, connect
from stepscope.analyses.sql_tables import BUILDERS
from stepscope.analyses.subject import Subject
from stepscope.model.answer import Answer, Schema
from stepscope.sources.cache_paths import cache_folder
from stepscope.sources.leftovers import temporary

COLUMNS = {schema.name: [column.name for column in schema.columns] for schema in BUILDERS}


def query(subjects: Sequence[Subject], text: str) -> Answer:
    schemas, with_arguments = needs_of(text)
    spill = os.path.join(cache_folder(), f"sql-{os.urandom(6).hex()}")
    with temporary(spill), connect(temp_directory=spill) as connection:
        for schema in schemas:
            connection.register(schema.name, table_of(schema, subjects, with_arguments))
        try:
            relation = connection.sql(text)
            result = pa.table({}) if relation is None else relation.to_arrow_table()
        except duckdb.Error as error:
            raise mistake_in(text, error, COLUMNS) from None
        except RuntimeError as error:
            if not isinstance(error.__cause__, KeyboardInterrupt):
                raise
            connection.interrupt()  # or its threads would go on, and closing it would wait for them
            raise error.__cause__ from None
    return Answer([as_table(result)])


def needs_of(text: str) -> tuple[list[Schema], bool]:
    """The tables that a query may read, and whether it may read their `args` or `fields`."""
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
    return wanted, with_arguments


def table_of(schema: Schema, subjects: Sequence[Subject], with_arguments: bool) -> pa.Table:
    parts = [BUILDERS[schema](subject, with_arguments) for subject in subjects]
    return pa.concat_tables(parts, promote_options="permissive")
