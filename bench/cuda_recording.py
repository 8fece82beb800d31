"""Records a step function on a CUDA device with torch's profiler, and saves pairs for `predictions.py`."""

import gzip
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, schedule

WARM_STEPS, RECORDED_STEPS = 4, 8
TIMED_STEPS = 40  # so many that filling and draining the queue hardly count


def record(
    step: Callable[[], object], steps: int, *, stacks: bool = False, sync_events: bool = False, scratch: Path
) -> tuple[dict, float]:
    """Returns the trace, and the mean step in nanoseconds by the job's own clock."""
    with profile(
        activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA],
        schedule=schedule(wait=0, warmup=1, active=steps, repeat=1),
        with_stack=stacks,
        experimental_config=torch._C._profiler._ExperimentalConfig(enable_cuda_sync_events=sync_events),
    ) as profiler:
        for _ in range(WARM_STEPS):
            step()
        torch.cuda.synchronize()
        profiler.step()
        started = time.perf_counter_ns()
        for index in range(steps):
            step()
            if index == steps - 1:
                torch.cuda.synchronize()
                step_ns = (time.perf_counter_ns() - started) / steps
            profiler.step()
    profiler.export_chrome_trace(str(scratch))
    trace = json.loads(scratch.read_text())
    scratch.unlink()
    return {key: value for key, value in trace.items() if key not in ("host_name", "traceName")}, step_ns


def save_trace(folder: Path, trace: dict, rank: int = 0) -> None:
    (folder / "before").mkdir(parents=True, exist_ok=True)
    text = json.dumps(trace, separators=(",", ":")).encode()
    (folder / "before" / f"rank{rank}.json.gz").write_bytes(gzip.compress(text, mtime=0))


def save_facts(folder: Path, kind: str, whatif: dict, step_ns: dict[str, float]) -> None:
    """`step_ns` has the mean step `before` and `after`."""
    for side, length in step_ns.items():
        (folder / side).mkdir(parents=True, exist_ok=True)
        (folder / side / "timing.txt").write_text(json.dumps({"step_ns": round(length)}) + "\n")
    (folder / "pair.txt").write_text(json.dumps({"kind": kind, "whatif": whatif}) + "\n")
    print(folder.name, whatif, {side: round(length / 1e6, 1) for side, length in step_ns.items()}, flush=True)
