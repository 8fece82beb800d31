"""Fuzzes the readers: `make fuzz`. Finds are saved in build/fuzz/finds."""

import argparse
import os
import random
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "bench")]


def main():
    import sanitized
    import supervised
    from cases import TARGETS
    from exercise import exercise

    fuzzers = dict.fromkeys(sanitized.HARNESSES, sanitized.fuzz) | dict.fromkeys(TARGETS, supervised.fuzz)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(fuzzers)} (default: all, in turn)")
    parser.add_argument("--seconds", type=int, default=600, help="for each target (default: 600)")
    parser.add_argument("--seed", type=int, default=random.randrange(1, 10**9))
    parser.add_argument("--replay", type=Path, metavar="FIND", help="put one saved folder through every view")
    options = parser.parse_args()
    if unknown := [name for name in options.targets if name not in fuzzers]:
        parser.error(f"there is no target {unknown[0]!r}")
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    if options.replay:
        print("answered" if exercise(options.replay) else "refused")
        return 0
    (finds := ROOT / "build/fuzz/finds").mkdir(parents=True, exist_ok=True)
    failures = 0
    for name in options.targets or fuzzers:
        began, busy_before = time.time(), sum(os.times()[:4])
        done, failed = fuzzers[name](name, options.seconds, options.seed, finds)
        took, busy = time.time() - began, sum(os.times()[:4]) - busy_before
        print(f"{name}: {done}; {failed} failed; {took:.0f} s, {busy:.0f} s of CPU", flush=True)
        failures += failed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
