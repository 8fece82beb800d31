"""How the CPU time of every command grows on awkward inputs, from a tenth of a size to that size.

    python bench/awkward.py [--scale 1] [--shapes 'deep-*' ...] [--commands summary 'web-*' ...]

Linear growth is 10-fold. Each run is a fork of a process that has already imported stepscope, so start-up does not
flatter the ratios. Only `cold` reads the file; the others find it in the cache, as they would after a first command.
"""

import argparse
import gc
import json
import os
import pkgutil
import resource
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from http.client import HTTPConnection
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from urllib.parse import urlencode

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from awkward_inputs import INPUTS
from awkward_shapes import SHAPES, write_shape
from measure import WORK

import stepscope
from stepscope.cli.main import main
from stepscope.engine.discovery import discover, named_roots
from stepscope.engine.registry import ANALYSES
from stepscope.model.inputs import MEMORY_SNAPSHOT, TIMELINE, Input
from stepscope.web.server import Server

_BUDGET = """version = 1
step_time = {max = "40 ms"}
calls = [{operator = "aten::mm", max = 4}]
forbidden_findings = {codes = ["host-bound"]}
forbidden_events = {patterns = ["*gemm*", "lib::*"]}
"""
_QUERY = "select kind, name, count(*), sum(duration_ns), max(args) from events group by all order by 4 desc limit 10"
_LEAST_SIZE = 1_500  # deeper than Python's stack
_LEAST_SHARE = 0.05  # of the full size of the other inputs
_CONFIG = {"n_embd": 768, "n_layer": 3, "n_head": 12, "vocab_size": 50257}
_OF_MANY_RECORDINGS = ("runs-of-", "watch-attempts")  # more than one page holds
_OF_TIMELINES = ("export", "repair", "check", "web-timeline", "web-flame")
_SUPERLINEAR, _NOISE_SECONDS = 20, 0.5

Task = Callable[[Path], None]


def _command(*words: str, may_refuse: bool = False) -> Task:
    def task(trace: Path) -> None:
        gc.disable()  # as the program does
        arguments = [word.format(trace=trace, out=trace.with_name("out") / "file") for word in words]
        if main([arguments[0], str(trace), *arguments[1:]]) > 1 and not may_refuse:
            raise SystemExit(2)

    return task


def _served(visit: Callable[[Callable[..., bytes]], object]) -> Task:
    def task(trace: Path) -> None:
        server = Server(named_roots(trace))
        threading.Thread(target=server.run, daemon=True).start()
        server.workspace.has_looked.wait()
        server.workspace.catalog.wait(None)
        connection = HTTPConnection("127.0.0.1", server.port)

        def get(path: str, **query: object) -> bytes:
            connection.request("GET", f"/api/{path}?{urlencode(query)}")
            body = (response := connection.getresponse()).read()
            if response.status != 200:
                raise RuntimeError(body.decode())
            sys.stdout.buffer.write(body)
            return body

        visit(get)

    return task


def _timeline(get: Callable[..., bytes]) -> None:
    get = partial(get, trace=json.loads(get("timeline/traces"))[0]["key"])
    get("timeline/layout")
    window = {"from": 0, "buckets": 1000, "bucket": 10**7}
    get("timeline/activity", **window)
    get("timeline/viewport", rows="0,1", **window)
    get("timeline/totals", **{"from": 0, "to": 10**12})
    get("timeline/search", find="m")
    get("timeline/details", id=1)


def _flame(get: Callable[..., bytes]) -> None:
    for side in ("host", "device"):
        get("flame", time=side, search="m")


def _pages(pages: list[str], get: Callable[..., bytes]) -> None:
    for page in pages:
        get("view", page=page)


COMMANDS: dict[str, Task] = {
    "cold": _command("summary"),
    **{name: _command(name) for name in ANALYSES},
    "whatif": _command("whatif", "--scale", "*tep#*=0.5", "--without", "syncs", may_refuse=True),
    "whatif-ranks": _command("whatif", "--without", "stragglers", "--bandwidth", "2", may_refuse=True),
    "whatif-microbatches": _command("whatif", "--microbatches", "8", may_refuse=True),
    "efficiency-config": _command(
        "efficiency", "--model-config={trace}.config", "--peak-tflops=1", "--batch-size=1", "--sequence-length=9"
    ),
    "memory-without": _command("memory", "--without", "train.py:2", may_refuse=True),
    **{f"ops-{by}": _command("ops", "--by", by) for by in ("shapes", "stack")},
    **{f"kernels-{by}": _command("kernels", "--by", by) for by in ("operator", "launch")},
    "sql": _command("sql", _QUERY),
    "ls": _command("ls"),
    "find": _command("find", "--contains", "gemm"),
    "check": _command("check", "--budget", "{trace}.toml"),
    "diff": _command("diff", "{trace}"),
    "repair": _command("repair", "--output", "{out}.json", may_refuse=True),
    **{f"export-{form}": _command("export", "-o", "{out}." + form) for form in ("json", "folded", "parquet")},
    **{f"report-{form}": _command("report", "-o", "{out}." + form) for form in ("html", "xlsx")},
    "web-verdict": _served(partial(_pages, ["summary"])),
    "web-pages": _served(partial(_pages, [page for page in ANALYSES if page != "summary"])),
    "web-timeline": _served(_timeline),
    "web-flame": _served(_flame),
}


@dataclass
class Outcome:
    seconds: float
    peak_bytes: int
    lines: int
    written_bytes: int
    failure: str | None


