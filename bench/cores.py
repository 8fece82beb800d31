"""A cold `summary` of 3 GB on one core and on more, beside ten times what `json.load` takes on 300 MB."""

import argparse
import os
from functools import partial
from pathlib import Path

from large import generated
from measure import STEPSCOPE, WORK, Cost, interleaved, json_load, measure, read_through

LEAST_SPEED, LEAST_GAIN = 12, 1.6  # to `json.load`, and of two cores to one


def summary(trace: Path, cores: list[int], outputs: set[str]) -> Cost:
    read_through(trace)
    earlier = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)  # which the child inherits
    try:
        cost = measure([STEPSCOPE, "summary", trace, "--format", "json"])
    finally:
        os.sched_setaffinity(0, earlier)
    outputs.add(cost.output)
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="long", help="one of large.py's")
    parser.add_argument("--size", type=float, default=3, metavar="GB")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    small, large = (generated(options.shape, size) for size in (0.3, options.size))
    cores, outputs = sorted(os.sched_getaffinity(0)), set()
    counts = sorted({min(1 << power, len(cores)) for power in range(len(cores).bit_length() + 1)})
    cases = {count: partial(summary, large, cores[:count], outputs) for count in counts}
    costs = interleaved({"json.load": partial(json_load, small)} | cases, options.rounds)
    if failure := next((cost.failure for cost in costs.values() if cost.failure), None):
        raise SystemExit(failure)
    loading = costs["json.load"].seconds * large.stat().st_size / small.stat().st_size
    print(f"{large.name}: json.load would take {loading:.1f} s")
    print(f"{'cores':>5}{'seconds':>9}{'peak MB':>9}{'to json.load':>14}{'to one core':>13}")
    for count in counts:
        seconds, peak = costs[count].seconds, costs[count].peak_bytes / 1e6
        print(f"{count:5}{seconds:9.2f}{peak:9.0f}{loading / seconds:14.1f}{costs[1].seconds / seconds:13.2f}")
    print(f"Targets on two cores: {LEAST_SPEED} and {LEAST_GAIN}.")
    if len(outputs) > 1:
        raise SystemExit("the answers differ")


if __name__ == "__main__":
    main()
