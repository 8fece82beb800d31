"""Records real jobs on a CUDA device, before and after a change. `predictions.py` scores them, on any machine."""

import argparse
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from cuda_jobs import JOBS, Settings, products
from cuda_recording import RECORDED_STEPS, TIMED_STEPS, record, save_facts, save_trace

ROUNDS = 3
USUAL, HALF, DOUBLE = Settings(), Settings(rows=4096), Settings(rows=16384)


class Pair(NamedTuple):
    name: str
    kind: str
    job: str
    before: Settings = USUAL
    after: Settings = HALF
    whatif: dict | None = None  # by default, matrix products scaled by the factor that they really changed by
    stacks: bool = False
    sync_events: bool = False


def beside(name: str, share: float) -> Pair:
    """Host work that lasts about `share` of the kernels beside it."""
    before = Settings(host_ms=share * products_ms())
    return Pair(name, "work", "working-beside", before, replace(before, rows=4096))


def products_ms() -> float:
    launch = products(USUAL)
    for _ in range(2):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(RECORDED_STEPS):
            launch()
        torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1e3 / RECORDED_STEPS


def pairs() -> list[Pair]:
    slow_host, loading = Settings(host_ms=12), Settings(loader_ms=15)
    no_syncs, half_prepare = {"without": ["syncs"]}, {"scale": {"prepare": 0.5}}
    return [
        *(Pair(job, "sync", job) for job in ("item", "device-sync", "event-sync", "graph", "copy-stream")),
        Pair("copy-stream-sync-events", "sync", "copy-stream", sync_events=True),
        Pair("item-removed", "sync", "item", slow_host, replace(slow_host, syncs=False), no_syncs),
        *(Pair(job, "copy", job) for job in ("download", "upload")),
        *(Pair(job, "polling", job) for job in ("event-polling", "sleepy-polling", "stream-polling")),
        Pair("polling-slower", "polling", "sleepy-polling", after=DOUBLE),
        Pair("polling-removed", "polling", "event-polling", slow_host, replace(slow_host, syncs=False), no_syncs),
        *(Pair(job, "thread", job) for job in ("future", "lagging-future", "polling-thread")),
        Pair("lagging-future-stacks", "thread", "lagging-future", stacks=True),
        Pair("lagging-future-host", "thread", "lagging-future", slow_host, Settings(host_ms=6), half_prepare),
        *(Pair(job, "spin", job) for job in ("spin", "mid-queue-spin")),
        Pair("spin-slower", "spin", "spin", after=DOUBLE),
        Pair("spin-host", "spin", "spin", slow_host, Settings(host_ms=6), half_prepare),
        *(beside(f"working-beside-{share}", share) for share in (0.8, 1.0, 1.1)),
        Pair("no-wait", "none", "no-wait"),
        Pair("no-wait-host-next", "none", "no-wait", slow_host, replace(slow_host, rows=4096)),
        Pair("full-queue", "queue", "full-queue"),
        Pair("launch-bound", "work", "launch-bound"),
        Pair("training-loader", "loader", "training", loading, USUAL, {"without": ["data-loading"]}),
        Pair("training-item", "sync", "training", slow_host, replace(slow_host, syncs=False), no_syncs),
        Pair("training-host", "work", "training", slow_host, Settings(host_ms=6), half_prepare),
    ]


def matmul_us(trace: dict) -> float:
    kernels = (each for each in trace["traceEvents"] if each.get("cat") == "kernel")
    return sum(each["dur"] for each in kernels if re.search("nvjet|gemm", each["name"]))


def record_pair(pair: Pair, folder: Path) -> None:
    steps = {"before": RECORDED_STEPS, "after": TIMED_STEPS}
    for turn in range(ROUNDS):
        traces, step_ns = {}, {}
        for side in ("before", "after")[:: 1 if turn % 2 else -1]:  # so that drift favours neither
            with tempfile.TemporaryDirectory() as scratch:
                options = {"stacks": pair.stacks, "sync_events": pair.sync_events, "scratch": Path(scratch) / "t.json"}
                traces[side], step_ns[side] = record(JOBS[pair.job](getattr(pair, side)), steps[side], **options)
        before, after = (matmul_us(traces[side]) / count for side, count in steps.items())
        whatif = pair.whatif or {"scale": {"family:matmul": round(after / before, 4)}}
        save_trace(folder / f"cuda-{pair.name}-{turn}", traces["before"])
        save_facts(folder / f"cuda-{pair.name}-{turn}", f"cuda-{pair.kind}", whatif, step_ns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", metavar="PATTERN", default="", help="a regular expression for the pairs' names")
    options = parser.parse_args()
    for each in pairs():
        if re.search(options.only, each.name):
            record_pair(each, options.folder)
