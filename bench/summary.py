"""`stepscope summary` beside `json.load`, HTA and torch-tb-profiler, on a generated trace or on the one given."""

import argparse
import gzip
import shutil
import tempfile
from functools import partial
from pathlib import Path

from generate import write_trace
from measure import STEPSCOPE, WORK, interleaved, json_load, measure, report

# The peers run as libraries, and time only their reading and their own overview.
HTA = """
import sys, time
from hta.trace_analysis import TraceAnalysis
started = time.perf_counter()
TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False)
print(time.perf_counter() - started)
"""
TB_PROFILER = """
import sys, time
from torch_tb_profiler.profiler.data import RunProfileData
started = time.perf_counter()
RunProfileData.parse("worker", "0", sys.argv[1], sys.argv[2])
print(time.perf_counter() - started)
"""


def prepare(trace: Path | None, folder: Path) -> tuple[Path, Path]:
    """The trace as plain text, alone in a directory as HTA needs it, and with gzip."""
    plain, packed = folder / "plain" / "worker.pt.trace.json", folder / "worker.pt.trace.json.gz"
    plain.parent.mkdir()
    if trace is None:
        print(f"Generated {write_trace(plain):,} events")
    else:
        with trace.open("rb") as file:
            opener = gzip.open if file.read(2) == b"\x1f\x8b" else open
        with opener(trace, "rb") as source, plain.open("wb") as copy:
            shutil.copyfileobj(source, copy)
    with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=6) as copy:
        shutil.copyfileobj(source, copy)
    print(f"{plain.stat().st_size / 1e6:,.0f} MB, or {packed.stat().st_size / 1e6:,.0f} MB with gzip")
    return plain, packed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path)
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has bench/peers.txt installed")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        plain, packed = prepare(options.trace, folder := Path(name))
        cached = partial(measure, [STEPSCOPE, "summary", plain], cache=folder / "cache")
        cached(answers=True)
        cases = {
            "json.load": lambda: json_load(plain),
            "summary, cold": lambda: measure([STEPSCOPE, "summary", plain]),
            "summary, cold, gzip": lambda: measure([STEPSCOPE, "summary", packed]),
            "summary, from cached tables": cached,
            "summary, repeated": partial(cached, answers=True),
        }
        costs = interleaved(cases, options.rounds)
        if options.peers:
            costs["HTA"] = measure([options.peers, "-c", HTA, plain.parent], times_itself=True)
            costs["torch-tb-profiler"] = measure([options.peers, "-c", TB_PROFILER, plain, folder], times_itself=True)
    report(costs, "json.load")


if __name__ == "__main__":
    main()
