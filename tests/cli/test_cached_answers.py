"""A repeated analysis is answered from the cache, and never after something that it depends on has changed."""

import gzip
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import termios
import threading
import zipfile
from dataclasses import dataclass, field
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from support import ROOT, Outcome, cli, kineto, training, write

import stepscope

DEMO = ROOT / "examples" / "demo.pt.trace.json.gz"
CODE = (ROOT / "examples" / "train.py").read_bytes()
PACKAGE = Path(stepscope.__file__).parent
TRACE = kineto(training())
SAME_SIZE = TRACE.replace(b'"dur": 100', b'"dur":  99')
STEPS = ("steps", "logs", "--format", "csv")


@dataclass
class Printed(Outcome):
    is_cached: bool = field(compare=False)


@pytest.fixture(scope="module")
def forking():
    command = [sys.executable, Path(__file__).with_name("forking_program.py"), DEMO]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


@pytest.fixture
def program(forking, tmp_path, monkeypatch):
    write(tmp_path / "work/logs/a.pt.trace.json", TRACE)
    monkeypatch.chdir(tmp_path / "work")

    def program(*arguments, prelude="", stdin=os.devnull, stdout=None, stderr=None, **variables):
        out, err, mark = (write(tmp_path / name, b"") for name in ("out", "err", "mark"))
        request = {"arguments": arguments, "environment": os.environ | variables, "folder": os.getcwd()}
        request |= {"streams": [stdin, stdout or out, stderr or err], "mark": mark, "prelude": prelude}
        print(json.dumps(request, default=str), file=forking.stdin, flush=True)
        return Printed(int(forking.stdout.readline()), out.read_text(), err.read_text(), not mark.read_bytes())

    return program


def repeated(program, *arguments, **settings):
    first, second = (program(*arguments, **settings) for _ in range(2))
    assert (first.status, first.err) == (0, "")
    assert (first.is_cached, second.is_cached, second) == (False, True, first)
    return second


def follows(program, change, *arguments):
    before = repeated(program, *arguments)
    change()
    after, fresh = program(*arguments), cli(*arguments, "--no-cache")
    assert (after.status, after.out, after.err) == (fresh.status, fresh.out, fresh.err)
    assert after != before


def never_kept(program, *arguments, **settings):
    first, second = (program(*arguments, **settings) for _ in range(2))
    assert (second.is_cached, second) == (False, first)
    return second


def rewrite(path, content):
    """In place, with its date put back."""
    earlier = os.stat(path)
    Path(path).write_bytes(content)
    os.utime(path, ns=(earlier.st_atime_ns, earlier.st_mtime_ns))


def relink(link, target):
    Path(link).unlink(missing_ok=True)
    os.symlink(target, link)


def test_the_first_repeat_imports_nothing_that_reads_or_draws(tmp_path):
    """The cache does not exist yet, and lies in the folder that is listed."""
    write(tmp_path / "t.json", TRACE)
    prelude = "import os, sys; os._exit = lambda _: print(*sys.modules, file=sys.stderr); import stepscope.__main__"
    command = [sys.executable, "-c", prelude, "summary", tmp_path]
    settings = {"capture_output": True, "text": True, "env": os.environ | {"STEPSCOPE_CACHE_DIR": f"{tmp_path}/cache"}}
    cold, again = (subprocess.run(command, check=True, cwd=tmp_path, **settings) for _ in range(2))
    assert again.stdout == cold.stdout == cli("summary", tmp_path, "--no-cache").out
    heavy = {"numpy", "rich", "argparse", "stepscope.engine"}
    assert (heavy & {*cold.stderr.split()}, heavy & {*again.stderr.split()}) == (heavy, set())


