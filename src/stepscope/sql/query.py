"""Any question, as DuckDB SQL over the documented tables."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import duckdb
import pyarrow as pa

from stepscope.analyses.subject import Subject
from stepscope.model.answer import Answer, Schema
from stepscope.sources.cache_paths import cache_folder
from stepscope.sources.temporary import temporary_path
from stepscope.sql.mistakes import mistake_in
from stepscope.sql.result import as_table, connect
from stepscope.sql.tables import BUILDERS

COLUMNS = {schema.name: [column.name for column in schema.columns] for schema in BUILDERS}


def query(subjects: Sequence[Subject], text: str) -> Answer:
    schemas, with_arguments = needs_of(text)
    with temporary_path(cache_folder()) as spill, connect(temp_directory=spill) as connection:
        for schema in schemas:
            connection.register(schema.name, table_of(schema, subjects, with_arguments))
        try:
            result = _result_of(connection, text)
        except duckdb.Error as error:
            raise mistake_in(text, error, COLUMNS) from None
    return Answer([as_table(result)])


def _result_of(connection: duckdb.DuckDBPyConnection, text: str) -> pa.Table:
    """On another thread: DuckDB notices Ctrl-C only between its tasks, and makes a RuntimeError of it."""

    def run() -> pa.Table:
        relation = connection.sql(text)
        return pa.table({}) if relation is None else relation.to_arrow_table()

    with ThreadPoolExecutor(1, thread_name_prefix="stepscope-sql") as pool:
        running = pool.submit(run)
        try:
            return running.result()
        finally:
            while not running.done():  # a query that has not begun forgets an interruption
                connection.interrupt()
                wait([running], 0.05)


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
