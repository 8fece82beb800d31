"""Any question, as DuckDB SQL over the documented tables."""

import io
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext

import duckdb
import pyarrow as pa

from stepscope.model.answer import Answer, Schema
from stepscope.model.answer_arrow import to_arrow
from stepscope.model.cores import core_count
from stepscope.model.subject import Subject
from stepscope.sources.cache_paths import cache_folder
from stepscope.sources.memory_bound import streaming
from stepscope.sources.scratch import Scratch, Spool, memory_bytes
from stepscope.sources.temporary import temporary_path
from stepscope.sql.derived import DERIVED
from stepscope.sql.mistakes import mistake_in
from stepscope.sql.result import as_table, connect
from stepscope.sql.tables import ALL_TABLES, holding, parts_of

_BATCH_ROWS = 1 << 13
# The name changed in DuckDB 1.5.
_READER = "to_arrow_reader" if hasattr(duckdb.DuckDBPyRelation, "to_arrow_reader") else "fetch_arrow_reader"
_BYTES_PER_THREAD = 128 << 20  # the least that DuckDB advises
COLUMNS = {schema.name: [column.name for column in schema.columns] for schema in ALL_TABLES}


def query(subjects: Sequence[Subject], text: str) -> Answer:
    schemas, with_arguments = needs_of(text)
    with streaming() if with_arguments else nullcontext():
        tables = {
            schema.name: table_of(schema, subjects if needs_rows else [], with_arguments)
            for schema, needs_rows in schemas.items()
        }
        try:
            result = _within_bound(tables, text)
        except duckdb.OutOfMemoryException as error:
            raise MemoryError from error
        except duckdb.Error as error:
            raise mistake_in(text, error, COLUMNS) from None
    return Answer([as_table(result)])


def _within_bound(tables: dict[str, pa.Table], text: str) -> pa.Table:
    """DuckDB sorts, joins and groups on disk past its limit. What it cannot spill, such as a list, runs without one."""
    limit = max(memory_bytes(), _BYTES_PER_THREAD)
    try:
        return _run(tables, text, memory_limit=f"{limit}B", threads=str(min(core_count(), limit // _BYTES_PER_THREAD)))
    except duckdb.Error as error:
        if "Out of Memory" not in str(error)[:100]:
            raise
    return _run(tables, text)


def _run(tables: dict[str, pa.Table], text: str, **settings: str) -> pa.Table:
    with temporary_path(cache_folder()) as spill, connect(temp_directory=spill, **settings) as connection:
        for name, table in tables.items():
            connection.register(name, table)
        return _result_of(connection, text)


def _result_of(connection: duckdb.DuckDBPyConnection, text: str) -> pa.Table:
    """Runs the query on another thread, so that Ctrl-C interrupts it promptly."""

    def run() -> pa.Table:
        relation = connection.sql(text)
        return pa.table({}) if relation is None else _spooled(relation)

    with ThreadPoolExecutor(1, thread_name_prefix="stepscope-sql") as pool:
        running = pool.submit(run)
        try:
            return running.result()
        finally:
            while not running.done():  # a query that has not begun forgets an interruption
                connection.interrupt()
                wait([running], 0.05)


def _spooled(relation: duckdb.DuckDBPyRelation) -> pa.Table:
    """The rows, in a mapped file if they are many."""
    scratch = Scratch(cache_folder())
    spool, held = Spool(scratch), io.BytesIO()
    batches = getattr(relation, _READER)(_BATCH_ROWS)
    with pa.ipc.new_stream(held, batches.schema) as writer:
        for batch in _checked(batches):
            writer.write_batch(batch)
            if held.tell() > scratch.spill_bytes // 16:
                spool.spill(memoryview(held.getvalue()))
                held.seek(0)
                held.truncate()
    return pa.ipc.open_stream(pa.py_buffer(spool.finish(memoryview(held.getvalue())))).read_all()


def _checked(batches: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    try:
        yield from batches
    except OSError as error:  # as which Arrow passes on an error in a later row
        raise duckdb.Error(str(error)) from None


def needs_of(text: str) -> tuple[dict[Schema, bool], bool]:
    """The tables that a query may see, each with whether its rows are needed; and whether `args` or `fields` are."""
    words = re.findall(r"\w+|\*", re.sub(r"count\s*\(\s*\*\s*\)", "", text.lower()))
    wanted = {schema: True for schema in ALL_TABLES if schema.name in words}
    if not wanted or {"information_schema", "tables", "columns"} & set(words):
        # Listing tables needs only their columns, but `query` and `query_table` can put a name together.
        may_read_any = bool({"query", "query_table"} & set(words))
        wanted = {schema: may_read_any or schema not in DERIVED for schema in ALL_TABLES} | wanted
    # Leaving arguments out is only an economy, so any doubt keeps them in.
    with_arguments = (
        words[:1] not in (["select"], ["with"])
        or words.count("select") < words.count("from")
        or bool({"*", "args", "fields", "columns", "describe", "summarize", "table", "duckdb_columns"} & set(words))
    )
    return wanted, with_arguments


def table_of(schema: Schema, subjects: Sequence[Subject], with_arguments: bool) -> pa.Table:
    subjects = holding(schema, subjects)
    if not subjects:
        empty = to_arrow(schema.table([]))
        return empty.set_column(0, "trace_id", empty["trace_id"].cast(pa.int32()))  # as in a table with rows
    return pa.concat_tables(parts_of(schema, subjects, with_arguments), promote_options="permissive")
