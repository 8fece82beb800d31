"""How long each `on_trace_ready` stalls a job with a 150 MB trace; and whether the peers can read what ours wrote."""

import argparse
import gzip
import statistics
import tempfile
import time
from pathlib import Path

import torch
from measure import WORK, measure
from summary import TB_PROFILER
from torch.profiler import ProfilerActivity, profile, schedule, tensorboard_trace_handler

import stepscope

# Its overview needs a GPU, so it only parses.
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
assert len(TraceAnalysis(trace_dir=sys.argv[1]).t.get_trace(0))
"""


def stall(handler, steps: int, layers: int) -> float:
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))
    seconds = []

    def timed(profiler) -> None:
        started = time.perf_counter()
        handler(profiler)
        seconds.append(time.perf_counter() - started)

    settings = {"record_shapes": True, "schedule": schedule(wait=0, warmup=1, active=steps, repeat=1)}
    with profile(activities=[ProfilerActivity.CPU], on_trace_ready=timed, **settings) as profiler:
        for _ in range(steps + 1):
            model(torch.ones(2, 4)).sum().backward()
            profiler.step()
    return seconds[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        folder = Path(name)
        handlers = {
            "torch": tensorboard_trace_handler(f"{name}/torch", use_gzip=True),
            "stepscope": stepscope.trace_handler(folder / "ours"),
        }
        rounds = [{key: stall(handler, 40, 225) for key, handler in handlers.items()} for _ in range(options.rounds)]
        theirs, ours = (statistics.median(each[key] for each in rounds) for key in handlers)
        size = len(gzip.decompress(next((folder / "ours").iterdir()).read_bytes()))
        print(f"{size / 1e6:.0f} MB: torch's handler {theirs:.2f} s, ours {ours:.2f} s ({ours / theirs:.2f} times)")
        if options.peers:
            stall(stepscope.trace_handler(folder / "small"), 3, 5)
            [small] = (folder / "small").iterdir()
            for peer, arguments in (("HTA", [HTA, small.parent]), ("torch-tb-profiler", [TB_PROFILER, small, folder])):
                print(f"{peer} reads our file: {measure([options.peers, '-c', *arguments]).failure or 'yes'}")
