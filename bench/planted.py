"""Real CPU recordings with one planted fault each, and healthy ones: how often does the first finding name it?

Everything is recorded twice: on an idle machine, and beside a spinning process for each core. There
`cpu-starvation` is true of every run, so it is no false alarm; but a planted fault must come before it.
"""

import gc
import importlib
import itertools
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from training import MODELS, busy_cores, loader_of, record_with, recordings_folder

import stepscope

HEALTHY, STARVED = "healthy", "cpu-starvation"
WARM_STEPS, RECORDED_STEPS, STALLED_STEP = 2, 6, 7
LATE_IMPORTS = ("pandas", "openpyxl")


class Case(NamedTuple):
    code: str
    fault: str  # a method of Faults, or a way to build the job
    place: str  # "loader", or where in the loop: "start", "middle" or "end"
    severity: float  # for a delay, as a share of the healthy step
    model: str
    scale: float  # of the batch
    stacks: bool
    ranks: int
    number: int

    @property
    def name(self) -> str:
        parts = [
            self.number,
            self.code,
            self.fault,
            self.place,
            self.severity,
            self.model,
            f"x{self.scale}",
            f"{self.ranks}ranks",
        ]
        return "_".join(map(str, parts)) + "_stacks" * self.stacks


def cases() -> list[Case]:
    # By code and number of ranks: each fault, with its place and severity.
    plans = {
        ("input-pipeline", 1): "sleep loader 0.3, sleep loader 1, numpy loader 0.5, python loader 2, python loader 0.4,"
        " numpy loader 3, sleep loader 0.6, tensors loader 1",
        ("host-bound", 1): "sleep start 0.3, python middle 1, numpy end 0.5, sleep end 2, python start 0.4,"
        " numpy middle 3, sleep middle 0.6, python end 1.5",
        ("garbage-collection", 1): "collect start 1, collect middle 1, collect end 0.5, collect start 0.5,"
        " collect end 1, churn end 1, churn start 2",
        ("recompilation", 1): "new_constant start 1, new_shape middle 1, new_constant end 2, new_shape start 2,"
        " new_constant middle 1, new_shape end 1",
        ("memory-growth", 1): "keep end 1, keep middle 4, keep start 16, keep end 8, keep middle 2, keep start 0.5",
        ("straggler", 2): "sleep start 0.5, python middle 1, sleep end 2, big_batch start 1, numpy start 1.5,"
        " sleep loader 1, big_batch start 2",
        ("exposed-communication", 2): "all_reduce end 16, all_gather start 16, all_reduce middle 32, wide start 0,"
        " all_reduce start 64, all_gather end 32",
        ("occasional-stall", 1): "checkpoint end 1, checkpoint start 2, sleep_once middle 6, sleep_once end 20,"
        " evaluate end 30, python_once start 10",
        ("cold-start", 1): "compiled start 1, compiled middle 2, late_import end 1, late_import start 1",
        ("graph-break", 1): "broken start 0, broken start 0, broken start 0",
        ("profiler-overhead", 1): "calls start 0, calls start 0, calls start 0",
        (HEALTHY, 1): ", ".join(["none start 0"] * 13 + ["memory start 0"] * 2 + ["compiled start 1"]),
        (HEALTHY, 2): ", ".join(["none start 0"] * 4),
        (STARVED, 1): "none start 2, none start 2, none start 3, none start 4",  # spinning processes a core
    }
    # Cycles of lengths with no common factor, so that the combinations vary.
    models = itertools.cycle(["mlp", "cnn", "transformer", "lstm"])
    scales, stacks = itertools.cycle([1, 2, 1.5]), itertools.cycle([False, True, False, True, True])
    found = []
    for (code, ranks), plan in plans.items():
        for fault, place, severity in (each.split() for each in plan.split(",")):
            model = fault if fault in MODELS else next(models)
            if (code, ranks, model) == (HEALTHY, 2, "mlp"):
                model = "cnn"  # the other's gradients are large for its work, which is a fault
            # Only stacks show an import, and only they cost that much.
            has_stacks = next(stacks) or fault in ("late_import", "calls")
            found.append(Case(code, fault, place, float(severity), model, next(scales), has_stacks, ranks, len(found)))
    return found


def scaled(values, mode):
    return values.sin() * len(mode)


