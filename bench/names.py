"""CPU time with 100,000 distinct names, beside that of an earlier release.

    pip install --no-deps --target build/earlier "git+file://$PWD@COMMIT"
    python bench/names.py --earlier build/earlier

Whole processes are timed, start-up included. The two versions take turns, and each figure is a median.
"""

import argparse
import statistics
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from awkward_shapes import SHAPES, write_shape
from measure import WORK, measure

_ARGUMENTS = "select name, args from events"
CASES = {
    "summary-cold": ["summary", "{trace}"],
    "diff": ["diff", "{trace}", "{trace}"],
    "workbook": ["report", "{trace}", "-o", "{trace}.xlsx"],
    "sql": ["sql", "{trace}", _ARGUMENTS],
    "sql-csv": ["sql", "{trace}", _ARGUMENTS, "--format", "csv"],
    "sql-grouped": ["sql", "{trace}", "select name, max(args) from events group by all order by 2 limit 10"],
}


def cpu_seconds(package: Path | None, words: list[str], trace: Path, *, is_cold: bool = False) -> float:
    """Of the package in that folder, or else of the installed one."""
    setting = ["env", f"PYTHONPATH={package.resolve()}"] if package else []
    command = [*setting, sys.executable, "-m", "stepscope", *(word.format(trace=trace) for word in words)]
    cost = measure(command, cache=None if is_cold else trace.with_name("earlier" if package else "current"))
    if cost.failure:
        sys.exit(f"{' '.join(words)}: {cost.failure}")
    return cost.cpu_seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--earlier", type=Path, help="a folder that holds another version's package")
    parser.add_argument("--shapes", nargs="+", default=["kernel-names", "hashed-kernel-names"], choices=SHAPES)
    parser.add_argument("--cases", nargs="+", default=["*"], help=f"globs for {', '.join(CASES)}")
    parser.add_argument("--names", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.earlier and not (options.earlier / "stepscope").is_dir():
        parser.error(f"{options.earlier} holds no stepscope")
    WORK.mkdir(parents=True, exist_ok=True)
    packages = [None, options.earlier] if options.earlier else [None]
    print(f"{'shape':21}{'case':14}{'CPU s':>8}{'earlier':>9}{'speed':>8}")
    for shape in options.shapes:
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            trace = write_shape(Path(folder) / "trace.json", shape, options.names)
            for package in packages:
                cpu_seconds(package, ["steps", "{trace}"], trace)  # fills the cache
            for case in (each for each in CASES if any(fnmatch(each, pattern) for pattern in options.cases)):
                rounds = [
                    [cpu_seconds(package, CASES[case], trace, is_cold=case.endswith("cold")) for package in packages]
                    for _ in range(options.rounds)
                ]
                now, *earlier = map(statistics.median, zip(*rounds, strict=True))
                beside = "".join(f"{each:9.2f}{each / now:7.1f}x" for each in earlier)
                print(f"{shape:21}{case:14}{now:8.2f}{beside}", flush=True)
