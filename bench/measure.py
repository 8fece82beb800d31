"""Times whole processes, and prints the results as ratios."""

import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

WORK = Path(__file__).resolve().parents[1] / "build" / "bench"
STEPSCOPE = str(Path(sys.executable).with_name("stepscope"))
# An installed package has its bytecode. A checkout gets it from the first round.
_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

# It times itself, so that starting Python and freeing the objects are not held against it.
_JSON_LOAD = """
import json, os, sys, time
started = time.perf_counter()
with open(sys.argv[1], encoding="utf-8") as file:
    document = json.load(file)
print(time.perf_counter() - started, flush=True)
os._exit(0)
"""


@dataclass
class Cost:
    seconds: float
    peak_bytes: int
    failure: str | None = None
    cpu_seconds: float = 0
    anonymous_bytes: int = 0  # the peak without mapped files; 0 unless it was watched
    output: str = ""


def status_bytes(pid: int, field: str) -> int:
    """A size that Linux states for a process; 0 elsewhere, or once it has ended."""
    with suppress(OSError, StopIteration), open(f"/proc/{pid}/status") as lines:
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
    return 0


@contextmanager
def watching(pid: int) -> Iterator[list[int]]:
    """Samples of the anonymous memory of a process and its children, of which the system keeps no peak."""
    samples, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            with suppress(OSError):
                children = " ".join(path.read_text() for path in Path(f"/proc/{pid}").glob("task/*/children"))
                samples.append(sum(status_bytes(each, "RssAnon") for each in (pid, *map(int, children.split()))))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def measure(
    command: Sequence[str | Path],
    *,
    cache: Path | None = None,
    answers: bool = False,
    times_itself: bool = False,
    watches: bool = False,
    keeps_output: bool = True,
) -> Cost:
    """Without `cache`, stepscope gets an empty one, which it fills. Of a given one it uses only the tables, unless
    it is allowed `answers` too.
    """
    with (
        tempfile.TemporaryDirectory(dir=WORK) as empty,
        tempfile.TemporaryFile("w+") if keeps_output else open(os.devnull, "w+") as out,
        tempfile.TemporaryFile("w+") as err,
    ):
        settings = {"STEPSCOPE_CACHE_DIR": str(cache or empty)}
        settings["STEPSCOPE_CACHE_ANSWERS"] = "1" if answers or not cache else "0"
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=out, stderr=err, env=_ENVIRONMENT | settings)
        with watching(process.pid) if watches else nullcontext([0]) as samples:
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - started
        process.returncode = status
        out.seek(0)
        err.seek(0)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if status:
            return Cost(seconds, peak, (err.read().strip().splitlines() or [f"status {status}"])[-1][:70])
        output = out.read()
        seconds = float(output.split()[-1]) if times_itself else seconds
        return Cost(seconds, peak, None, usage.ru_utime + usage.ru_stime, max(samples), output)


def read_through(path: Path) -> None:
    """Brings a file into the system's cache, so that the disk is not what gets timed."""
    with path.open("rb", buffering=0) as file:
        while file.read(1 << 24):
            pass


def json_load(path: Path) -> Cost:
    return measure([sys.executable, "-c", _JSON_LOAD, path], times_itself=True)


def median(costs: Sequence[Cost]) -> Cost:
    failure = next((cost.failure for cost in costs if cost.failure), None)
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.peak_bytes for cost in costs), failure)


def interleaved(cases: dict[str, Callable[[], Cost]], rounds: int = 5) -> dict[str, Cost]:
    """The median of each case. They take turns, so that a noisy minute touches all alike."""
    costs = [{name: case() for name, case in cases.items()} for _ in range(rounds)]
    return {name: median([each[name] for each in costs]) for name in cases}


def report(costs: dict[str, Cost], baseline: str) -> None:
    base = costs[baseline]
    print(f"{'':30}{'seconds':>9}{'peak MB':>9}{'speed':>9}{'memory':>9}   (ratios to {baseline})")
    for name, cost in costs.items():
        figures = f"{cost.seconds:9.2f}{cost.peak_bytes / 1e6:9.0f}"
        ratios = "" if base.failure else f"{base.seconds / cost.seconds:8.2f}x{cost.peak_bytes / base.peak_bytes:8.2f}x"
        print(f"{name:30}" + (f"failed: {cost.failure}" if cost.failure else figures + ratios))
