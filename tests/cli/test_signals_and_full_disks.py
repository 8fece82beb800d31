"""Signals, full disks and closed pipes. Each process says when it has reached a moment, and stays there."""

import ast
import gzip
import json
import mmap
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM

import bombs
import psutil
import pytest
import support
from support import write

import stepscope
from stepscope.sources import atomic, temporary

PATIENCE_S = 120
# `stay` is native code that holds the GIL and never looks for a signal.
PRELUDE = """
import itertools, os, sys
def stay(*_, **__):
    os.write(1, b"there\\n")
    sum(itertools.repeat(0))
"""
PROGRAM = "from stepscope.cli.main import run; run()"
NO_UNNAMED_FILES = "vars(os).pop('O_TMPFILE', None)"  # as on NFS, or macOS
ENDLESS_QUERY = "select sum(hash(a.range + b.range)) from range(10000000) a, range(10000000) b"
WRITERS = {
    "chrome": ["export", "t.json", "-o", "out/old.json.gz"],
    "folded": ["export", "t.json", "-o", "out/old.folded"],
    "new parquet": ["export", "t.json", "-o", "out/new.parquet"],
    "old parquet": ["export", "t.json", "-o", "out/old.parquet"],
    "repair": ["repair", "t.json", "-o", "out/new.json"],
    "html": ["report", "t.json", "-o", "out/old.html"],
    "xlsx": ["report", "t.json", "-o", "out/old.xlsx"],
    "diff": ["diff", "t.json", "t.json", "-o", "out/new.html"],
    "junit": ["check", "t.json", "--budget", "budget.toml", "--junit", "out/old.xml"],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Holds everything that a command may write to."""
    write(tmp_path / "t.json", support.training())
    write(tmp_path / "budget.toml", b'version = 1\n[step_time]\nmax = "1 ms"\n')
    for name in ("json.gz", "folded", "parquet/events.parquet", "parquet/steps.parquet", "html", "xlsx", "xml"):
        write(tmp_path / "out" / f"old.{name}", b"an earlier output")
    for variable in ("TMPDIR", "STEPSCOPE_CACHE_DIR"):
        (tmp_path / variable).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / variable))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def swept(folder):
    """The contents once every folder has had a temporary file made in it."""
    temporary._sweep_once.cache_clear()
    for each in [folder, *folder.rglob("*/")]:
        with temporary.temporary_path(str(each)):
            pass
    return contents(folder)


@contextmanager
def started(setup, *arguments, program=PROGRAM, **streams):
    # The tests themselves may have been started with these signals ignored.
    signals = "import signal; signal.signal(2, signal.default_int_handler); signal.signal(1, signal.SIG_DFL)"
    command = [sys.executable, "-c", "\n".join([PRELUDE, signals, setup, program]), *arguments]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    with subprocess.Popen(command, process_group=0, **streams) as process:
        (guard := threading.Timer(PATIENCE_S, process.kill)).start()
        try:
            yield process
        finally:
            guard.cancel()
            process.kill()


def finished(setup, *arguments, **streams):
    with started(setup, *arguments, **streams) as process:
        out, err = process.communicate()
    return process.returncode, out, err


def end(process, number, *, said=b""):
    """Signals the whole job, as a terminal does. Standard error closes when the last process that shares it ends."""
    os.killpg(process.pid, number)
    assert process.wait() == (130 if number == SIGINT else -number)
    assert process.communicate(timeout=PATIENCE_S)[1] == said


def await_moment(process):
    assert b"there\n" in iter(process.stdout.readline, b""), process.stderr.read().decode()


@pytest.mark.parametrize("module", ["argparse", "numpy"])
def test_ctrl_c_during_imports(module):
    setup = f"sys.addaudithook(lambda event, details: event == 'import' and details[0] == {module!r} and stay())"
    with started(setup, "summary", "t.json") as process:
        await_moment(process)
        end(process, SIGINT)


MOMENTS = {
    "the cache writer": ("import stepscope.sources.cache as m; m.write_traces = stay", ["summary", "t.json"]),
    "a thread": ("import stepscope.derive.pipeline as m; m.derive = stay", ["summary", "[tu].json"]),
    "a remote read": (
        "import fsspec; m = fsspec.filesystem('memory'); m.pipe('/t.json', b'[]'); type(m)._open = stay",
        ["summary", "memory://t.json"],
    ),
    "a copy of a database": ("import sqlite3; sqlite3.connect = stay", ["summary", "job.sqlite.gz"]),
    "a query that has spilled": (
        "import stepscope.sql.query as m; m.connect = lambda temp_directory, **_: stay(os.mkdir(temp_directory))",
        ["sql", "t.json", "select 1", "--no-cache"],
    ),
}


@pytest.mark.parametrize(
    ("moment", "number"),
    [
        *((moment, SIGINT) for moment in MOMENTS),
        ("the cache writer", SIGKILL),
        ("a copy of a database", SIGKILL),
        ("a query that has spilled", SIGHUP),
    ],
)
def test_a_signal_at_work_leaves_only_what_is_swept(folder, moment, number):
    write(folder / "job.sqlite.gz", gzip.compress(bombs.database()))
    write(folder / "u.json", support.training(2))
    before, (setup, arguments) = contents(folder), MOMENTS[moment]
    with started(f"{NO_UNNAMED_FILES}; {setup}", *arguments) as process:
        await_moment(process)
        end(process, number)
    assert swept(folder) == before


@pytest.mark.parametrize(
    ("writer", "number", "setup"),
    [
        *((writer, SIGKILL, "") for writer in WRITERS),
        ("chrome", SIGINT, NO_UNNAMED_FILES),
        ("new parquet", SIGKILL, NO_UNNAMED_FILES),
        ("old parquet", SIGTERM, NO_UNNAMED_FILES),
        ("xlsx", SIGINT, ""),
    ],
)
def test_a_signal_while_writing_leaves_the_earlier_output_and_nothing_else(folder, writer, number, setup):
    before = contents(folder)
    last_moment = "import shutil; os.fsync = shutil.copyfileobj = stay"
    with started(f"{last_moment}\n{setup}", *WRITERS[writer], *["--no-cache"] * (writer != "repair")) as process:
        await_moment(process)
        end(process, number)
    has_named_files = bool(setup) or writer == "xlsx" or sys.platform != "linux"
    assert (contents(folder) != before) == has_named_files
    assert swept(folder) == before


def test_a_signal_between_two_tables_waits_for_the_last(folder):
    setup = """
def replace(*paths, real=os.replace):
    real(*paths)
    os.replace = real
    signal.raise_signal(signal.SIGINT)
os.replace = replace
"""
    assert finished(setup, *WRITERS["old parquet"], "--no-cache") == (130, b"", b"")
    tables = contents(folder / "out" / "old.parquet")
    assert len(tables) > 2
    assert all(path.suffix == ".parquet" and data.endswith(b"PAR1") for path, data in tables.items())


def test_a_signal_that_was_ignored_stays_ignored():
    ignore = "signal.signal(1, signal.SIG_IGN); signal.signal(2, signal.SIG_IGN)"
    setup = f"{ignore}; os.fsync = lambda _: (signal.raise_signal(1), signal.raise_signal(2))"
    assert finished(setup, *WRITERS["repair"])[0] == 0


@pytest.mark.parametrize("number", [SIGINT, SIGKILL])
def test_busy_workers_end_with_their_parent(folder, number):
    write(folder / "lib" / "busy.py", b"import os, time\ndef work(_):\n os.write(2, b'.')\n time.sleep(600)")
    setup = """
sys.path.append("lib")
import busy, stepscope.engine.process_executor as p, stepscope.cli.commands as c
p.core_count = lambda: 2
c.execute = lambda _: list(p.ProcessExecutor().map(busy.work, [1, 2]))
"""
    with started(setup, "ls", ".", bufsize=0) as process:
        assert process.stderr.read(1) + process.stderr.read(1) == b".."
        if number == SIGKILL:  # the parent alone, so that the workers have to notice
            process.kill()
            assert process.communicate(timeout=PATIENCE_S)[1] == b""
        else:
            end(process, number)


def test_ctrl_c_while_workers_start(folder, monkeypatch):
    stall = b"import os, sys, time\nif '--pipe' in sys.orig_argv:\n os.write(2, b'.')\n time.sleep(1)"
    write(folder / "lib" / "sitecustomize.py", stall)
    monkeypatch.setenv("PYTHONPATH", str(folder / "lib"))
    setup = """
import time, stepscope.engine.process_executor as p, stepscope.cli.commands as c
p.core_count = lambda: 2
c.execute = lambda _: list(p.ProcessExecutor().map(time.sleep, [600, 600]))
"""
    with started(setup, "ls", ".", bufsize=0) as process:
        assert process.stderr.read(1) + process.stderr.read(1) == b".."
        end(process, SIGINT)


def test_a_confined_query_ends_with_its_server():
    program = f"""
import stepscope, stepscope.sql.confined as m
m._own_bytes = stay
m.confined_query(stepscope.load("t.json")._traces.subjects(), {ENDLESS_QUERY!r}, m.Limits(seconds=600))
"""
    with started("", program=program) as process:
        await_moment(process)
        [query] = psutil.Process(process.pid).children()
        process.kill()
    for _ in range(PATIENCE_S * 10):
        try:
            # Where nothing adopts orphans, it stays a zombie.
            if query.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([query], 0.1)[1]:
                return
        except psutil.NoSuchProcess:
            return
    query.kill()
    pytest.fail("the query's process was left running")


def test_ctrl_c_stops_a_server_with_a_request_under_way():
    setup = """
import socket, threading, stepscope.web.server as s, stepscope.web.workspace as w
w.Workspace.traces = stay
def run(self, real=s.Server.run):
    self.client = socket.create_connection(("127.0.0.1", self.port))
    self.client.sendall(b"GET /api/view?page=summary HTTP/1.1\\r\\nHost: 127.0.0.1\\r\\n\\r\\n")
    real(self)
s.Server.run = run
"""
    with started(setup, "serve", "t.json", "--port", "0") as process:
        await_moment(process)
        end(process, SIGINT, said=b"Press Ctrl-C to stop.\n")


def test_ctrl_c_while_a_scheduler_does_not_answer():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE_S)
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with started("", "summary", "t.json", "--scheduler", address) as process, silent.accept()[0]:
            end(process, SIGINT)


def test_the_library_raises_keyboard_interrupt_from_a_query():
    program = f"""
import duckdb, stepscope, stepscope.sql.query as m
def connect(real=m.connect, **settings):
    (connection := real(**settings)).create_function("announce", announce, [], "BIGINT", side_effects=True)
    return connection
def announce():
    return os.write(1, b"there\\n")
m.connect, run = connect, stepscope.load("t.json")
try:
    run.sql({ENDLESS_QUERY + " where a.range > (select announce())"!r})
except KeyboardInterrupt:
    print(run.sql("select 7 as n").rows())
"""
    with started("", program=program) as process:
        await_moment(process)
        process.send_signal(SIGINT)
        assert process.communicate() == (b"[{'n': 7}]\n", b"")


def test_the_library_raises_keyboard_interrupt_from_a_database(folder, monkeypatch):
    from stepscope.formats import sqlite as database

    def interrupted(self):
        raise KeyboardInterrupt

    def rows(self, *_, **__):
        self._connection.set_progress_handler(lambda: interrupted(self), 1)
        return self._connection.execute("select * from StringIds").fetchall()

    monkeypatch.setattr(database.Database, "rows", rows)
    with pytest.raises(KeyboardInterrupt):
        stepscope.load(write(folder / "job.sqlite", bombs.database()), cache=False)


def test_the_library_stops_its_threads(folder, monkeypatch):
    from stepscope.sources.content import Content

    reading, readers, is_over = threading.Barrier(2), [], threading.Event()

    def endless(self):
        yield bombs.OPENING + bombs.EVENT + b" " * bombs.MB
        readers.append(threading.current_thread())
        if reading.wait(PATIENCE_S):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        while not is_over.is_set():
            yield b" "

    write(folder / "u.json", support.training(2))
    monkeypatch.setenv("STEPSCOPE_CORES", "2")
    monkeypatch.setattr(Content, "_file_chunks", endless)
    monkeypatch.setattr(Content, "chunks_or_ranges", Content.chunks_read_ahead)
    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            stepscope.load("t.json", "u.json", cache=False)
        for thread in readers:
            thread.join(PATIENCE_S)
        assert [thread.is_alive() for thread in readers] == [False, False]
    finally:
        is_over.set()
        signal.signal(signal.SIGUSR1, earlier)


def test_a_large_output_reaches_the_disk_in_pieces(folder, monkeypatch):
    synced = []

    class Piece(mmap.mmap):
        def flush(self):
            synced.append(self[0])

    monkeypatch.setattr(atomic, "_SYNCED_AT_ONCE", size := mmap.ALLOCATIONGRANULARITY)
    monkeypatch.setattr(mmap, "mmap", Piece)
    with atomic.replacing("large") as file:
        file.write(data := b"\1" * size + b"\2" * size + b"\3")
    assert (synced, (folder / "large").read_bytes()) == ([1, 2], data)


FULL_DISK = """
import resource, json
from support import cli
outcomes = []
for arguments in json.loads(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_FSIZE, (40, resource.RLIM_INFINITY))
    outcomes.append(cli(*arguments))
print(*((each.status, each.err) for each in outcomes), sep="\\n")
"""


def test_a_full_disk_fails_each_output_cleanly_and_only_slows_the_cache(folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(support.ROOT / "tests"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    before, commands = contents(folder), [["summary", "t.json"], *WRITERS.values()]
    status, out, err = finished(NO_UNNAMED_FILES, json.dumps(commands), program=FULL_DISK)
    assert (status, err) == (0, b"")
    summary, *others = map(ast.literal_eval, out.decode().splitlines())
    assert summary == (0, "")
    for arguments, (status, said) in zip(WRITERS.values(), others, strict=True):
        if arguments[-1].endswith(".xlsx"):  # its rows go to the temporary folder first
            assert (status, "this temporary folder: file too large" in said) == (2, True)
            continue
        assert (status, said.replace("cannot write it: ", "")) == (2, f"stepscope: {arguments[-1]}: file too large\n")
    assert contents(folder) == before


@contextmanager
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        yield pipe


PRINTERS = [
    ["summary", "t.json"],
    ["steps", "t.json", "--format", "csv"],
    ["steps", "t.json", "--format", "json"],
    ["diff", "t.json", "t.json", "--format", "markdown"],
    ["serve", "t.json", "--port", "0"],
    ["record", "--dry-run", "t.json"],
    ["--help"],
]


@pytest.mark.parametrize("arguments", PRINTERS, ids=" ".join)
def test_a_closed_pipe_is_silent(monkeypatch, arguments):
    monkeypatch.setenv("FORCE_COLOR", "1")  # then rich writes, and has ideas of its own about closed pipes
    with closed_pipe() as pipe:
        assert finished("", *arguments, stdout=pipe) == (141, None, b"")


def test_the_cache_is_filled_though_the_pipe_closes(folder):
    slow = """
import threading, stepscope.sources.cache as m
is_awaited, write, flush = threading.Event(), m.write_traces, m.Cache.flush
m.write_traces = lambda *arguments: (is_awaited.wait(), write(*arguments))
m.Cache.flush = lambda self: (is_awaited.set(), flush(self))
"""
    with closed_pipe() as pipe:
        assert finished(slow, "steps", "t.json", stdout=pipe)[0] == 141
    assert len(os.listdir(folder / "STEPSCOPE_CACHE_DIR")) == 1


@pytest.mark.parametrize(
    ("redirection", "path", "status"),
    [(">&-", "t.json", 0), ("<&- >&- 2>&-", "t.json", 0), ("2>&-", "absent", 2), ("2>/dev/full", "absent", 2)],
)
def test_streams_that_are_closed_from_the_start(redirection, path, status):
    command = ["sh", "-c", f'"$0" -m stepscope steps {path} {redirection}', sys.executable]
    done = subprocess.run(command, capture_output=True, timeout=PATIENCE_S)
    assert (done.returncode, done.stdout, done.stderr) == (status, b"", b"")


def test_a_warning_that_cannot_be_given_does_not_withhold_the_result(folder):
    write(folder / "bad.pt.trace.json", b"\x1f\x8b")
    with closed_pipe() as pipe:
        status, out, _ = finished("", "steps", "*.json", "--format", "json", stderr=pipe)
    assert status == 0
    assert "bad.pt.trace.json" in str(support.strict_json(out))


@pytest.mark.parametrize("arguments", [PRINTERS[0], PRINTERS[1], PRINTERS[-1]], ids=" ".join)
def test_a_result_that_does_not_fit_is_an_error_even_unbuffered(folder, monkeypatch, arguments):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    with open(folder / "result", "wb") as file:
        outcome = finished("import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (40, 40))", *arguments, stdout=file)
    assert outcome == (2, None, b"stepscope: cannot write the result: file too large\n")
