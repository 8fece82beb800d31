"""Large traces: the peak memory of every command that reads them, and how its time grows with the trace."""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from generate_dense import write_dense_trace
from generate_long import write_long_trace
from generate_long_job import write_long_job
from generate_serving import write_serving_trace
from isal import igzip
from measure import STEPSCOPE, WORK, Cost, measure, read_through, status_bytes, watching

from stepscope.engine.registry import OTHER_COMMANDS, analyses_of
from stepscope.model.inputs import TIMELINE
from stepscope.sql.derived import DERIVED

MOST_BYTES = 4e9
MOST_GROWTH = 1.2  # of CPU time, over that of size
BUDGET = 'version = 1\n[step_time]\nmax = "10 s"\n[[calls]]\noperator = "aten::add"\nmax = 100000000\n'
SHAPES = {"long": write_long_trace, "dense": write_dense_trace, "serving": write_serving_trace, "job": write_long_job}
# These print a row for each event, which takes minutes at 10 GB.
EVERY_ROW = ("sql, every row", "memory, json", "memory, csv")

Arguments = list[str | Path]


def generated(shape: str, gigabytes: float) -> Path:
    path = WORK / f"{shape}-{gigabytes:g}{'.json' * (shape != 'job')}"
    if not path.exists():
        with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts at its parent's
            pool.submit(SHAPES[shape], draft := path.with_name(f"{path.name}.draft"), gigabytes * 1e9).result()
        draft.rename(path)
    return path


def files(trace: Path) -> list[Path]:
    return sorted(trace.iterdir()) if trace.is_dir() else [trace]


@contextmanager
def folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        yield Path(name)


def commands(trace: Path, out: Path) -> dict[str, Arguments]:
    """By the command's name, which a comma follows where it has several cases."""
    (budget := out / "budget.toml").write_text(BUDGET)
    flags: dict[str, Arguments] = {name: [] for name in analyses_of(TIMELINE)} | {
        "whatif": ["--scale", "aten::add=0.5"],
        "ops, shapes": ["--by", "shapes"],
        "ops, stack": ["--by", "stack"],
        "efficiency": ["--peak-tflops", "989", "--peak-gbps", "3350"],
        "memory, json": ["--format", "json"],
        "memory, csv": ["--format", "csv", "--table", "lifetimes"],
        "sql, count": ["select count(*) from events"],
        "sql, group by": ["select name, sum(duration_ns) from events group by name"],
        "sql, args": ["select name, max(args->>'External id') from events group by name"],
        "sql, every column": ["select sum(hash(t)) from (select * from events) t"],
        "sql, sorted": ["select * from events order by duration_ns", "--top", "10"],
        "sql, every row": ["select * from events", "--format", "csv"],
        **{f"sql, {name}": [f"select count(*) from {name}"] for name in ("flows", *(each.name for each in DERIVED))},
        "check": ["--budget", budget],
        "ls": [],
        "find": ["--contains", "aten::add"],
        "diff": [trace],
        "export, chrome": ["-o", out / "trace.json", *(["--rank", "0"] if trace.is_dir() else [])],
        "export, folded": ["-o", out / "trace.folded"],
        "export, parquet": ["-o", out / "trace.parquet"],
        "report, page": ["-o", out / "report.html"],
        "report, workbook": ["-o", out / "report.xlsx"],
    }
    cases = {name: [name.partition(",")[0], trace, *more] for name, more in flags.items()}
    cases["repair"] = ["repair", files(trace)[0], "-o", out / "repaired.json"]
    if forgotten := OTHER_COMMANDS.keys() - {case[0] for case in cases.values()}:
        raise LookupError(f"no case for {', '.join(sorted(forgotten))}")
    return cases


def run(name: str, trace: Path, cache: Path | None, *flags: str) -> Cost:
    with folder() as out:
        return measure([STEPSCOPE, *commands(trace, out)[name], *flags], cache=cache, watches=True, keeps_output=False)


def cold(name: str, trace: Path) -> Cost:
    """The median of three, each after reading the file: else only the small one would come from the system's cache."""
    costs = []
    for _ in range(3):
        for path in files(trace):
            read_through(path)
        costs.append(run(name, trace, None))
    return sorted(costs, key=lambda cost: cost.cpu_seconds)[1]


def names() -> list[str]:
    with folder() as out:
        return list(commands(out / "trace.json", out))


