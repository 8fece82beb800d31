"""Builds the native harnesses under AddressSanitizer and UBSan, and runs them."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import seeds
from support import ROOT, write

_SCANNER = ("scanner", "parallel_scanner", "piece", "event_parser", "lexer", "mender", "mend_string", "window", "holes")
# A harness's sources in native/, and its seeds.
HARNESSES = {
    "scanner": ((*_SCANNER, "cell_text"), seeds.for_scanner),
    "wire": ((), seeds.for_wire),
    "opcodes": ((), seeds.for_opcodes),
    "loops": (("nesting", "longest_paths", "cell_text", "lexer"), seeds.for_loops),
}
_FLAGS = [
    "-std=c++17",
    "-pthread",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-D_GLIBCXX_ASSERTIONS",
]
# Tracing comparisons costs more than it gives where there is a dictionary.
_GUIDED = ["-O2", "-g1", "-fsanitize=fuzzer", "-fno-sanitize-coverage=trace-cmp,stack-depth"]
_WORDS = ROOT / "fuzz/words.dict"


def _build(name, folder, compiler, flags, advice, *more):
    """As one unit, since most of the time goes to the standard headers."""
    sources = [*(ROOT / f"native/{each}.cpp" for each in HARNESSES[name][0]), ROOT / f"fuzz/{name}.cpp", *more]
    unit = write(folder / f"{name}.cpp", "".join(f'#include "{source}"\n' for source in sources).encode())
    command = [compiler, *_FLAGS, *flags, f"-I{ROOT / 'native'}", unit, "-o", unit.with_suffix("")]
    if not shutil.which(compiler) or subprocess.run(command).returncode:
        raise SystemExit(f"cannot build the {name} harness with {compiler}. {advice}")
    return unit.with_suffix("")


def _write_seeds(name, folder):
    return [write(folder / f"seed{number}", data) for number, data in enumerate(HARNESSES[name][1]())]


def seeded_pass(name: str, count: int, folder: Path) -> subprocess.CompletedProcess:
    """The same inputs every time, with no more than the compiler that installs stepscope."""
    advice = "It needs that compiler's sanitizer libraries, such as libasan and libubsan."
    program = _build(name, folder, os.environ.get("CXX", "c++"), ["-O0", "-g1"], advice, ROOT / "fuzz/seeded.cpp")
    command = [program, str(count), _WORDS, folder / "last-input", *_write_seeds(name, folder)]
    # The leak check needs ptrace, which containers often forbid. `make fuzz` keeps it.
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})


def fuzz(name: str, seconds: float, seed: int, finds: Path) -> tuple[str, int]:
    """Stops at the first find. Inputs that reached new code are kept for the next run."""
    folder, advice = finds.parent, "Install clang with libFuzzer; on Debian: apt install clang libclang-rt-dev"
    program = _build(name, folder, "clang++", _GUIDED, advice)
    _write_seeds(name, corpus := folder / f"{name}-corpus")
    options = {"max_total_time": int(seconds), "seed": seed, "dict": _WORDS, "max_len": 2500, "timeout": 60}
    options |= {"artifact_prefix": f"{finds}/{name}-", "print_final_stats": 1, "entropic_scale_per_exec_time": 1}
    with open(log := folder / f"{name}.log", "wb") as file:
        flags = [f"-{key}={value}" for key, value in options.items()]
        status = subprocess.run([program, *flags, corpus], stderr=file).returncode
    if status:
        print(f"FIND: see the end of {log}", flush=True)
    counts = re.findall(r"number_of_executed_units: (\d+)", log.read_text(errors="replace"))
    return f"{sum(map(int, counts)):,} executions", int(status != 0)
