"""How long commands take to end after Ctrl-C, at random moments of long work, and whether they leave anything.

    python bench/interrupts.py LARGE_TRACE MANY_RANKS [--moments N] [--within SECONDS] [--only NAME...]

`generate_long.py` and `generate_ranks.py` make the inputs. The delay runs until the last process of the job has ended.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

from measure import STEPSCOPE, WORK

_PROMISED_S = 1.0
_PYTHON_STARTS_S = 0.25  # before that, the interpreter's own handler may still be in place
_BUDGET = 'version = 1\n[step_time]\nmax = "1 ms"\n'
_QUERY = "select sum(hash(a.range + b.range)) from range(10000000) a, range(10000000) b, steps"


def commands(trace: str, ranks: str) -> dict[str, list[str]]:
    return {
        "summary": ["summary", trace],
        "ops": ["ops", trace, "--format", "json"],
        "sql": ["sql", trace, _QUERY],
        "find": ["find", trace, "--contains", "absent", "--all-files"],
        "chrome": ["export", trace, "-o", "out/a.json"],
        "folded": ["export", trace, "-o", "out/a.folded"],
        "parquet": ["export", trace, "-o", "out/a.parquet"],
        "repair": ["repair", trace, "-o", "out/a.json"],
        "html": ["report", trace, "-o", "out/a.html"],
        "xlsx": ["report", trace, "-o", "out/a.xlsx"],
        "diff": ["diff", trace, trace],
        "check": ["check", trace, "--budget", "budget.toml", "--junit", "out/a.xml"],
        "serve": ["serve", trace, "--port", "0"],
        "ls-ranks": ["ls", ranks],
        "summary-ranks": ["summary", ranks],
        "stragglers-ranks": ["stragglers", ranks],
    }


def interrupt(arguments: list[str], after_s: float, cache: str) -> tuple[float, str] | None:
    """The delay and what was wrong, or None if the command ended first."""
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        (out := Path(folder, "out")).mkdir()
        Path(folder, "budget.toml").write_text(_BUDGET)
        with subprocess.Popen(
            [STEPSCOPE, *arguments],
            cwd=folder,
            env=os.environ | {"STEPSCOPE_CACHE_DIR": cache, "STEPSCOPE_CACHE_ANSWERS": "0", "TMPDIR": str(out)},
            stdout=subprocess.PIPE if arguments[0] == "serve" else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        ) as process:
            if process.stdout:
                threading.Thread(target=_ask, args=[process.stdout.readline().split()[-1]], daemon=True).start()
            with suppress(subprocess.TimeoutExpired):
                process.wait(after_s)
                return None
            was_written, began = set(out.glob("a.*")), time.perf_counter()
            os.killpg(process.pid, signal.SIGINT)
            said = process.communicate()[1].replace("Press Ctrl-C to stop.\n", "")
            delay = time.perf_counter() - began
        left = {*out.iterdir(), *Path(cache).iterdir()} - was_written - {*Path(cache).glob("*.stepscope-cache")}
    faults = [f"status {process.returncode}"] * (process.returncode != 130) + [f"said {said!r}"] * bool(said)
    return delay, "; ".join(faults + [f"left {path.name}" for path in left])


def _ask(url: str) -> None:
    with suppress(OSError):
        while True:
            with suppress(urllib.error.HTTPError):
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}api/view?page=summary")
            time.sleep(0.2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=os.path.abspath)
    parser.add_argument("ranks", type=os.path.abspath)
    parser.add_argument("--moments", type=int, default=4)
    parser.add_argument("--within", type=float, default=20)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--cache", type=os.path.abspath, help="a filled one, so that the moments fall after the read")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or the commands could inherit it ignored
    chance, worst, has_failed = random.Random(0), 0.0, False
    for name, arguments in commands(options.trace, options.ranks).items():
        if options.only and name not in options.only:
            continue
        shown = []
        for part in range(options.moments):
            moment = _PYTHON_STARTS_S + options.within * (part + chance.random()) / options.moments
            with tempfile.TemporaryDirectory(dir=WORK) as empty:
                outcome = interrupt(arguments, moment, options.cache or empty)
            if outcome is None:
                shown.append(f"over by {moment:.1f} s")
                break
            shown.append(f"{outcome[0]:.2f} s at {moment:.1f} s {outcome[1]}".strip())
            worst, has_failed = max(worst, outcome[0]), has_failed or bool(outcome[1])
        print(f"{name:17}", ", ".join(shown), flush=True)
    print(f"worst delay: {worst:.2f} s")
    return int(has_failed or worst > _PROMISED_S)


if __name__ == "__main__":
    sys.exit(main())
