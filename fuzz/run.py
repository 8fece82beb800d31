"""Fuzzes the readers: `make fuzz`. Finds are saved in build/fuzz/finds."""

import argparse
import os
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "bench")]


def _fuzz(fuzzer, name, *, seconds, seed, finds):
    began, busy_before = time.time(), sum(os.times()[:4])
    done, failed = fuzzer(name, seconds, seed, finds)
    took, busy = time.time() - began, sum(os.times()[:4]) - busy_before
    print(f"{name}: {done}; {failed} failed; {took:.0f} s, {busy:.0f} s of CPU", flush=True)
    return failed


def main():
    import sanitized
    import supervised
    from cases import TARGETS
    from exercise import exercise

    fuzzers = dict.fromkeys(sanitized.HARNESSES, sanitized.fuzz) | dict.fromkeys(TARGETS, supervised.fuzz)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(fuzzers)} (default: all, in turn)")
    parser.add_argument("--seconds", type=int, default=600, help="for each target (default: 600)")
    parser.add_argument("--total", type=int, metavar="SECONDS", help="for the whole run, shared evenly by the targets")
    parser.add_argument("--jobs", type=int, default=1, help="how many targets to work on at once")
    parser.add_argument("--seed", type=int, default=random.randrange(1, 10**9))
    parser.add_argument("--replay", type=Path, metavar="FIND", help="put one saved folder through every view")
    options = parser.parse_args()
    if unknown := [name for name in options.targets if name not in fuzzers]:
        parser.error(f"there is no target {unknown[0]!r}")
    if min(options.seconds, options.jobs) < 1:
        parser.error("--seconds and --jobs must be at least 1")
    if options.replay:
        print("answered" if exercise(options.replay) else "refused")
        return 0
    (finds := ROOT / "build/fuzz/finds").mkdir(parents=True, exist_ok=True)
    names = options.targets or list(fuzzers)
    seconds = options.total // -(-len(names) // options.jobs) if options.total else options.seconds
    fuzz = partial(_fuzz, seconds=max(seconds, 1), seed=options.seed, finds=finds)
    with ProcessPoolExecutor(options.jobs) as pool:
        return int(sum(pool.map(fuzz, map(fuzzers.get, names), names)) > 0)


if __name__ == "__main__":
    sys.exit(main())
