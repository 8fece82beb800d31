"""The loop of record, fix and diff, with default flags, on real frameworks. `make frameworks` installs them.

Each saving is compared with the one that the job's own clock measures, with no profiler.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import stepscope

JOB = Path(__file__).resolve().with_name("framework_job.py")
FAULTS = {
    "trainer": ("data-in-workers", "host"),
    "lightning": ("data", "host"),
    "accelerate": ("data", "host"),
    "ddp": ("data", "host"),
    "fsdp2": ("data", "host"),
    "compiled": ("shapes", "data"),
    "branching": ("break",),
    "generate": ("processor", "host"),
}
CLOSE = 0.15
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "KINETO_LOG_LEVEL": "6", "GLOO_SOCKET_IFNAME": "lo"}


def run(folder: Path, framework: str, *arguments: str, recording: Path | None = None) -> None:
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher * (framework in ("ddp", "fsdp2")), str(JOB), framework, *arguments]
    if recording:
        command = [sys.executable, "-m", "stepscope", "record", "-o", str(recording), "--no-summary", "--", *command]
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{framework} failed:\n{done.stderr[-3000:]}")


def recorded(folder: Path, framework: str, fault: str) -> stepscope.Run:
    if not (recording := folder / f"{framework}-{fault}").exists():
        run(folder, framework, fault, recording=recording)
    return stepscope.load(recording)


def true_saving(folder: Path, framework: str, fault: str) -> float:
    if not (times := folder / f"{framework}-{fault}.times").exists():
        run(folder, framework, fault, str(times))
    faulty, fixed = json.loads(times.read_text())
    return faulty - fixed


def line_of(fault: str) -> int:
    comments = (line.partition("  # ")[2].split(", ") for line in JOB.read_text().splitlines())
    return next(number for number, faults in enumerate(comments, 1) if fault in faults)


def judged(folder: Path, framework: str, fault: str) -> tuple[bool, bool, float | None]:
    """Whether the line is right, whether `diff` says faster, and the saving's error if one is given."""
    before, after = (recorded(folder, framework, each) for each in (fault, "none"))
    first = next(iter(before.summary(source_root=str(JOB.parent)).findings), {})
    line, saving = (first.get("source") or {}).get("line"), first.get("saving_ns")
    verdict, truth = before.diff(after).rows("change")[0]["outcome"], true_saving(folder, framework, fault)
    error = saving / truth - 1 if saving else None
    print(
        f"{framework:11}{fault:16}{first.get('code', 'no finding'):17}line {line} of {line_of(fault)}, {verdict}, "
        + (f"saves {saving / 1e6:.1f}" if saving else "no saving given")
        + f" of {truth / 1e6:.1f} ms",
        flush=True,
    )
    return line == line_of(fault), verdict == "faster", error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", default=list(FAULTS))
    parser.add_argument("--keep", metavar="DIR", type=Path, help="keep the recordings here, and reuse them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(options.keep or scratch).resolve()).mkdir(exist_ok=True)
        results = [judged(folder, each, fault) for each in options.frameworks for fault in FAULTS[each]]
    lines, faster, errors = zip(*results, strict=True)
    errors = [abs(error) for error in errors if error is not None]
    print(f"Of {len(results)} faults, the line is right in {sum(lines)}, and diff says faster in {sum(faster)}.")
    close = sum(error <= CLOSE for error in errors)
    print(f"Of {len(errors)} savings, {close} are within {CLOSE:.0%}; the median error is {median(errors):.0%}.")
