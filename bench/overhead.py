"""The estimated cost of recording stacks and shapes, against the same steps recorded without them."""

import tempfile
from pathlib import Path
from statistics import median

import torch
from torch import nn
from training import Wrapped

import stepscope

ROUNDS, STEPS = 7, 5


def trained(model: nn.Module, inputs: torch.Tensor):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> None:
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def increment(number: int) -> int:
    return number + 1


def jobs() -> dict:
    layers = nn.Sequential(*(layer for _ in range(60) for layer in (nn.Linear(16, 16), nn.ReLU())))
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 6)
    small, weights = trained(nn.Linear(16, 16), torch.randn(4, 16)), torch.randn(1000)
    return {
        "small layers": trained(layers, torch.randn(4, 16)),
        "transformer": trained(encoder, torch.randn(2, 4, 16)),
        "wrappers": trained(Wrapped(), torch.randn(8, 64)),
        "Python calls": lambda: (small(), [increment(number) for number in range(10_000)]),
        "loop over a tensor": lambda: (small(), [weight.item() for weight in weights]),
    }


def step_times(step, **options: bool) -> tuple[int, int]:
    """The median step as recorded, and as predicted without the cost of recording."""
    with tempfile.TemporaryDirectory() as folder:
        with stepscope.profile(Path(folder), warmup=2, active=STEPS, **options) as profile:
            for _ in range(2 + STEPS):
                step()
                profile.step()
        rows = stepscope.load(folder, cache=False).whatif(without="profiler-overhead").rows("prediction")
    return median(row["measured_ns"] for row in rows), median(row["predicted_ns"] for row in rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    errors, uncorrected = [], []
    for name, step in jobs().items():
        for option in ("stacks", "shapes"):
            rounds = [(step_times(step)[0], *step_times(step, **{option: True})) for _ in range(ROUNDS)]
            plain, recorded, predicted = (median(times) / 1e6 for times in zip(*rounds, strict=True))
            errors.append(abs(predicted / plain - 1))
            uncorrected.append(abs(recorded / plain - 1))
            print(f"{name:20}{option:8}{recorded:7.2f} ms; without, {plain:.2f} measured and {predicted:.2f} predicted")
    for label, values in (("With the estimate", errors), ("Without it", uncorrected)):
        print(f"{label}: median error {median(values):.0%}, largest {max(values):.0%}")
