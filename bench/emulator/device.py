"""The emulated accelerator: a process with one thread per stream, so that no host thread can hold its GIL."""

from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NamedTuple

from . import clock
from .counters import FORK, Counters

COMPUTE, SIDE, COLLECTIVES, TO_NEXT, FROM_PREVIOUS, TO_PREVIOUS, FROM_NEXT = STREAMS = (7, 13, 20, 24, 28, 32, 36)


class Command(NamedTuple):
    """One entry of a stream's queue. The stream does these in the order of the fields."""

    announce: tuple = ()  # counters to advance on starting
    wait_for: tuple = ()  # (counter, value) pairs
    ms: float = 0
    publish: tuple = ()  # counters to advance on ending


def progress(rank: int, stream: int) -> tuple:
    """The key of the counter of a stream's finished commands."""
    return "finished", rank, stream


class Device:
    """Create before forking. The device's process calls `serve`; the host's calls `submit` and `stop`."""

    def __init__(self, rank: int, counters: Counters) -> None:
        self._rank, self._counters = rank, counters
        self._queues = {stream: FORK.Pipe(duplex=False) for stream in STREAMS}
        self._report = FORK.Pipe(duplex=False)
        self.submitted = dict.fromkeys(STREAMS, 0)

    def submit(self, stream: int, command: Command) -> int:
        """Queue a command and return its position on the stream, counted from one."""
        self.submitted[stream] += 1
        self._queues[stream][1].send((clock.now(), *command))
        return self.submitted[stream]

    def pending(self) -> int:
        return sum(
            count - self._counters.value(progress(self._rank, s)) for s, count in self.submitted.items() if count
        )

    def stop(self) -> tuple[dict[int, list[tuple[int, int]]], list[tuple[int, int]]]:
        """Return each stream's measured (start, end) times in order, and the device's log of delays."""
        for _, writer in self._queues.values():
            writer.send(None)
        return self._report[0].recv()

    def serve(self) -> None:
        with ThreadPoolExecutor(len(STREAMS)) as pool:
            workers = {s: pool.submit(self._run_stream, s, reader) for s, (reader, _) in self._queues.items()}
        self._report[1].send(({stream: worker.result() for stream, worker in workers.items()}, clock.delays))

    def _run_stream(self, stream: int, queue: Connection) -> list[tuple[int, int]]:
        times, end = [], 0
        while message := queue.recv():
            submitted_at, announce, wait_for, ms, publish = message
            clock.note_delay(max(submitted_at, end))
            start = clock.now()
            for key in announce:
                self._counters.advance(key)
            for key, value in wait_for:
                self._counters.wait(key, value)
            clock.sleep_ms(ms)
            end = clock.now()
            times.append((start, end))
            for key in (*publish, progress(self._rank, stream)):
                self._counters.advance(key)
        return times
