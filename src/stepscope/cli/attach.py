"""`stepscope attach`: a trace from a running job that is prepared for it, and sampled stacks from any other."""

import os
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress

from stepscope.cli import launching
from stepscope.cli.notices import tell
from stepscope.model.display import printable
from stepscope.model.errors import FileError, UsageError, cause_of, file_errors
from stepscope.model.message import say

EXIT_STATUS = "Exit status: 0 if it got a trace or stacks; 2 otherwise."
_POLL_S, _ASK_AGAIN_S, _SETTLE_S = 0.1, 2, 10
_SHOWN_LINES, _SHOWN_THREADS = 8, 8


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(_handler=attach)
    parser.add_argument("pid", metavar="PID", type=launching.count, help="the process, or its launcher")
    prepared = parser.add_argument_group("a job under `watch` or `record --on-signal`")
    prepared.add_argument(
        "--timeout", metavar="S", type=launching.count, default=120, help="how long to wait for it (default: 120)"
    )
    prepared.add_argument("--no-summary", action="store_true", help="print only the traces' paths")
    other = parser.add_argument_group("any other Python process")
    other.add_argument(
        "--seconds", metavar="S", type=launching.count, default=5, help="how long to sample it (default: 5)"
    )
    other.add_argument("-o", "--output", metavar="FILE", help="keep the samples, as folded stacks for a flame graph")
    other.add_argument("--source-root", metavar="DIR", help="where to read .py files (default: the working directory)")


