"""Pairs of real torch jobs, recorded by the plain profiler and timed by their own clock."""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

WARM_STEPS, RECORDED_STEPS = 3, 6
SIDES = "before", "after"
BURN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"  # ends with its parent


class Pair(NamedTuple):
    name: str
    kind: str
    job: str  # a function of gloo_jobs
    before: list[dict]  # its arguments, by rank
    after: list[dict]
    whatif: dict
    shapes: bool = True
    busy: bool = False  # other processes keep the cores busy

    @property
    def rounds(self) -> int:
        """Sleeps repeat well, but the CNN's real work drifts with the machine's load."""
        return 9 if self.job == "train" and self.before[0].get("model", "cnn") == "cnn" else 3


def straggler(name: str, model: str, ranks: int, late: int, seconds: float, **options) -> Pair:
    after = [{"model": model}] * ranks
    before = [{"model": model, "host": seconds * (rank == late)} for rank in range(ranks)]
    return Pair(name, "torch-ddp", "train", before, after, {"without": ["stragglers"]}, **options)


def slow_rank(name: str, job: str, ranks: int, slow: set[int], seconds: float, shapes: bool = True, **common) -> Pair:
    """`bench::slow` runs only on the `slow` ranks, and the change makes it four times as fast."""
    before, after = ([{**common, "slow_s": s * (r in slow)} for r in range(ranks)] for s in (seconds, seconds / 4))
    kind = "torch-pipeline" if "pipeline" in job else "torch-ddp"
    return Pair(name, kind, job, before, after, {"scale": {"bench::slow": 0.25}}, shapes)


# fmt: off
PAIRS = {pair.name: pair for pair in [
    Pair("torch-loader-removed", "torch-single", "train", [{"loader": 0.04}], [{}], {"without": ["data-loading"]}),
    Pair("torch-operator-halved", "torch-single", "train", [{"slow_s": 0.08}], [{}], {"scale": {"bench::slow": 0.5}}),
    Pair("torch-faster-rank-halved", "torch-ddp", "train", [{"slow_s": 0, "side_s": 0.04}, {"slow_s": 0.08}],
         [{"slow_s": 0, "side_s": 0.02}, {"slow_s": 0.08}], {"scale": {"bench::side": 0.5}}),
    straggler("torch-sleeping-rank", "cnn", 2, 1, 0.04),
    straggler("torch-sleeping-rank-busy-host", "mlp", 2, 1, 0.08, busy=True),
    straggler("torch-sleeping-rank-of-3", "mlp", 3, 0, 0.05, shapes=False),
    straggler("torch-sleeping-rank-of-4", "mlp", 4, 2, 0.04),
    slow_rank("torch-async-all-reduce", "async_all_reduce", 2, {1}, 0.05),
    slow_rank("torch-send-recv", "manual_pipeline", 2, {0}, 0.02),
    slow_rank("torch-send-recv-no-shapes", "manual_pipeline", 2, {0}, 0.02, shapes=False),
    slow_rank("torch-send-recv-subgroups", "manual_pipeline", 4, {0, 1}, 0.02, subgroups=([0, 2], [1, 3])),
    slow_rank("torch-gpipe-2", "scheduled_pipeline", 2, {0}, 0.02, schedule="ScheduleGPipe"),
    slow_rank("torch-1f1b-4", "scheduled_pipeline", 4, {3}, 0.02, schedule="Schedule1F1B"),
]}
# fmt: on


def record_missing(names: list[str], folder: Path) -> None:
    """Record into `folder/name/before` and `after`. Of each side's rounds, keep the one of median step time."""
    missing = [PAIRS[name] for name in names if not all((folder / name / s / "timing.txt").exists() for s in SIDES)]
    for ranks in sorted({len(pair.before) for pair in missing}):
        from training import record_with  # imports torch, which scoring does not need

        pairs = [pair for pair in missing if len(pair.before) == ranks]
        with tempfile.TemporaryDirectory() as scratch:
            record_with(ranks, partial(_record_rounds, pairs), Path(scratch))
            for pair, side in itertools.product(pairs, SIDES):
                _keep_median_round(Path(scratch, pair.name, side), folder / pair.name / side)


def _keep_median_round(rounds: Path, destination: Path) -> None:
    step_ns = {
        each: statistics.mean(float(file.read_text()) for file in each.glob("*.step_ns")) for each in rounds.iterdir()
    }
    median = sorted(step_ns, key=step_ns.get)[len(step_ns) // 2]
    shutil.rmtree(destination, ignore_errors=True)
    shutil.copytree(median, destination, ignore=shutil.ignore_patterns("*.step_ns"))
    timing = {"step_ns": step_ns[median], "rounds_ns": sorted(step_ns.values())}
    (destination / "timing.txt").write_text(json.dumps(timing))


def _record_rounds(pairs: list[Pair], folder: Path, rank: int, ranks: int) -> None:
    import gloo_jobs

    for pair, turn in ((each, number) for each in pairs for number in range(each.rounds)):
        with _busy_cores() if pair.busy and rank == 0 else nullcontext():
            # Before and after take turns to go first, so that drift favours neither.
            for side in SIDES[:: 1 if turn % 2 else -1]:
                step = getattr(gloo_jobs, pair.job)(**getattr(pair, side)[rank])
                _record(step, folder / pair.name / side / str(turn), rank, pair.shapes)


def _record(step: Callable[[], object], folder: Path, rank: int, shapes: bool) -> None:
    from torch import distributed, profiler

    durations = []
    schedule = profiler.schedule(wait=0, warmup=WARM_STEPS, active=RECORDED_STEPS, repeat=1)
    with profiler.profile(schedule=schedule, record_shapes=shapes) as profile:
        for number in range(WARM_STEPS + RECORDED_STEPS):
            if number:
                profile.step()
            start = time.perf_counter_ns()
            step()
            durations.append(time.perf_counter_ns() - start)
    if distributed.is_initialized():
        distributed.barrier()  # writing a trace takes a core from ranks that are still running
    folder.mkdir(parents=True, exist_ok=True)
    profile.export_chrome_trace(str(folder / f"rank{rank}.pt.trace.json.gz"))
    (folder / f"rank{rank}.step_ns").write_text(str(statistics.mean(durations[WARM_STEPS:])))


@contextmanager
def _busy_cores() -> Iterator[None]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    burners = [subprocess.Popen([sys.executable, "-S", "-c", BURN]) for _ in range(cores)]
    try:
        yield
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()
