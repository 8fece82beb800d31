"""Untrusted SQL. DuckDB cannot stop or bound a single huge value, so a query gets a process that can be killed."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from typing import IO, Any

import psutil
import pyarrow as pa

from stepscope.model import units
from stepscope.model.answer import Answer, Column, Schema, Table
from stepscope.model.errors import UsageError, cause_of
from stepscope.model.message import from_json, say
from stepscope.model.subject import Subject
from stepscope.sources.cache_paths import cache_folder
from stepscope.sources.memory_bound import within_memory
from stepscope.sources.scratch import Scratch
from stepscope.sql.mistakes import QueryError
from stepscope.sql.process import OUT_OF_MEMORY
from stepscope.sql.query import COLUMNS, needs_of, table_of
from stepscope.sql.result import result_schema

_LONGEST_TEXT = 100_000
_INTERPRETER_BYTES = 200 << 20  # Python, DuckDB and Arrow before any query
_WATCH_SECONDS = 0.02
_NEEDED_TO_START = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONHOME", "PYTHONUSERBASE")
_turns = threading.BoundedSemaphore(2)


@dataclass(frozen=True)
class Limits:
    seconds: float = 10
    memory_bytes: int = 1 << 30
    rows: int = 10_000
    result_bytes: int = 16 << 20  # as JSON


def confined_query(
    subjects: Sequence[Subject], text: str, limits: Limits | None = None, *, is_strict: bool = True
) -> Answer:
    """`is_strict` is as for `as_table`."""
    limits = limits or Limits()
    if len(text) > _LONGEST_TEXT:
        raise QueryError(text, say("it is longer than {most:,} characters", most=_LONGEST_TEXT))
    if "\0" in text or text != text.encode(errors="replace").decode():
        raise QueryError(text, say("it holds a character that is not text"))
    if not _turns.acquire(timeout=limits.seconds):
        raise UsageError(say("other queries are still running; try again in a moment"))
    try:
        with ExitStack() as stack:
            schemas, with_arguments = needs_of(text)
            tables = {}
            for schema, needs_rows in schemas.items():
                tables[schema.name] = _table_files.descriptor(schema, subjects, needs_rows, with_arguments)
                stack.callback(os.close, tables[schema.name])
            reply = _run_in_child(text, tables, limits, is_strict)
    except OSError as error:
        raise UsageError(say("the query could not be started: {cause}", cause=cause_of(error))) from None
    finally:
        _turns.release()
    if "mistake" in reply:
        raise QueryError(text, from_json(reply["mistake"]), reply["span"] and tuple(reply["span"]))
    if "error" in reply:
        raise UsageError(from_json(reply["error"]))
    rows, schema = reply["rows"], result_schema(Column(name, unit, "") for name, unit in reply["columns"])
    table = Table(schema, {column.name: [row[place] for row in rows] for place, column in enumerate(schema.columns)})
    cut = say("Only the first {count} rows are here. `stepscope sql` gives them all.", count=f"{len(rows):,}")
    return Answer([table], [cut] if reply["is_cut"] else [])


class _TableFiles:
    """The latest selection's tables, in unnamed files that a query maps. They are written once for all its queries."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._selection: list[Any] = []
        self._traces: list[weakref.ref[Any]] = []
        self._files: dict[tuple[str, bool, bool], IO[bytes]] = {}

    def descriptor(self, schema: Schema, subjects: Sequence[Subject], needs_rows: bool, with_arguments: bool) -> int:
        """A new file descriptor of the table as an Arrow stream. The caller closes it."""
        # Each subject has its own copy of a trace, so it is known by a column, which the copies share.
        selection = [(id(subject.trace.events.start), subject.identity, subject.step_ranges) for subject in subjects]
        with self._lock:
            # The id of a trace that is gone may be another's by now.
            if selection != self._selection or any(trace() is None for trace in self._traces):
                while self._files:
                    self._files.popitem()[1].close()
                self._selection = selection
                self._traces = [weakref.ref(subject.trace.events.start) for subject in subjects]
            key = (schema.name, needs_rows, with_arguments)
            if key not in self._files:
                with within_memory(cache_folder()):
                    self._files[key] = _written(table_of(schema, subjects if needs_rows else [], with_arguments))
            return os.dup(self._files[key].fileno())


_table_files = _TableFiles()


def _written(table: pa.Table) -> IO[bytes]:
    file = Scratch(cache_folder()).file()
    if file is None:
        raise UsageError(
            say("the query could not be started: neither the cache nor the temporary folder can be written")
        )
    with ExitStack() as unless_written:
        unless_written.enter_context(file)
        # Buffered, since a raw write may be partial.
        with open(file.fileno(), "wb", closefd=False) as sink, pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        unless_written.pop_all()
    return file


def _run_in_child(text: str, tables: dict[str, int], limits: Limits, is_strict: bool) -> dict[str, Any]:
    """Runs the query in a child process, which is killed if it passes the limits, and returns its reply."""
    asked = {"text": text, "tables": tables, "columns": COLUMNS, "is_strict": is_strict}
    request = json.dumps(asked | asdict(limits)).encode()
    environment = {name: os.environ[name] for name in _NEEDED_TO_START if name in os.environ} | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path if path),
        "HOME": os.path.expanduser("~"),  # where Python looks for a user's own packages
        "OPENBLAS_NUM_THREADS": "1",
        "ARROW_DEFAULT_MEMORY_POOL": "system",  # the others reserve gigabytes
    }
    mapped_bytes = sum(os.fstat(descriptor).st_size for descriptor in tables.values())
    too_slow = UsageError(
        say("the query was stopped after {seconds:g} s; `stepscope sql` has no time limit", seconds=limits.seconds)
    )
    too_large = UsageError(
        say(
            "the query needs more than {size} of memory; `stepscope sql` has no such limit",
            size=units.size(limits.memory_bytes),
        )
    )
    deadline = time.monotonic() + limits.seconds
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "stepscope.sql.process"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=list(tables.values()),
        env=environment,
    ) as process:
        try:
            assert process.stdin
            with suppress(BrokenPipeError):
                process.stdin.write(request)
                process.stdin.flush()
            while True:
                with suppress(subprocess.TimeoutExpired):
                    output, stderr = process.communicate(timeout=_WATCH_SECONDS)
                    break
                if time.monotonic() > deadline:
                    raise too_slow
                if _own_bytes(process.pid, mapped_bytes) > limits.memory_bytes + _INTERPRETER_BYTES:
                    raise too_large
        finally:
            process.kill()
    if process.returncode == OUT_OF_MEMORY:
        raise too_large
    if process.returncode == -signal.SIGALRM:
        raise too_slow
    if process.returncode:
        cause = stderr.decode(errors="replace").strip().rpartition("\n")[2][:300] or say(
            "status {returncode}", returncode=process.returncode
        )
        raise UsageError(say("the query's process ended without an answer: {cause}", cause=cause))
    reply: dict[str, Any] = json.loads(output)
    return reply


def _own_bytes(pid: int, mapped_bytes: int) -> int:
    """A process's resident memory without its mapped files. Only Linux says how much of those is resident."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", mapped_bytes))
