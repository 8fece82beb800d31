"""What `whatif` predicts from a real recording, beside the step measured once the change is really made."""

import itertools
import shutil
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
from training import MODELS, loader_of, record_with, recordings_folder

import stepscope

ROUNDS, WARM_STEPS, RECORDED_STEPS = 11, 2, 6
WORKERS = Path(__file__).resolve().parents[2] / "shared/corpus/kineto-tb-2021-06"


class Waits(NamedTuple):
    """What one rank adds to a real training step, in seconds. Waits cost the same on a noisy machine."""

    loader: float = 0
    slow: float = 0.04
    side: float = 0
    host: float = 0


class Change(NamedTuple):
    name: str
    before: list[Waits]  # by rank
    after: list[Waits]
    whatif: dict


CHANGES = [
    Change("slow loader removed", [Waits(loader=0.04)], [Waits()], {"without": ["data-loading"]}),
    Change("slow operator halved", [Waits(slow=0.08)], [Waits()], {"scale": {"bench::slow": 0.5}}),
    Change("straggler fixed", [Waits(), Waits(host=0.04)], [Waits(), Waits()], {"without": ["stragglers"]}),
    Change(
        "faster rank's operator halved",
        [Waits(slow=0, side=0.04), Waits(slow=0.08)],
        [Waits(slow=0, side=0.02), Waits(slow=0.08)],
        {"scale": {"bench::side": 0.5}},
    ),
]


def waiting(values: torch.Tensor, seconds: float) -> torch.Tensor:
    time.sleep(seconds)
    return values.clone()


slow = torch.library.custom_op("bench::slow", waiting, mutates_args=())
side = torch.library.custom_op("bench::side", waiting, mutates_args=())


def record(waits: Waits, folder: Path, ranks: int) -> None:
    model = MODELS["cnn"][0]()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    if ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, forward_sync_buffers=False)
    loader = loader_of("cnn", 0.5, lambda: time.sleep(waits.loader))
    with stepscope.profile(folder, wait=1, warmup=WARM_STEPS, active=RECORDED_STEPS) as profile:
        for images, labels in itertools.islice(loader, 1 + WARM_STEPS + RECORDED_STEPS):
            if waits.host:
                time.sleep(waits.host)
            if waits.slow:
                images = slow(images, waits.slow)
            if waits.side:
                images = side(images, waits.side)
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            profile.step()


def place(folder: Path, change: Change, when: str, turn: int) -> Path:
    return folder / change.name.replace(" ", "-").replace("'", "") / f"{when}{turn}"


def record_all(folder: Path, rank: int, ranks: int) -> None:
    for turn, change in itertools.product(range(ROUNDS), CHANGES):
        if len(change.before) == ranks:
            # Before and after take turns to go first, so that drift favours neither.
            for when in ("before", "after")[:: 1 if turn % 2 else -1]:
                record(getattr(change, when)[rank], place(folder, change, when, turn), ranks)


def median_ms(rows: list[dict], column: str) -> float:
    return statistics.median(row[column] for row in rows) / 1e6


def compare(name: str, befores: list[Path], afters: list[Path], whatif: dict) -> None:
    def counted_steps(paths: list[Path]) -> list[dict]:
        rows = [row for path in paths for row in stepscope.load(path).whatif(**whatif).rows("prediction")]
        return [row for row in rows if row["set_aside"] is None]

    steps = counted_steps(befores)
    before, replayed, predicted = (median_ms(steps, f"{each}_ns") for each in ("measured", "replayed", "predicted"))
    after = median_ms(counted_steps(afters), "measured_ns")
    print(f"{name:32}{before:9.1f}{replayed:9.1f}{predicted:10.1f}{after:9.1f}", end="")
    print(f"{after / before - 1:+9.1%}{predicted / after - 1:+8.1%}")


def score(folder: Path) -> None:
    print(f"{'median step, ms':32}{'before':>9}{'replayed':>9}{'predicted':>10}{'after':>9}{'change':>9}{'error':>8}")
    for change in CHANGES:
        paths = ([place(folder, change, when, turn) for turn in range(ROUNDS)] for when in ("before", "after"))
        compare(change.name, *paths, change.whatif)
    if WORKERS.is_dir():
        paths = ([WORKERS / f"resnet50_num_workers_{count}"] for count in (0, 4))
        compare("ResNet-50, 0 to 4 loader workers", *paths, {"without": ["data-loading"]})


if __name__ == "__main__":
    with recordings_folder(__doc__) as folder:
        for ranks in (1, 2):
            group = [change for change in CHANGES if len(change.before) == ranks]
            places = [place(folder, *each) for each in itertools.product(group, ("before", "after"), range(ROUNDS))]
            if any(len(list(each.glob("*.json.gz"))) != ranks for each in places):
                for each in places:
                    shutil.rmtree(each, ignore_errors=True)
                record_with(ranks, record_all, folder)
        score(folder)
