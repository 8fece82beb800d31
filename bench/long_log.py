"""How long a synthetic watch log of a million steps takes to open, uncached and cached."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from synthetic_logs import write_log

STEPS = 1_000_000


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_log(Path(scratch, "run"), steps=STEPS, parts=8, extra=3 * (np.arange(STEPS) >= 600_000))
        for command in ("history", "summary"):
            environment = os.environ | {"STEPSCOPE_CACHE_DIR": f"{scratch}/{command}", "STEPSCOPE_CACHE_ANSWERS": "0"}
            for state in ("uncached", "cached"):
                began, before = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
                arguments = [sys.executable, "-m", "stepscope", command, str(folder)]
                text = subprocess.run(arguments, env=environment, check=True, capture_output=True, text=True).stdout
                cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
                print(f"{command}, {state}: {time.monotonic() - began:.2f} s, {cpu:.2f} s of CPU;", text.split("\n")[0])


if __name__ == "__main__":
    main()
