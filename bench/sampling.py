"""Ways to sample Python stacks: how much time does each give to the wrong line, and what does it cost?

A mix is a loop with one kind of work on each line. A clock after each line gives the truth, in the same run.
Usage: sampling.py [SECONDS for each mix and sampler]
"""

import signal
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FrameType
from unittest import mock

import numpy as np
import torch

from stepscope.capture import sampling

INTERVAL = 0.002
DEPTH = 40  # frames above the loop, as under a training framework
FILE, FIRST_LINE = "<mix>", 5

torch.set_num_threads(1)
NAMES = {
    "np": np,
    "torch": torch,
    "time": time,
    "clock": time.perf_counter,
    "small": torch.randn(8),
    "large": torch.randn(400, 400),
    "numbers": np.random.default_rng(0).random(200_000),
    "objects": np.arange(100_000).astype(object),
}
MIXES = {
    "Python, then a small operator": ["sum(i * i for i in range(40_000))", "torch.relu(small)"],
    "brief Python among operators": ["sum(i * i for i in range(6000))", "torch.mm(large[:80], large)"],
    "`a @ b`, then Python": ["large @ large", "sum(i * i for i in range(40_000))"],
    "NumPy with the lock, and without": ["objects.sum()", "np.sort(numbers)"],
    "`a + b` with the lock, then Python": ["objects + objects", "sum(i * i for i in range(40_000))"],
    "sleep, Python and an operator": ["time.sleep(0.003)", "sum(i * i for i in range(40_000))", "large.mm(large)"],
}
Lines = Counter[int]


def loop_of(lines: list[str]) -> Callable[[int, int], list[float]]:
    """A function that runs the lines some times, under some frames, and returns the seconds of each."""
    body = "".join(f"  {line}\n  spent[{index}] -= t - (t := clock())\n" for index, line in enumerate(lines))
    source = (
        f"def loop(turns, depth):\n if depth: return loop(turns, depth - 1)\n t = clock()\n"
        f" for _ in range(turns):\n{body} return spent"
    )
    names = dict(NAMES)
    exec(compile(source, FILE, "exec"), names)

    def run(turns: int, depth: int) -> list[float]:
        names["spent"] = [0.0] * len(lines)
        return names["loop"](turns, depth)

    return run


@contextmanager
def by_thread(found: Lines, is_prompt: bool) -> Iterator[None]:
    with nullcontext() if is_prompt else mock.patch.multiple(sampling, switch_interval=mock.Mock(), wake_promptly=int):
        sampler = sampling.Sampler()
        sampler.start()
        yield
        sampler.stop()
    for thread in sampler.threads[:1]:
        for stack, length in zip(thread.stacks, np.diff([*thread.times, sampler.last_ns]).tolist(), strict=True):
            lines = [line for file, line, _ in sampler.frames_of(stack) if file == FILE]
            found[lines[-1] if lines else 0] += length


@contextmanager
def by_signal(found: Lines, timer: int, number: int, is_weighted: bool) -> Iterator[None]:
    last = time.perf_counter_ns()

    def handle(_: int, frame: FrameType | None) -> None:
        nonlocal last
        stack = []
        while frame:
            stack.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        code, instruction = next((each for each in stack if each[0].co_filename == FILE), (None, 0))
        line = next((line for _, end, line in code.co_lines() if end > instruction), 0) if code else 0
        now = time.perf_counter_ns()
        found[line] += now - last if is_weighted else 1
        last = now

    signal.signal(number, handle)
    signal.setitimer(timer, INTERVAL, INTERVAL)
    yield
    signal.setitimer(timer, 0)


SAMPLERS = {
    "SIGPROF, counted": partial(by_signal, timer=signal.ITIMER_PROF, number=signal.SIGPROF, is_weighted=False),
    "SIGALRM, by time": partial(by_signal, timer=signal.ITIMER_REAL, number=signal.SIGALRM, is_weighted=True),
    "thread": partial(by_thread, is_prompt=False),
    "ours": partial(by_thread, is_prompt=True),
}


def misplaced(found: Lines, spent: list[float]) -> float:
    """The share of the time that is given to a wrong line."""
    sampled = np.array([found[FIRST_LINE + 2 * index] for index in range(len(spent))], float)
    return float(1 - np.minimum(sampled / max(found.total(), 1), np.array(spent) / sum(spent)).sum())


def turns_in(seconds: float, loop: Callable[[int, int], list[float]]) -> int:
    loop(1, 0)
    return max(int(seconds * 3 / sum(loop(3, 0))), 1)


def print_bias(seconds: float) -> None:
    print("| Time on a wrong line |", " | ".join(SAMPLERS), "|\n|---|" + "---:|" * len(SAMPLERS))
    for name, lines in MIXES.items():
        loop, shares = loop_of(lines), []
        turns = turns_in(seconds, loop)
        for sampler in SAMPLERS.values():
            with sampler(found := Lines()):
                spent = loop(turns, DEPTH)
            shares.append(f"{misplaced(found, spent):.0%}")
        print(f"| {name} |", " | ".join(shares), "|", flush=True)


def print_overhead(seconds: float) -> None:
    """Short runs take turns, and each is compared with the unsampled one of its round."""
    loop = loop_of(["sum(i * i for i in range(20_000))", "[small + small for _ in range(400)]", "large.mm(large)"])
    turns, samplers = turns_in(0.1, loop), {"none": lambda _: nullcontext(), **SAMPLERS}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in samplers}
    for _ in range(max(int(seconds * 20), 3)):
        for name, sampler in samplers.items():
            with sampler(Lines()):
                cpu = time.process_time()
                times[name].append((sum(loop(turns, DEPTH)), time.process_time() - cpu))
    for clock, title in enumerate(("Added wall time", "Added CPU time")):
        ratios = ([a[clock] / b[clock] for a, b in zip(times[name], times["none"], strict=True)] for name in SAMPLERS)
        print(f"| {title} |", " | ".join(f"{statistics.median(each) - 1:.1%}" for each in ratios), "|")


if __name__ == "__main__":
    length = float(sys.argv[1]) if sys.argv[1:] else 4.0
    print_bias(length)
    print_overhead(length)
