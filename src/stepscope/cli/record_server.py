"""`stepscope record --server`: has a running server profile itself, and summarises what it saves."""

import json
import os
import signal
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stepscope.capture.arriving_traces import POLL_S, ArrivingTraces
from stepscope.capture.profile_routes import TENSORRT_LLM, VLLM, NoReplyError, Server, ServerError, start_body
from stepscope.cli.notices import tell
from stepscope.model.display import printable
from stepscope.model.errors import FileError, UsageError, file_errors, message_of
from stepscope.model.message import joined, say

_SECONDS, _SECONDS_FOR_STEPS = 2, 10
_TIMEOUT_S = 600  # vLLM's guide warns that saving takes minutes
_PATIENCE_S = 30


def record(options: Namespace, steps: int | None) -> int:
    timeout_s = options.timeout or _TIMEOUT_S
    server, folder = Server(options.server, timeout_s), os.path.abspath(options.output)
    if not server.is_local and not os.path.isabs(options.output):
        raise UsageError(
            say(
                "{url} is another machine, and saves the traces itself: give --output the absolute path of a "
                "folder that both share",
                url=server.url,
            )
        )
    engine = None if options.dry_run else server.engine()
    body = start_body(engine, folder, steps, options.shapes, options.stacks)
    if options.dry_run:
        print(
            printable(f"POST {server.url}/start_profile {json.dumps(body)}"),
            f"POST {server.url}/stop_profile",
            sep="\n",
        )
        return 0
    if engine in (VLLM, TENSORRT_LLM) and (options.shapes or options.stacks):
        tell(f"warning: {engine} takes no request for shapes or stacks; its own settings decide")
    with file_errors(folder):
        traces = ArrivingTraces(folder)

    seconds = options.seconds or (_SECONDS_FOR_STEPS if steps else _SECONDS)
    with _deferred_signals() as signals:
        try:
            _start(server, body)
            length = f"{steps} steps or {seconds:g} s, whichever ends first" if steps else f"{seconds:g} s"
            tell(f"profiling {engine or 'the server'} for {length}; it needs requests meanwhile")
            end = time.monotonic() + seconds
            while not signals and time.monotonic() < end and not (steps and traces.sizes()):
                time.sleep(min(POLL_S, seconds))
            _stop(server, may_have_stopped=bool(steps and traces.sizes()))
        except KeyboardInterrupt:
            tell(f"the server may still be profiling; to end that, run: {server.stop_command}")
            raise

    paths = _whole_traces(traces, folder, engine, min(timeout_s, _PATIENCE_S))
    summary = [sys.executable, "-m", "stepscope", "summary", *paths]
    status = 0 if options.no_summary else subprocess.run(summary, check=False).returncode
    return 128 + signals[0] if signals else status


def _start(server: Server, body: dict[str, object]) -> None:
    try:
        server.start(body)
    except NoReplyError:
        with suppress(ServerError):  # it may have started all the same
            server.stop()
        raise


def _stop(server: Server, may_have_stopped: bool) -> None:
    tell("waiting for the server to save its traces")
    try:
        server.stop()
    except NoReplyError as error:
        raise ServerError(
            say("{error}; it may still be saving its traces, and --timeout waits longer", error=message_of(error))
        ) from error
    except ServerError as error:
        if not may_have_stopped:  # SGLang fails a second stop
            raise ServerError(
                say(
                    "{error}; if it is still profiling, run: {stop_command}",
                    error=message_of(error),
                    stop_command=server.stop_command,
                )
            ) from error


def _whole_traces(traces: ArrivingTraces, folder: str, engine: str | None, patience_s: float) -> list[str]:
    if not traces.sizes():
        tell(f"no new trace is in {folder} yet; waiting up to {patience_s:g} s")
    found = traces.wait(patience_s)
    for path in found.partial:
        tell(f"warning: {path} is not whole, or cannot be read; it is left out")
    if not found.whole:
        shared = say(
            "If the server is on another machine or in a container, it must have this folder under the same path"
        )
        own = say("vLLM saves to the torch_profiler_dir that it was started with: give that folder to --output")
        causes = [own] if engine == VLLM else [own, shared] if engine is None else [shared]
        raise FileError(folder, joined(". ", [say("no whole trace arrived"), *([] if found.partial else causes)]))
    if found.ranks < found.world_size:
        tell(
            f"warning: {found.ranks} of {found.world_size} ranks' traces arrived; other nodes may not share the folder"
        )
    tell(f"{len(found.whole)} new in {folder}")
    return found.whole


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes the first signal, so that the server's profiler can be stopped. A second one interrupts."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 1:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    earlier = {each: signal.signal(each, note) for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
