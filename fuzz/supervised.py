"""Tries case after case in a child process, so that a crash or a hang is a find like any other."""

import faulthandler
import gc
import multiprocessing
import resource
import signal
import time
import traceback
from pathlib import Path

from exercise import try_case, write_case

_MOST_CPU_S, _LONGEST_CASE_S = 60, 600  # a busy machine must not make a find of a sound case
_MOST_BYTES = 3 << 30


def _save(target, seed, finds, report):
    write_case(target, seed, finds / f"{target}-{seed}")
    (finds / f"{target}-{seed}.txt").write_text(report)
    print(f"FIND {finds}/{target}-{seed}: {report.splitlines()[-1][:200]}", flush=True)


def _work(target, seed, loaded, found, deadline, finds):
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    gc.freeze()
    seen = set()
    while time.time() < deadline:
        faulthandler.dump_traceback_later(_LONGEST_CASE_S, exit=True)
        signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_S)
        try:
            loaded.value += try_case(target, seed.value)
        except Exception as error:
            found.value += 1
            frames = traceback.extract_tb(error.__traceback__)
            place = (
                type(error),
                *[(each.filename, each.lineno) for each in frames if "stepscope" in each.filename][-1:],
            )
            if place not in seen:
                seen.add(place)
                _save(target, seed.value, finds, traceback.format_exc())
        seed.value += 1
    faulthandler.cancel_dump_traceback_later()


def fuzz(target: str, seconds: float, first_seed: int, finds: Path) -> tuple[str, int]:
    """Returns what was done, and the number of cases that failed."""
    processes = multiprocessing.get_context("spawn")
    seed, loaded, found = (processes.RawValue("q", value) for value in (first_seed, 0, 0))
    deadline = time.time() + seconds
    while time.time() < deadline:
        child = processes.Process(target=_work, args=(target, seed, loaded, found, deadline, finds), daemon=True)
        child.start()
        child.join()
        if child.exitcode:
            _save(target, seed.value, finds, f"it crashed or hung, with status {child.exitcode}")
            found.value += 1
            seed.value += 1
    return f"{seed.value - first_seed:,} cases from seed {first_seed}, of which {loaded.value:,} loaded", found.value
