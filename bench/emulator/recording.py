"""Records a pair, and repeats a run that the machine disturbed."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from .pairs import PAIRS

QUIET = 0.01  # the share of a run that any one process may lose to late wake-ups


class Recording(NamedTuple):
    name: str
    kind: str
    before: Path
    after: Path
    whatif: dict

    @property
    def truth_ns(self) -> float:
        """The changed job's mean step, by its own clock."""
        return read_timing(self.after)["step_ns"]

    @property
    def noise(self) -> float:
        """The share of the more disturbed run that was lost to late wake-ups."""
        return max(read_timing(side)["noise"] for side in (self.before, self.after))


def read_timing(folder: Path) -> dict:
    return json.loads((folder / "timing.txt").read_text())


def record_pair(name: str, folder: Path, tries: int = 3) -> Recording:
    """Record into `folder/name/before` and `after`. Keep the quietest of up to `tries` runs, or what is there."""
    pair, place = PAIRS[name], folder.resolve() / name
    for side in ("before", "after"):
        if not (place / side / "timing.txt").exists():
            _record_quietest(name, side, place / side, tries)
    return Recording(name, pair.kind, place / "before", place / "after", pair.whatif)


def _record_quietest(name: str, side: str, folder: Path, tries: int) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        noise = {}
        for attempt in (Path(scratch, str(number)) for number in range(tries)):
            # A new interpreter can fork safely, and -S keeps everything but the standard library out of it.
            subprocess.run([sys.executable, "-S", "-m", "emulator", name, side, attempt], env=environment, check=True)
            noise[attempt] = read_timing(attempt)["noise"]
            if noise[attempt] <= QUIET:
                break
        shutil.rmtree(folder, ignore_errors=True)
        min(noise, key=noise.get).rename(folder)