class Faults:
    """Each public method is one step's worth of a fault."""

    def __init__(self, case: Case, step_seconds: float, model, batch) -> None:
        self._severity, self._seconds = case.severity, case.severity * step_seconds
        self._turns, self._kept = itertools.count(1), []
        self._numbers = np.random.default_rng(0).random(200_000)
        self._model, self._batch = model, batch
        if (work := case.fault.removesuffix("_once")) in ("python", "numpy", "tensors"):
            self._repeats = 1
            self._repeats = max(1, round(self._seconds / fastest(getattr(self, work))))
        elif case.fault in ("new_constant", "new_shape", "compiled"):
            torch.compiler.reset()
            torch._dynamo.config.recompile_limit = 100
            self._compiled = torch.compile(scaled, backend="aot_eager" if case.severity > 1 else "eager", dynamic=False)
        elif case.fault in ("all_reduce", "all_gather"):
            self._buffers = [torch.zeros(int(case.severity * 2**18)) for _ in range(3)]  # the severity is in MiB

    def sleep(self) -> None:
        time.sleep(self._seconds)

    def python(self) -> None:
        total = 0
        for number in range(20_000 * self._repeats):
            total += number * number % 7

    def numpy(self) -> None:
        for _ in range(self._repeats):
            np.sort(self._numbers)

    def tensors(self) -> None:
        for _ in range(self._repeats):
            torch.nn.functional.interpolate(torch.ones(1, 3, 64, 64), scale_factor=4, mode="bicubic")

    def sleep_once(self) -> None:
        if next(self._turns) == STALLED_STEP:
            self.sleep()

    def python_once(self) -> None:
        if next(self._turns) == STALLED_STEP:
            self.python()

    def checkpoint(self) -> None:
        if next(self._turns) == STALLED_STEP:
            with tempfile.TemporaryFile() as file:
                torch.save([self._model.state_dict(), np.zeros(int(self._severity * 2**25))], file)

    def evaluate(self) -> None:
        if next(self._turns) == STALLED_STEP:
            with torch.no_grad():
                for _ in range(int(self._severity)):
                    self._model(self._batch[0])

    def late_import(self) -> None:
        if next(self._turns) == 1:
            importlib.import_module(next(name for name in LATE_IMPORTS if name not in sys.modules))

    def collect(self) -> None:
        if next(self._turns) % round(1 / self._severity) == 0:
            gc.collect()

    def churn(self) -> None:
        """Enough new containers that Python starts full collections by itself."""
        self._kept = [[] for _ in range(int(150_000 * self._severity))]

    def new_constant(self) -> None:
        self._compiled(torch.ones(8), f"step {next(self._turns)}")

    def new_shape(self) -> None:
        self._compiled(torch.ones(8 + next(self._turns)), "train")

    def compiled(self) -> None:
        self._compiled(torch.ones(8), "train")

    def keep(self) -> None:
        self._kept.append(torch.ones(int(self._severity * 2**18)))  # the severity is in MiB

    def all_reduce(self) -> None:
        dist.all_reduce(self._buffers[0])

    def all_gather(self) -> None:
        dist.all_gather(self._buffers[1:], self._buffers[0])


def fastest(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def nothing() -> None:
    pass


def train_step(model, optimizer, batch, faults: dict[str, Callable[[], None]]) -> None:
    faults.get("start", nothing)()
    loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
    faults.get("middle", nothing)()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    faults.get("end", nothing)()


def record(case: Case, folder: Path, rank: int) -> None:
    model, number = MODELS[case.model][0](), case.number
    if case.code == "graph-break":
        torch.compiler.reset()
        model = torch.compile(model, backend="aot_eager")
    optimizer = (torch.optim.AdamW if number % 2 else torch.optim.SGD)(model.parameters(), lr=1e-3)
    batch = next(iter(loader_of(case.model, case.scale)))
    step_seconds = fastest(lambda: train_step(model, optimizer, batch, {}))
    is_faulty = case.code != "straggler" or rank == number % 2
    faults = {case.place: getattr(Faults(case, step_seconds, model, batch), case.fault, nothing)} if is_faulty else {}
    scale = case.scale * (1 + case.severity if case.fault == "big_batch" and is_faulty else 1)
    loader = loader_of(case.model, scale, faults.get("loader", nothing))
    if case.ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, forward_sync_buffers=False)
    # With stacks, one compilation is tens of thousands of frames.
    steps = 3 if case.code == "recompilation" and case.stacks else RECORDED_STEPS
    wait, warm_steps, steps = (0, 0, 3) if case.code == "cold-start" else (1, WARM_STEPS, steps)
    options = {"stacks": case.stacks, "shapes": number % 3 == 0, "memory": case.fault in ("keep", "memory")}
    gc.collect()  # of the last case's garbage, which would be a second fault
    with ExitStack() as stack:
        for _ in range(int(case.severity) if case.code == STARVED else 0):
            stack.enter_context(busy_cores())
        profile = stack.enter_context(stepscope.profile(folder, wait=wait, warmup=warm_steps, active=steps, **options))
        for batch in itertools.islice(loader, wait + warm_steps + steps):
            train_step(model, optimizer, batch, faults)
            profile.step()


def record_all(folder: Path, rank: int, ranks: int) -> None:
    for case in cases():
        if case.ranks == ranks:
            record(case, folder / case.name, rank)


def score(folder: Path, *, is_busy: bool) -> None:
    totals, named, starved = Counter(), Counter(), 0
    for case in cases():
        codes = [finding["code"] for finding in stepscope.load(folder / case.name).summary().findings]
        if is_busy and case.code == HEALTHY:
            starved += STARVED in codes
            codes = [code for code in codes if code != STARVED]
        is_right = codes[:1] == ([] if case.code == HEALTHY else [case.code])
        totals[case.code] += 1
        named[case.code] += is_right
        if not is_right:
            print(f"miss: {case.name}: {', '.join(codes) or 'no finding'}")
    healthy, quiet = totals.pop(HEALTHY), named.pop(HEALTHY)
    for code, total in totals.items():
        print(f"{code:24}{named[code]:3} of {total}")
    print(f"The first finding names the fault in {named.total()} of {totals.total()}", end=" ")
    print(f"({named.total() / totals.total():.0%}). {healthy - quiet} of {healthy} healthy runs have a finding.")
    if is_busy:
        print(f"That is beside {STARVED}, which {starved} of them have.")


def record_missing(folder: Path) -> None:
    for ranks in (1, 2):
        group = [case for case in cases() if case.ranks == ranks]
        if any(len(list((folder / case.name).glob("*.json.gz"))) != ranks for case in group):
            for case in group:
                shutil.rmtree(folder / case.name, ignore_errors=True)
            record_with(ranks, record_all, folder)


if __name__ == "__main__":
    with recordings_folder(__doc__) as folder:
        record_missing(folder / "idle")
        with busy_cores():
            record_missing(folder / "busy")
        for load in ("idle", "busy"):
            print(f"With {load} cores:")
            score(folder / load, is_busy=load == "busy")
