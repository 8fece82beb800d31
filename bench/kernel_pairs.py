"""Records device-bound jobs before and after a fix, with unprofiled timings. `kernel_savings.py` scores them."""

import argparse
import json
import re
import statistics
import time
import traceback
from pathlib import Path

import torch
from kernel_jobs import DEVELOPMENT, HELD_OUT, ON_GPU, Pair, Step
from shareable_trace import save_shareable
from torch.profiler import profile, schedule

ROUNDS, STEPS, RECORDED_STEPS = (5, 8, 4) if ON_GPU else (1, 1, 1)


def timed(step: Step, count: int) -> float:
    """The mean step in nanoseconds, to the end of its device work."""
    started = time.perf_counter_ns()
    for _ in range(count):
        step()
    if ON_GPU:
        torch.cuda.synchronize()
    return (time.perf_counter_ns() - started) / count


def record(step: Step, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    plan, path = schedule(wait=0, warmup=1, active=RECORDED_STEPS, repeat=1), folder / "trace.json"
    with profile(schedule=plan, record_shapes=True, with_stack=True) as profiler:
        for index in range(1 + RECORDED_STEPS):
            step()
            if ON_GPU and index in (0, RECORDED_STEPS):
                torch.cuda.synchronize()
            profiler.step()
    save_shareable(profiler, path)


def record_pair(pair: Pair, folder: Path) -> None:
    facts: dict[str, object] = {"finding": pair.finding}
    for side in ("before", "after") if pair.finding else ("before",):
        torch.set_float32_matmul_precision("highest")
        step = pair.job(side == "after")
        timed(step, STEPS)
        facts[f"{side}_ns"] = round(statistics.median(timed(step, STEPS) for _ in range(ROUNDS)))
        record(step, folder / side)
    (folder / "savings.json").write_text(json.dumps(facts) + "\n")
    print(folder.name, facts, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--held-out", action="store_true", help="record the pairs that no constant was chosen on")
    parser.add_argument("--only", metavar="PATTERN", default="", help="a regular expression for the pairs' names")
    options = parser.parse_args()
    for name, each in (HELD_OUT if options.held_out else DEVELOPMENT).items():
        if re.search(options.only, name):
            try:
                record_pair(each, options.folder / name)
            except Exception:  # time on a GPU is dear: keep the other pairs
                traceback.print_exc()