def run(task: Task, trace: Path, timeout: int) -> Outcome:
    out = trace.with_name("out")
    out.mkdir()
    sys.stdout.flush()
    if not (child := os.fork()):
        status = 1
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_CPU, (timeout, timeout + 1))
            signal.alarm(5 * timeout)
            os.environ["STEPSCOPE_CACHE_DIR"] = str(trace.with_name("cache"))
            if trace.is_dir():  # only the larger size would pay for starting worker processes
                os.environ["STEPSCOPE_CORES"] = "1"
            for number, name in ((1, "stdout"), (2, "stderr")):
                os.dup2(os.open(out / name, os.O_WRONLY | os.O_CREAT), number)
            task(trace)
            status = 0
        except Exception:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)
    _, status, usage = os.wait4(child, 0)
    failure = ((out / "stderr").read_text().strip().splitlines() or ["failed"])[-1][:100] if status else None
    if os.WIFSIGNALED(status):
        failure = "timed out" if os.WTERMSIG(status) in (signal.SIGXCPU, signal.SIGALRM) else "killed"
    lines, written = (out / "stdout").read_bytes().count(b"\n"), sum(each.stat().st_size for each in out.rglob("*"))
    shutil.rmtree(out)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Outcome(usage.ru_utime + usage.ru_stime, peak, lines, written, failure)


def measure_shape(shape: str, size: int, commands: list[str], timeout: int) -> dict[str, Outcome]:
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        if shape in SHAPES:
            trace = write_shape(Path(folder) / "trace.json", shape, size)
        else:
            (trace := Path(folder) / "run").mkdir()
            INPUTS[shape][1](trace, size)
        Path(f"{trace}.toml").write_text(_BUDGET)
        Path(f"{trace}.config").write_text(json.dumps(_CONFIG))
        kind = next((each.input for each in discover(named_roots(trace), None).files if each.probe), TIMELINE)
        names = [name for name in dict.fromkeys(["cold", *commands]) if _takes(name, kind)]
        if shape.startswith(_OF_MANY_RECORDINGS):
            names = [name for name in names if name != "report-html"]
        return {name: run(COMMANDS[name], trace, timeout) for name in names}


def _takes(name: str, kind: Input) -> bool:
    if analysis := ANALYSES.get(name.partition("-")[0]):
        return analysis.takes(kind)
    if name == "diff":
        return kind in (TIMELINE, MEMORY_SNAPSHOT)
    return kind == TIMELINE or not name.startswith(_OF_TIMELINES)


def report(shape: str, size: int, small: dict[str, Outcome], large: dict[str, Outcome], shown: int) -> list[str]:
    """Prints the slowest commands, and every one that is at fault. Returns the names of those."""
    faults = []
    for place, (name, outcome) in enumerate(sorted(large.items(), key=lambda each: -each[1].seconds)):
        growth = outcome.seconds / small[name].seconds
        is_superlinear = growth > _SUPERLINEAR and outcome.seconds > _NOISE_SECONDS
        fault = outcome.failure or small[name].failure or ("superlinear" if is_superlinear else "")
        faults += [f"{shape} {name}"] * bool(fault)
        if fault or place < shown or name == "cold":
            print(
                f"{shape:31}{size:10,} {name:20}{outcome.seconds:8.2f}{growth:7.1f}x{outcome.peak_bytes / 1e6:9.0f}"
                f"{outcome.written_bytes / 1e6:9.1f}{outcome.lines:7}  {fault}"
            )
    return faults


def _warm_up() -> None:
    """Imports everything but DuckDB, whose threads would not survive a fork, and compiles patterns and templates."""
    for module in pkgutil.walk_packages(stepscope.__path__, "stepscope."):
        if not any(word in module.name for word in ("sql", "capture", "testing", "__main__", "queries")):
            with suppress(ImportError):
                import_module(module.name)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        trace = write_shape(Path(folder) / "trace.json", "collectives", 10)
        stepscope.load(trace, cache=False).report(Path(folder) / "report.html")
    gc.freeze()


def _matching(names: Iterable[str], patterns: list[str]) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["*"], help=f"globs for {', '.join(SHAPES | INPUTS)}")
    parser.add_argument("--commands", nargs="+", default=["*"], help=f"globs for {', '.join(COMMANDS)}")
    parser.add_argument("--scale", type=float, default=0.01, help="of the full sizes, such as a million names")
    parser.add_argument("--timeout", type=int, default=120, help="CPU seconds for one run")
    parser.add_argument("--top", type=int, default=3, help="how many of each shape's slowest commands to print")
    parser.add_argument("--jobs", type=int, default=2, help="how many traces to work on at once")
    options = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    _warm_up()
    chosen, faults = _matching(COMMANDS, options.commands), []
    print(f"{'shape':31}{'size':>10} {'command':20}{'CPU s':>8}{'growth':>8}{'peak MB':>9}{'out MB':>9}{'lines':>7}")
    sys.stdout.flush()
    sizes = {
        name: max(round(SHAPES[name][0] * options.scale), _LEAST_SIZE) for name in _matching(SHAPES, options.shapes)
    }
    share = max(options.scale, _LEAST_SHARE)
    sizes |= {name: max(round(INPUTS[name][0] * share), 20) for name in _matching(INPUTS, options.shapes)}
    with ProcessPoolExecutor(options.jobs, get_context("fork")) as pool:
        pairs = [
            [pool.submit(measure_shape, shape, each, chosen, options.timeout) for each in (size // 10, size)]
            for shape, size in sizes.items()
        ]
        for (shape, size), (small, large) in zip(sizes.items(), pairs, strict=True):
            faults += report(shape, size, small.result(), large.result(), options.top)
    print(f"failed or grew over {_SUPERLINEAR}-fold: {', '.join(faults) or 'none'}")
    sys.exit(bool(faults))
