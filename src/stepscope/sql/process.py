"""The process that runs one untrusted query: a request as JSON on stdin, a reply as JSON on stdout."""

import json
import math
import mmap
import os
import resource
import signal
import sys
from typing import Any

if __name__ == "__main__":

    class _WithoutPandas:
        """Loading it would take longer than most queries. None in `sys.modules` would do, but for older pyarrow."""

        @staticmethod
        def find_spec(name: str, path: object, target: object = None) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name=name)

    sys.meta_path.insert(0, _WithoutPandas())

import duckdb
import pyarrow as pa

from stepscope.model.errors import UsageError
from stepscope.model.message import say, to_json
from stepscope.sources.abandonment import exit_with_parent
from stepscope.sql.mistakes import QueryError, mistake_in, refusal
from stepscope.sql.result import as_table, connect

OUT_OF_MEMORY = 3  # an exit status

_SETTINGS = {
    "enable_external_access": "false",
    "autoload_known_extensions": "false",
    "allow_community_extensions": "false",
    "temp_directory": "",
    "threads": "2",
}
# Other table functions read files or settings, change settings, run SQL from a string or take raw pointers.
_TABLE_FUNCTIONS = {"range", "generate_series", "unnest", "repeat", "json_each", "json_tree", "duckdb_columns"}
_REFUSED_NAMES = {"current_setting", "getenv", "json_serialize_plan", "pg_settings", "write_log"}
_ONLY_READS = say("only one query that reads, such as a SELECT, is allowed here; `stepscope sql` runs anything else")


def main() -> None:
    exit_with_parent()
    request = json.load(sys.stdin)
    _set_limits(request["seconds"], request["memory_bytes"])
    try:
        reply = _answer(request)
    except (MemoryError, duckdb.OutOfMemoryException):
        os._exit(OUT_OF_MEMORY)
    except QueryError as error:
        reply = {"mistake": to_json(error.cause), "span": error.span}
    except UsageError as error:
        reply = {"error": to_json(error.message)}
    except (duckdb.Error, pa.ArrowException, ValueError, OverflowError, RecursionError) as error:
        mistake = mistake_in(request["text"], error, request["columns"])
        reply = {"mistake": to_json(mistake.cause), "span": mistake.span}
    print(json.dumps(reply), flush=True)
    os._exit(0)  # a thread of DuckDB's that frees a table while Python shuts down would abort the process


def _set_limits(seconds: float, memory_bytes: int) -> None:
    """Sets an alarm and resource limits, which hold even if the watching server is busy or gone."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(math.ceil(seconds) + 2)
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: 0}
    if sys.platform == "linux":
        # Generous, as it counts what allocators reserve and never touch. macOS does not enforce it.
        limits[resource.RLIMIT_DATA] = 2 * memory_bytes + (1 << 30)
    for which, limit in limits.items():
        if not 0 <= resource.getrlimit(which)[0] < limit:
            resource.setrlimit(which, (limit, limit))


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    connection = confined_connection(request["memory_bytes"])
    _require_plain_reading(connection, request["text"])
    for name, descriptor in request["tables"].items():
        mapped = pa.py_buffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
        connection.register(name, pa.ipc.open_stream(mapped).read_all())
    result = connection.sql(_unterminated(request["text"])).limit(request["rows"] + 1).to_arrow_table()
    table = as_table(result.slice(0, request["rows"]), is_strict=request["is_strict"])
    rows, room = [], request["result_bytes"]
    for row in zip(*table.columns.values(), strict=True):
        if (room := room - len(json.dumps(row))) < 0:
            break
        rows.append(row)
    columns = [(column.name, column.unit) for column in table.schema.columns]
    if (len(result) and not rows) or len(json.dumps(columns)) > request["result_bytes"]:
        raise UsageError(say("one row of the result is too large to show here; `stepscope sql` has no such limit"))
    return {"columns": columns, "rows": rows, "is_cut": len(rows) < len(result)}


def confined_connection(memory_bytes: int) -> duckdb.DuckDBPyConnection:
    connection = connect(**_SETTINGS, memory_limit=f"{memory_bytes}B")
    connection.execute("SET disabled_filesystems = 'LocalFileSystem'")
    connection.execute("SET lock_configuration = true")
    return connection


def _require_plain_reading(connection: duckdb.DuckDBPyConnection, text: str) -> None:
    [(serialised,)] = connection.execute("SELECT json_serialize_sql(?::VARCHAR)", [text]).fetchall()
    nodes: list[dict[str, Any]] = []  # every object in the syntax tree, innermost first
    parsed = json.loads(serialised, object_hook=lambda node: nodes.append(node) or node)  # type: ignore[func-returns-value]
    if parsed.get("error_type") == "parser":
        connection.extract_statements(text)  # its error points at the place
    if parsed["error"] or len(parsed["statements"]) != 1:
        raise QueryError(text, _ONLY_READS)
    for node in reversed(nodes):
        # An INSERT, UPDATE, DELETE or COPY inside WITH.
        if str(node.get("type")).endswith("_QUERY_NODE"):
            raise QueryError(text, _ONLY_READS)
        is_table_function = node.get("type") == "TABLE_FUNCTION"
        named = node["function"] if is_table_function else node
        name = str(named.get("function_name") or named.get("table_name")).lower()
        if name in _REFUSED_NAMES or (is_table_function and name not in _TABLE_FUNCTIONS):
            raise refusal(
                text, say("a query here reads only the traces' tables, so it cannot use {name}", name=name[:80]), name
            )


def _unterminated(text: str) -> str:
    """Without its last semicolons and what follows them, since the limit is added around it as text."""
    encoded, end = text.encode(), None
    for start, kind in reversed(duckdb.tokenize(text)):
        if encoded[start : start + 1] == b";":
            end = start
        elif kind != duckdb.token_type.comment:
            break
    return encoded[:end].decode()


if __name__ == "__main__":
    main()
