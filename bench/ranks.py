"""Many generated ranks: is the straggler named, and is time linear? And 8 ranks of 300 MB beside HTA."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from generate_long import write_long_trace
from generate_ranks import slow_rank, write_job
from measure import STEPSCOPE, WORK, interleaved, measure, report
from summary import HTA

COMMANDS = ("summary", "steps", "ops", "kernels", "comms", "stragglers")


def many(folder: Path, ranks: int) -> None:
    sizes = (ranks // 8, ranks)
    for size in sizes:
        write_job(folder / str(size), size)
    print(f"{'cold, seconds':14}{sizes[0]:>6} ranks{sizes[1]:>6} ranks   growth for 8 times the ranks")
    for command in COMMANDS:
        few, all_ = (measure([STEPSCOPE, command, folder / str(size)]) for size in sizes)
        growth = all_.failure or few.failure or f"{all_.seconds / few.seconds:.1f}"
        print(f"{command:14}{few.seconds:12.2f}{all_.seconds:12.2f}   {growth}")
    screen = subprocess.run([STEPSCOPE, "summary", folder / str(ranks), "--no-cache"], capture_output=True, text=True)
    lines = screen.stdout.splitlines()
    print(f"Rank {slow_rank(ranks)} was slowed. The summary has {len(lines)} lines, and begins: {lines[0]}")


def large(folder: Path, peers: str | None) -> None:
    for rank in range(8):
        write_long_trace(folder / f"rank{rank}.pt.trace.json", 300e6, rank)
    cases = {
        "summary, 8 ranks, cold": lambda: measure([STEPSCOPE, "summary", folder]),
        "summary, 2 ranks, cold": lambda: measure([STEPSCOPE, "summary", folder, "--rank", "0,1"]),
    }
    costs = interleaved(cases, 3)
    if peers:
        costs["HTA, 8 ranks"] = measure([peers, "-c", HTA, folder], times_itself=True)
    report(costs, "HTA, 8 ranks" if peers else "summary, 8 ranks, cold")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024, help="0 leaves that part out")
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has bench/peers.txt installed")
    options = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    if options.ranks:
        with tempfile.TemporaryDirectory(dir=WORK) as name:
            many(Path(name), options.ranks)
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        large(Path(name), options.peers)
