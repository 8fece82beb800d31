"""What `whatif` predicts from a recording, beside the step measured once the change is really made."""

import argparse
import gzip
import json
import shutil
import statistics
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import emulator
import gloo_pairs
from prediction_scores import Case, recorded_cases, report

WORKERS = Path(__file__).resolve().parents[2] / "shared/corpus/kineto-tb-2021-06"
RESNET = "resnet50-0-to-4-loader-workers"


def resnet_case(folder: Path) -> Case:
    """A public pair from a real GPU. Its only clock is its own step annotations."""
    sides = {folder / RESNET / "before": 0, folder / RESNET / "after": 4}
    for side, workers in sides.items():
        if not (side / "timing.txt").exists():
            side.mkdir(parents=True, exist_ok=True)
            (trace,) = (WORKERS / f"resnet50_num_workers_{workers}").glob("*.json.gz")
            shutil.copyfile(trace, side / trace.name)
            events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
            steps_us = [event["dur"] for event in events if event.get("name", "").startswith("ProfilerStep#")]
            (side / "timing.txt").write_text(json.dumps({"step_ns": statistics.mean(steps_us) * 1e3}))
    return Case(RESNET, "public", *sides, {"without": ["data-loading"]})


def record(folder: Path, pattern: str) -> list[Case]:
    """Record the pairs whose name or kind fits `pattern`, unless they are already in `folder`."""

    def chosen(name: str, kind: str) -> bool:
        return fnmatchcase(name, pattern) or fnmatchcase(kind, pattern)

    cases = [Case(*emulator.record_pair(p.name, folder)) for p in emulator.PAIRS.values() if chosen(p.name, p.kind)]
    real = [pair for pair in gloo_pairs.PAIRS.values() if chosen(pair.name, pair.kind)]
    gloo_pairs.record_missing([pair.name for pair in real], folder)
    cases += [Case(p.name, p.kind, folder / p.name / "before", folder / p.name / "after", p.whatif) for p in real]
    if chosen(RESNET, "public") and WORKERS.is_dir():
        cases.append(resnet_case(folder))
    return cases + [case for case in recorded_cases(folder) if chosen(case.name, case.kind)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="keep the recordings here, and reuse them")
    parser.add_argument("--only", metavar="PATTERN", default="*", help="a glob on a pair's name or kind")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cases = record(options.folder or Path(scratch), options.only)
        if not cases:
            sys.exit(f"No pair's name or kind fits {options.only!r}.")
        on_cuda = {case.name for case in cases if case.kind.startswith("cuda-")}
        groups = {"emulated": set(emulator.PAIRS), "real, CPU": set(gloo_pairs.PAIRS), "real, GPU": on_cuda}
        report(cases, groups)


if __name__ == "__main__":
    main()
