"""One large trace: the memory to summarise and to serve it, and how each command's time grows with the trace."""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from generate_dense import write_dense_trace
from generate_long import write_long_trace
from isal import igzip
from measure import STEPSCOPE, WORK, Cost, measure, status_bytes, watching
from timeline import ZOOMS, Client, server

from stepscope.engine.registry import ANALYSES

MOST_BYTES = 4e9
MOST_GROWTH = 1.2  # of time, over that of size
BUDGET = 'version = 1\n[step_time]\nmax = "10 s"\n[[calls]]\noperator = "aten::add"\nmax = 100000\n'

Arguments = list[str | Path]


def generated(gigabytes: float, is_dense: bool) -> Path:
    path = WORK / f"{'dense' if is_dense else 'long'}-{gigabytes:g}.json"
    if not path.exists():
        (write_dense_trace if is_dense else write_long_trace)(draft := path.with_suffix(".draft"), gigabytes * 1e9)
        draft.rename(path)
    return path


@contextmanager
def folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        yield Path(name)


def commands(trace: Path, out: Path) -> dict[str, Arguments]:
    (budget := out / "budget.toml").write_text(BUDGET)
    return {name: [name, trace] for name in ANALYSES} | {
        "whatif": ["whatif", trace, "--scale", "aten::add=0.5"],
        "sql, count": ["sql", trace, "select count(*) from events"],
        "sql, group by": ["sql", trace, "select name, sum(duration_ns) from events group by name"],
        "check": ["check", trace, "--budget", budget],
        "find": ["find", trace, "--contains", "aten::add"],
        "diff": ["diff", trace, trace],
        "export, chrome": ["export", trace, "-o", out / "trace.json"],
        "export, folded": ["export", trace, "-o", out / "trace.folded"],
        "export, parquet": ["export", trace, "-o", out / "trace.parquet"],
        "report": ["report", trace, "-o", out / "report.html"],
        "repair": ["repair", trace, "-o", out / "repaired.json"],
    }


def run(name: str, trace: Path, cache: Path | None) -> Cost:
    with folder() as out:
        return measure([STEPSCOPE, *commands(trace, out)[name]], cache=cache, watches=True)


def cold(name: str, trace: Path) -> Cost:
    """The median of three, each after reading the file: else only the small one would come from the system's cache."""
    costs = []
    for _ in range(3):
        with trace.open("rb", buffering=0) as file:
            while file.read(1 << 24):
                pass
        costs.append(run(name, trace, None))
    return sorted(costs, key=lambda cost: cost.seconds)[1]


def names() -> list[str]:
    with folder() as out:
        return list(commands(out, out))


def serve(trace: Path) -> Cost:
    """From an empty cache: the verdict, and the timeline at every zoom, with a search and a click."""
    started = time.perf_counter()
    with server(trace) as (url, pid), watching(pid) as samples:
        client = Client(url).open()
        client.get("view", page="summary")
        client.get("timeline/activity", trace=client.trace, bucket=client.length // 800, buckets=800, **{"from": 0})
        _, errors = client.browse(4 * ZOOMS)
        failure = f"{errors} requests failed" if errors else None
        return Cost(time.perf_counter() - started, status_bytes(pid, "VmHWM"), failure, anonymous_bytes=max(samples))


def from_gzip(trace: Path) -> Cost:
    with folder() as out:
        with trace.open("rb") as text, igzip.open(out / "trace.json.gz", "wb", 1) as packed:
            shutil.copyfileobj(text, packed, 1 << 20)
        return run("summary", out / "trace.json.gz", None)


def memory(trace: Path, is_thorough: bool) -> bool:
    print(f"{trace.name}: peak memory in MB (target: anonymous under {MOST_BYTES / 1e6:.0f})")
    print(f"{'':24}{'seconds':>9}{'anonymous':>11}{'resident':>10}")
    with folder() as cache:
        cases: dict[str, Callable[[], Cost]] = {
            "summary, cold": partial(run, "summary", trace, cache),
            "summary, cached": partial(run, "summary", trace, cache),
        }
        if is_thorough:
            cases |= {f"{name}, cached": partial(run, name, trace, cache) for name in names()}
            cases["summary, --no-cache"] = partial(measure, [STEPSCOPE, "summary", trace, "--no-cache"], watches=True)
            cases["summary, gzip, cold"] = partial(from_gzip, trace)
        cases["serve, cold"] = partial(serve, trace)
        is_met = True
        for name, case in cases.items():
            cost = case()
            figures = f"{cost.seconds:9.1f}{cost.anonymous_bytes / 1e6:11.0f}{cost.peak_bytes / 1e6:10.0f}"
            print(f"{name:24}{cost.failure or figures}", flush=True)
            is_met &= not cost.failure and 0 < cost.anonymous_bytes < MOST_BYTES
    return is_met


def growth(traces: list[Path], is_thorough: bool) -> bool:
    most = MOST_GROWTH * traces[1].stat().st_size / traces[0].stat().st_size
    print(f"From {traces[0].name} to {traces[1].name} (target: time grows at most {most:.0f}-fold)")
    print(f"{'':24}{'small s':>9}{'large s':>9}{'growth':>8}{'of CPU':>8}{'anonymous MB':>14}")
    cases = [(name, "cached") for name in names() if name != "repair"]  # which never uses the cache
    cases += [(name, "cold") for name in (names() if is_thorough else ("summary", "repair"))]
    is_met = True
    with folder() as cache:
        for trace in traces:
            run("health", trace, cache)
        for name, state in cases:
            small, large = (run(name, trace, cache) if state == "cached" else cold(name, trace) for trace in traces)
            if not (line := small.failure or large.failure):
                line = f"{small.seconds:9.2f}{large.seconds:9.2f}{large.seconds / small.seconds:8.1f}"
                line += f"{large.cpu_seconds / small.cpu_seconds:8.1f}{large.anonymous_bytes / 1e6:14.0f}"
            print(f"{f'{name}, {state}':24}{line}", flush=True)
            is_met &= not (small.failure or large.failure) and large.seconds <= most * small.seconds
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=float, default=0.3, metavar="GB")
    parser.add_argument("--large", type=float, default=3, metavar="GB", help="0 leaves out the growth of time")
    parser.add_argument("--huge", type=float, default=10, metavar="GB", help="0 leaves out the peaks of memory")
    parser.add_argument("--dense", action="store_true", help="CPU-only traces with Python frames and memory events")
    parser.add_argument("--thorough", action="store_true", help="every command cold, and on the huge trace; gzip too")
    options = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    is_met = True
    if options.large:
        is_met &= growth([generated(size, options.dense) for size in (options.small, options.large)], options.thorough)
    if options.huge:
        is_met &= memory(generated(options.huge, options.dense), options.thorough)
    print("Every target was met." if is_met else "A target was missed, or could not be measured.")


if __name__ == "__main__":
    main()
