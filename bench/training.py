"""Small real training jobs on the CPU, for the benchmarks that record with torch."""

import argparse
import datetime
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

CLASSES = 10


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(32, 128, batch_first=True), nn.Linear(128, CLASSES)

    def forward(self, sequences):
        return self.head(self.lstm(sequences)[0][:, -1])


class Branching(nn.Module):
    """Each test of a tensor breaks the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.head = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, CLASSES)

    def forward(self, values):
        values = self.first(values).relu()
        if values.sum() > 0:
            values = values * 2
        return self.head(self.second(values))


class Wrapped(nn.Module):
    """Far more Python calls than work, as under many hooks and wrappers."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Identity() for _ in range(1500)), nn.Linear(64, CLASSES))

    def forward(self, values):
        return self.layers(values)


def mlp(width: int = 512) -> nn.Module:
    return nn.Sequential(
        nn.Linear(256, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, CLASSES)
    )


def cnn() -> nn.Module:
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, CLASSES))


def transformer() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(48 * 64, CLASSES))


# Each with the shape of a sample, and a batch size that makes a step of some tens of milliseconds.
MODELS = {
    "mlp": (mlp, (256,), 512),
    "cnn": (cnn, (3, 32, 32), 32),
    "transformer": (transformer, (48, 64), 16),
    "lstm": (Recurrent, (32, 32), 64),
    "wide": (lambda: mlp(2048), (256,), 8),  # many gradients for little work
    "broken": (Branching, (64,), 64),
    "calls": (Wrapped, (64,), 8),
}


class Batches(Dataset):
    """Whole batches that are ready in memory, so that loading costs only what `prepare` does."""

    def __init__(self, model: str, scale: float, prepare: Callable[[], object]) -> None:
        _, shape, size = MODELS[model]
        size = round(size * scale)
        self.batch, self.prepare = (torch.randn(size, *shape), torch.randint(CLASSES, (size,))), prepare

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int):
        self.prepare()
        return self.batch


def loader_of(model: str, scale: float = 1, prepare: Callable[[], object] = lambda: None) -> DataLoader:
    return DataLoader(Batches(model, scale, prepare), batch_size=None)


def record_with(ranks: int, job: Callable[[Path, int, int], None], folder: Path) -> None:
    """Runs `job(folder, rank, ranks)` in new processes of one thread each, joined by Gloo on loopback if several."""
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(_rank, (ranks, job, folder, meeting), nprocs=ranks)


def _rank(rank: int, ranks: int, job: Callable[[Path, int, int], None], folder: Path, meeting: str) -> None:
    os.environ["KINETO_LOG_LEVEL"] = "6"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    if ranks > 1:
        timeout = datetime.timedelta(minutes=2)
        dist.init_process_group("gloo", f"file://{meeting}/store", timeout, world_size=ranks, rank=rank)
    job(folder, rank, ranks)
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


@contextmanager
def busy_cores() -> Iterator[None]:
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


@contextmanager
def recordings_folder(description: str) -> Iterator[Path]:
    """The one that `--keep` names, or else a temporary one."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--keep", metavar="DIR", type=Path, help="keep the recordings here, and reuse them")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        yield keep or Path(scratch)