def serve(trace: Path, cache: Path | None, pages: list[str]) -> Cost:
    """These pages, then the timeline at every zoom, with a search and a click."""
    from timeline import ZOOMS, Client, server  # which imports the browser's driver

    started = time.perf_counter()
    with server(trace, cache) as (url, pid), watching(pid) as samples:
        client = Client(url).open()
        for page in pages:
            client.get("flame") if page == "flame" else client.get("view", page=page)
        client.get("timeline/activity", trace=client.trace, bucket=client.length // 800, buckets=800, **{"from": 0})
        _, errors = client.browse(4 * ZOOMS)
        failure = f"{errors} requests failed" if errors else None
        return Cost(time.perf_counter() - started, status_bytes(pid, "VmHWM"), failure, anonymous_bytes=max(samples))


def from_gzip(trace: Path) -> Cost:
    with folder() as out:
        for path in files(trace):
            with path.open("rb") as text, igzip.open(out / f"{path.name}.gz", "wb", 1) as packed:
                shutil.copyfileobj(text, packed, 1 << 20)
        return run("summary", out, None)


def memory(trace: Path, is_chosen: Callable[[str], bool], is_thorough: bool) -> bool:
    print(f"{trace.name}: peak memory in MB (target: resident under {MOST_BYTES / 1e6:.0f})")
    print(f"{'':28}{'seconds':>9}{'anonymous':>11}{'resident':>10}")
    with folder() as cache:
        cases: dict[str, Callable[[], Cost]] = {"summary, cold": partial(run, "summary", trace, cache)}
        cases |= {name: partial(run, name, trace, cache) for name in names() if is_thorough or name not in EVERY_ROW}
        cases["serve, every page"] = partial(serve, trace, cache, [*analyses_of(TIMELINE), "flame"])
        cases["serve, cold"] = partial(serve, trace, None, ["summary"])
        if is_thorough:
            cases["summary, --no-cache"] = partial(run, "summary", trace, None, "--no-cache")
            cases["summary, gzip, cold"] = partial(from_gzip, trace)
        is_met = True
        for name in filter(lambda name: name == "summary, cold" or is_chosen(name), cases):
            cost = cases[name]()
            figures = f"{cost.seconds:9.1f}{cost.anonymous_bytes / 1e6:11.0f}{cost.peak_bytes / 1e6:10.0f}"
            print(f"{name:28}{cost.failure or figures}", flush=True)
            is_met &= not cost.failure and 0 < max(cost.anonymous_bytes, cost.peak_bytes) < MOST_BYTES
    return is_met


def growth(traces: list[Path], is_chosen: Callable[[str], bool], is_thorough: bool) -> bool:
    small_bytes, large_bytes = (sum(path.stat().st_size for path in files(trace)) for trace in traces)
    most = MOST_GROWTH * large_bytes / small_bytes
    print(f"From {traces[0].name} to {traces[1].name} (target: CPU time grows at most {most:.1f}-fold)")
    print(f"{'':28}{'small s':>9}{'large s':>9}{'growth':>8}{'anonymous MB':>14}{'resident MB':>14}")
    chosen = [name for name in filter(is_chosen, names()) if is_thorough or name not in EVERY_ROW]
    cases = [(name, "cached") for name in chosen if name != "repair"]  # which never uses the cache
    cases += [(name, "cold") for name in chosen if is_thorough or name in ("summary", "repair")]
    is_met = True
    with folder() as cache:
        for trace in traces:
            run("health", trace, cache)
        for name, state in cases:
            small, large = (run(name, trace, cache) if state == "cached" else cold(name, trace) for trace in traces)
            if not (line := small.failure or large.failure):
                line = f"{small.cpu_seconds:9.2f}{large.cpu_seconds:9.2f}{large.cpu_seconds / small.cpu_seconds:8.1f}"
                line += f"{small.anonymous_bytes / 1e6:8.0f}{large.anonymous_bytes / 1e6:6.0f}"
                line += f"{small.peak_bytes / 1e6:8.0f}{large.peak_bytes / 1e6:6.0f}"
            print(f"{f'{name}, {state}':28}{line}", flush=True)
            is_met &= not (small.failure or large.failure) and large.cpu_seconds <= most * small.cpu_seconds
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=float, default=0.3, metavar="GB")
    parser.add_argument("--large", type=float, default=3, metavar="GB", help="0 leaves out the growth of time")
    parser.add_argument("--huge", type=float, default=10, metavar="GB", help="0 leaves out the peaks of memory")
    parser.add_argument(
        "--shapes",
        nargs="+",
        choices=SHAPES,
        default=["long"],
        help="CUDA training; CPU-only with Python frames and memory events; a server; four ranks of a pipeline",
    )
    parser.add_argument("--dense", dest="shapes", action="store_const", const=["dense"], help="that shape alone")
    parser.add_argument("--commands", nargs="+", default=["*"], metavar="GLOB", help="only these cases")
    parser.add_argument("--thorough", action="store_true", help="every command cold; gzip; outputs with every row")
    options = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)

    def is_chosen(name: str) -> bool:
        return any(fnmatch(name, pattern) for pattern in options.commands)

    is_met = True
    for shape in options.shapes:
        if options.large:
            traces = [generated(shape, size) for size in (options.small, options.large)]
            is_met &= growth(traces, is_chosen, options.thorough)
        if options.huge:
            is_met &= memory(generated(shape, options.huge), is_chosen, options.thorough)
    print("Every target was met." if is_met else "A target was missed, or could not be measured.")


if __name__ == "__main__":
    main()
