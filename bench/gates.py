"""Real CPU recordings through a 5% gate: how often do identical runs fail it, and 20% slowdowns get past it?"""

import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from training import MODELS, loader_of, record_with, recordings_folder

import stepscope

PAIRS, RUNS, STEPS = 20, 15, 5
SLOWDOWN = 0.2
_MODELS = ("mlp", "cnn", "transformer", "lstm")
# Operators that the models do not use, and one that they do.
_PLANTED = {
    "aten::cumsum": lambda x: x.cumsum(1),
    "aten::erfinv": torch.erfinv,
    "aten::lgamma": torch.lgamma,
    "aten::sinh": torch.sinh,
    "aten::mm": lambda x: torch.mm(x, x),
}


def case(pair: int) -> tuple[str, str]:
    return _MODELS[pair % len(_MODELS)], list(_PLANTED)[pair % len(_PLANTED)]


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def record_pair(folder: Path, pair: int) -> None:
    name, planted = case(pair)
    model, batches, data = MODELS[name][0](), iter(loader_of(name)), torch.rand(192, 192)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

    def step(extra_calls: int = 0) -> None:
        inputs, labels = next(batches)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        for _ in range(extra_calls):
            _PLANTED[planted](data)
        optimizer.step()

    # Timed in turns, so that a slow spell of the machine falls on both, and with the profiler's own cost.
    with torch.profiler.profile():
        costs = [(seconds(step), seconds(lambda: [_PLANTED[planted](data) for _ in range(10)]) / 10) for _ in range(15)]
    calls = round(SLOWDOWN * statistics.median(whole / one for whole, one in costs))
    for run, side in itertools.product(range(RUNS), ("before", "same", "slower")):
        with stepscope.profile(
            folder / f"{pair}/{side}/{run}", wait=0, warmup=1, active=STEPS, stacks=False
        ) as profile:
            for _ in range(1 + STEPS):
                step(calls * (side == "slower"))
                profile.step()


def record_all(folder: Path, *_: int) -> None:
    for pair in range(PAIRS):
        record_pair(folder, pair)


def score(folder: Path) -> None:
    for label, runs in (("one run a side", "0"), (f"{RUNS} runs a side, in turns", "*")):
        false_alarms, caught, named, sizes = 0, 0, 0, []
        for pair in range(PAIRS):
            before, same, slower = (stepscope.load(folder / f"{pair}/{s}/{runs}") for s in ("before", "same", "slower"))
            false_alarms += not before.diff(same, fail_above="5%").passed
            result = before.diff(slower, fail_above="5%")
            caught += not result.passed
            named += not result.passed and result.rows("moved_ops")[0]["name"] == case(pair)[1]
            sizes.append(result.rows("change")[0]["change_share"])
        print(
            f"{label}: {false_alarms} of {PAIRS} identical pairs fail; {caught} of {PAIRS} slowdowns "
            f"(median {statistics.median(sizes):.0%}) fail, {named} with the planted operator first"
        )


if __name__ == "__main__":
    with recordings_folder(__doc__) as folder:
        if not (folder / f"{PAIRS - 1}/slower/{RUNS - 1}").exists():
            record_with(1, record_all, folder)
        score(folder)