CHANGES = {
    "rewritten at the same size and date": lambda: rewrite("logs/a.pt.trace.json", SAME_SIZE),
    "added": lambda: write(Path("logs/b.pt.trace.json"), SAME_SIZE),
    "added in a new folder": lambda: write(Path("logs/more/b.pt.trace.json"), SAME_SIZE),
    "removed": lambda: os.unlink("logs/a.pt.trace.json"),
    "renamed": lambda: os.rename("logs/a.pt.trace.json", "logs/rank3.pt.trace.json"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_follows_the_files_of_a_folder(program, change):
    follows(program, CHANGES[change], "overview", "logs", "--format", "json")


def test_it_follows_a_glob(program):
    follows(program, CHANGES["added in a new folder"], "steps", "logs/**/*.json", "--format", "csv")


@pytest.mark.parametrize("path", ["latest", "latest/a.pt.trace.json"])
def test_it_follows_a_link(program, path):
    write(Path("other/a.pt.trace.json"), SAME_SIZE)
    relink("latest", "logs")
    follows(program, lambda: relink("latest", "other"), "steps", path, "--format", "csv")


def test_it_follows_a_name_that_becomes_a_path(program):
    follows(program, lambda: write(Path("x=logs/a.json"), SAME_SIZE), "steps", "x=logs", "--format", "csv")


def test_it_follows_an_archive(program):
    def pack(content):
        with zipfile.ZipFile("logs.zip", "w") as archive:
            archive.writestr("a.pt.trace.json", content)

    pack(TRACE)
    follows(program, lambda: pack(SAME_SIZE), "steps", "logs.zip", "--format", "csv")


def test_it_follows_a_log_that_grows(program):
    shutil.copytree(ROOT / "tests/fixtures/watched/v1/logs", "watched")
    whole = (log := Path("watched/rank0.attempt0.part0.steps")).read_bytes()
    log.write_bytes(whole[: len(whole) // 2])
    follows(program, lambda: log.write_bytes(whole), "history", "watched", "--format", "json")


def test_it_follows_a_sidecar_that_appears(program):
    write(Path("npu/trace_view.json"), json.dumps([each | {"name": "AscendCL@x"} for each in training()]).encode())
    repeated(program, *(arguments := ("overview", "npu/trace_view.json", "--format", "json")))
    write(Path("npu/profiler_info_3.json"), b'{"rank_id": 3}')
    assert not program(*arguments).is_cached


def test_it_follows_a_model_config(program):
    config = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    path = write(Path("model/config.json"), json.dumps(config | {"vocab_size": 99, "hidden_act": "silu"}).encode())
    follows(program, lambda: rewrite(path, b"[]"), "efficiency", "logs", "--model-config", "model")


def test_it_follows_the_source_that_it_quotes(program):
    path = Path("deep/examples/train.py")
    assert "np.median" not in repeated(program, "summary", DEMO).out
    write(path, CODE)
    assert "in every epoch" in repeated(program, "summary", DEMO).out
    rewrite(path, CODE.replace(b"in every epoch", b"in other words"))
    assert "in other words" in program("summary", DEMO).out


def test_a_rewrite_that_leaves_every_date_is_seen(program):
    """As on a file system whose clock is coarse."""
    prelude = "from stepscope.sources import dependencies; dependencies._stamp = lambda status: status.st_size"
    before = repeated(program, *STEPS, prelude=prelude)
    rewrite("logs/a.pt.trace.json", SAME_SIZE)
    assert program(*STEPS, prelude=prelude) != before


def test_it_follows_flags_variables_and_the_working_directory(program):
    usual = repeated(program, "summary", "logs")
    assert program("summary", "logs", UNRELATED="1").is_cached
    assert program("summary", "logs", "--steps", "1") != usual
    for variables in ({"STEPSCOPE_LANG": "zh"}, {"FORCE_COLOR": "1", "TERM": "xterm"}, {"STEPSCOPE_MAX_BYTES": "9"}):
        assert program("summary", "logs", **variables) != usual
        assert program("summary", "logs") == usual
    assert program("summary", "logs", prelude="sys.stdout.reconfigure(encoding='ascii')") != usual
    os.chdir(write(Path("elsewhere/logs/a.pt.trace.json"), SAME_SIZE).parents[1])
    assert program("summary", "logs") != usual


def test_a_terminal_gets_its_own_answer_for_each_width_despite_the_progress_bar(program):
    reading, writing = pty.openpty()
    settings = {"stdout": os.ttyname(writing), "stderr": os.ttyname(writing), "TERM": "xterm"}
    settings["prelude"] = "from stepscope.cli import progress; progress._DELAY_S = 0"
    program("steps", "logs")
    were_cached = []
    for width in (100, 100, 60):
        termios.tcsetwinsize(writing, (24, width))
        were_cached.append(program("steps", "logs", **settings).is_cached)
        assert (b"Reading" in os.read(reading, 1 << 16)) != were_cached[-1]
    assert were_cached == [False, True, False]
    os.close(reading)
    os.close(writing)


def test_the_exit_status_is_kept(program):
    write(Path("cut.json"), TRACE[:-400])
    first, second = (program("health", "cut.json", "--strict") for _ in range(2))
    assert (second.status, second.is_cached, second) == (1, True, first)


def test_failures_and_warnings_are_not_kept(program):
    assert never_kept(program, "steps", "absent").status == 2
    write(Path("logs/b.pt.trace.json"), b"")
    assert "warning" in never_kept(program, *STEPS).err


def test_streams_and_remote_files_are_not_kept(program):
    assert never_kept(program, "steps", "/dev/stdin", stdin="logs/a.pt.trace.json").status == 0
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/logs/a.pt.trace.json"
        assert never_kept(program, "steps", url).status == 0
        server.shutdown()


def test_nothing_is_kept_while_a_plug_in_is_installed(program):
    prelude = "sys.path.append('site')"
    os.mkdir("site")
    repeated(program, *STEPS, prelude=prelude)
    write(Path("site/mine-1.dist-info/entry_points.txt"), b"[stepscope.plugins]\n")
    never_kept(program, *STEPS, prelude=prelude)


def test_it_follows_code(program, cache_folder):
    prelude = """
from stepscope.sources import dependencies
dependencies._START_UP_NS = 0
sys.path.append('site'); sys.dont_write_bytecode = True
import library
"""
    library = write(Path("site/library.py"), b"a = 1")
    repeated(program, *STEPS, prelude=prelude)
    rewrite(library, b"a = 2")
    assert not program(*STEPS, prelude=prelude).is_cached
    # Nor is it kept if the code is newer than the process, which may have run the older.
    never_kept(program, "steps", "logs", prelude=prelude + "dependencies._START_UP_NS = 10**10")
    kept = b"".join(path.read_bytes() for path in cache_folder.iterdir())
    assert all(os.fsencode(path) in kept for path in (*PACKAGE.rglob("*.py"), stepscope._native.__file__))


@pytest.mark.parametrize(
    "expression",
    [
        "__import__('pathlib').Path('new/x').is_file()",
        "os.path.lexists('new/x')",
        "os.access('new/x', os.R_OK)",
        "os.listdir('new')",
        "__import__('glob').glob('new/*')",
        "open('setting').read()",
    ],
)
def test_a_new_way_of_reading_is_recorded_unasked(program, expression):
    os.mkdir("new")
    write(Path("setting"), b"1")
    before = repeated(program, *STEPS, prelude=(prelude := f"def meanwhile(): print({expression})"))
    write(Path("setting" if "setting" in expression else "new/x"), b"2")
    assert program(*STEPS, prelude=prelude) != before


@pytest.mark.parametrize(
    "statement",
    [
        "os.system('')",
        "__import__('socket').socket().close()",
        "import _multiprocessing",
        "import psutil",
        "dict(os.environ)",
        "open('output', 'w').close()",
        "open(os.devnull).close()",
        "print('x' * (4 << 20))",
    ],
)
def test_what_cannot_be_watched_or_repeated_is_not_kept(program, cache_folder, statement):
    assert program(*STEPS, prelude=f"def meanwhile(): {statement}").status == 0
    assert len(os.listdir(cache_folder)) == 1  # the tables


def test_a_change_during_the_command_is_not_missed(program):
    """The file changes after it was read, by means that the recorder does not see."""
    prelude = f"""
file = open('logs/a.pt.trace.json', 'r+b', buffering=0)
def meanwhile(): file.write({SAME_SIZE!r})
"""
    assert program(*STEPS, prelude=prelude).out != program(*STEPS).out == cli(*STEPS, "--no-cache").out


def test_it_can_be_turned_off_or_cleared(program, cache_folder):
    never_kept(program, *STEPS, "--no-cache")
    assert not os.listdir(cache_folder)
    repeated(program, *STEPS)
    assert not program(*STEPS, STEPSCOPE_CACHE_ANSWERS="0").is_cached
    shutil.rmtree(cache_folder)
    never_kept(program, *STEPS, STEPSCOPE_CACHE_BYTES="1K")
    assert never_kept(program, *STEPS, STEPSCOPE_CACHE_DIR="logs/a.pt.trace.json/cache").status == 0


def test_a_spoiled_entry_is_replaced(program, cache_folder):
    usual = repeated(program, *STEPS)
    [entry] = (path for path in cache_folder.iterdir() if path.read_bytes().endswith(usual.out.encode()))
    for spoiled in (entry.read_bytes()[:-1] + b"9", entry.read_bytes()[:500], gzip.compress(b"")):
        entry.write_bytes(spoiled)
        assert repeated(program, *STEPS) == usual


def test_a_full_disk_is_told_for_a_cached_answer(program):
    repeated(program, *STEPS)
    full = program(*STEPS, stdout="/dev/full")
    assert (full.is_cached, full.status, "no space left" in full.err) == (True, 2, True)


# The recorder cannot see the clock, chance, standard input, the machine, or what a directory entry says of its file.
UNSEEN = re.compile(
    r"\b(time\.(time|localtime|strftime|monotonic|perf_counter)|datetime\.(now|utcnow)|date\.today|entry\.stat\("
    r"|(random|uuid|platform)\.\w|sys\.stdin|os\.(urandom|uname|getpid|getlogin|environb|getenvb)"
    r"|from (time|random|uuid|platform) import|from os import .*(stat|access|readlink))"
)
NEVER_ANSWERS = ("capture", "web", "mcp", "sql", "testing", "cli/attach", "cli/record")
HARMLESS = {
    "cli/cached_answers.py",
    "cli/progress.py",
    "engine/dask_executor.py",
    "sources/cache.py",
    "sources/dependencies.py",
    "sources/temporary.py",
}


def test_no_analysis_consults_what_the_recorder_cannot_see():
    """Add a file to `HARMLESS` only if what it consults cannot change what an analysis prints."""
    users = {path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py") if UNSEEN.search(path.read_text())}
    assert {name for name in users if not name.startswith(NEVER_ANSWERS)} == HARMLESS