def attach(options: Namespace) -> int:
    import psutil

    from stepscope.capture import prepared, watch_requests

    try:
        process = psutil.Process(options.pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            raise psutil.ZombieProcess(options.pid)
    except psutil.Error as error:
        raise UsageError(say("there is no running process {pid}", pid=options.pid)) from error
    # A shell that started the job knows nothing of it, so the nearest descendants that do are asked.
    generation = [process]
    while generation:
        pids = [each.pid for each in generation if each.pid != os.getpid()]
        watched = set(filter(None, map(watch_requests.folder_of, pids)))
        recorded = {pid: folder for pid in pids if (folder := prepared.recording_folder(pid))}
        if len(folders := watched or set(recorded.values())) > 1:
            raise UsageError(say("process {pid} has started several jobs: give a process of one", pid=options.pid))
        if watched:
            return _report(_from_watched(folders.pop(), options.timeout, process.is_running), options)
        if recorded:
            return _report(_from_recorded(folders.pop(), list(recorded), options.timeout, process.is_running), options)
        parents, generation = generation, []
        for parent in parents:
            with suppress(psutil.Error):
                generation += [] if _is_python(parent.name()) else parent.children()
    return _sample(options)


def _is_python(name: str) -> bool:
    return name.lower().startswith(("python", "pypy"))


def _from_watched(folder: str, timeout_s: int, is_running: Callable[[], bool]) -> list[str]:
    import glob
    import shlex

    from stepscope.capture import watch_requests
    from stepscope.capture.arriving_traces import ArrivingTraces
    from stepscope.knowledge import hang_dump, watch_log

    def captures() -> set[str]:
        return set(glob.glob(os.path.join(glob.escape(folder), watch_log.CAPTURES, "*-requested", "*.json.gz")))

    def ask() -> tuple[str, float]:
        with file_errors(folder, writing=True):
            return watch_requests.ask(folder), time.monotonic()

    earlier = captures()
    reply, asked_at = ask()

    def has_arrived() -> bool:
        nonlocal reply, asked_at
        if time.monotonic() > asked_at + _ASK_AGAIN_S and not os.path.exists(reply):
            reply, asked_at = ask()
        return bool(captures() - earlier)

    tell(f"asked the job that is watched into {folder} for a trace; waiting up to {timeout_s} s")
    if not _wait(has_arrived, timeout_s, is_running):
        has_hung = glob.glob(os.path.join(glob.escape(folder), hang_dump.FOLDER, "*.hang"))
        quoted = shlex.quote(folder)
        advice = (
            say("; it has saved a hang: run `stepscope hang {quoted}`", quoted=quoted)
            if has_hung
            else _why_none(is_running)
        )
        raise FileError(folder, say("no trace arrived{advice}", advice=advice))
    return ArrivingTraces(os.path.dirname(min(captures() - earlier)), is_new=True).wait(_SETTLE_S).whole


def _from_recorded(folder: str, pids: list[int], timeout_s: int, is_running: Callable[[], bool]) -> list[str]:
    from stepscope.capture import prepared
    from stepscope.capture.arriving_traces import ArrivingTraces

    traces = ArrivingTraces(folder)
    for pid in pids:
        try:
            os.kill(pid, prepared.request_signal())
        except OSError as error:
            raise UsageError(say("cannot signal process {pid}: {cause}", pid=pid, cause=cause_of(error))) from error
    tell(f"asked the job that records into {folder} for a trace; waiting up to {timeout_s} s")
    if not _wait(lambda: bool(traces.sizes()), timeout_s, is_running):
        raise FileError(folder, say("no trace arrived{advice}", advice=_why_none(is_running)))
    return traces.wait(_SETTLE_S).whole


def _wait(has_arrived: Callable[[], bool], timeout_s: int, is_running: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + timeout_s
    while not has_arrived() and is_running() and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return has_arrived()


def _why_none(is_running: Callable[[], bool]) -> str:
    if not is_running():
        return say(": the job has ended")
    return say(": the job must take a few steps first. The request stands, and a longer --timeout waits for it")


def _report(paths: list[str], options: Namespace) -> int:
    import subprocess

    if not paths:
        raise UsageError(say("a trace arrived, but it is not whole"))
    for path in paths:
        print(printable(path), file=sys.stdout if options.no_summary else sys.stderr)
    root = ["--source-root", options.source_root] if options.source_root else []
    summary = [sys.executable, "-m", "stepscope", "summary", *root, *paths]
    return 0 if options.no_summary else subprocess.run(summary, check=False).returncode


def _sample(options: Namespace) -> int:
    import shutil
    import tempfile
    from collections import Counter, defaultdict

    from stepscope.capture import py_spy
    from stepscope.findings.source import locate_stack
    from stepscope.model.units import counted, percent
    from stepscope.render.screen import Screen
    from stepscope.sources.code import SourceRoot

    if not options.seconds:
        raise UsageError(say("--seconds must be at least 1"))
    tell(
        f"process {options.pid} is not known to be under `stepscope watch` or `stepscope record --on-signal`, so "
        "Python stacks are all that can be had from it: no operators, kernels or steps"
    )
    with tempfile.TemporaryDirectory() as scratch:
        stacks = py_spy.sample(options.pid, options.seconds, path := os.path.join(scratch, "stacks"))
        if options.output:
            with file_errors(options.output, writing=True):
                shutil.copyfile(path, options.output)
    root, threads = SourceRoot(options.source_root), defaultdict[str, Counter[tuple[str, str, str]]](Counter)
    for (thread, frames), count in stacks.items():
        own = locate_stack(frames, root)
        innermost = f"{frames[0].function} ({os.path.basename(frames[0].file)}:{frames[0].line})" if frames else ""
        place = (f"{own.file}:{own.line}", (own.text or "").strip()) if own else ("", "")
        threads[thread][*place, innermost] += count
    screen = Screen(sys.stdout)
    ordered = sorted(threads.items(), key=lambda pair: (pair[0] != "MainThread", not any(key[0] for key in pair[1])))
    for thread, lines in ordered[:_SHOWN_THREADS]:
        screen.line((thread, "bold"), (f"  {counted(lines.total(), 'sample')}", "dim"))
        rows = ([percent(count / lines.total()), *place] for place, count in lines.most_common(_SHOWN_LINES))
        screen.grid([["share", "your line", "code", "running"], *rows], [True, False, False, False])
        screen.line()
    if len(ordered) > _SHOWN_THREADS:
        screen.line(f"{counted(len(ordered) - _SHOWN_THREADS, 'more thread')}: --output keeps every sample.")
    return 0
