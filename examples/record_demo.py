"""Records examples/demo.pt.trace.json.gz: five training steps of a small network on the CPU. Needs torch."""

import gzip
import re
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function, schedule
from torch.utils.data import DataLoader, TensorDataset


def train(raw_trace: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(32 * 7 * 7, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(TensorDataset(torch.randn(512, 3, 32, 32), torch.randint(10, (512,))), batch_size=64)
    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=1, warmup=2, active=5, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(raw_trace)),
        record_shapes=True,
    ) as profiler:
        for images, labels in loader:
            # PyTorch does not escape these quotes, so the file that it writes is not valid JSON.
            with record_function('forward "cnn"'):
                loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(raw := Path(folder) / "demo.json")
        text = re.sub(rb'("(?:host_name|traceName)": )"[^"]*"', rb'\1"demo"', raw.read_bytes())
    Path(__file__).with_name("demo.pt.trace.json.gz").write_bytes(gzip.compress(text, mtime=0))
