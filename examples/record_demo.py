"""Records demo.pt.trace.json.gz: five steps of train.py, as PyTorch's own export writes them. Needs torch.

The trace names lines of train.py, so run this again after changing that.
"""

import gzip
import re
import tempfile
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, schedule
from train import train


def record(raw_trace: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=1, warmup=2, active=5, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(raw_trace)),
        record_shapes=True,
        with_stack=True,
    ) as profiler:
        train(profiler.step)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(raw := Path(folder) / "demo.json")
        text = re.sub(rb'("(?:host_name|traceName)": )"[^"]*"', rb'\1"demo"', raw.read_bytes())
    Path(__file__).with_name("demo.pt.trace.json.gz").write_bytes(gzip.compress(text, mtime=0))
