"""Samples the Python stacks of this process's threads, from a thread of its own. bench/sampling.py says why."""

import _thread
import gc
import os
import random
import sys
import threading
import time
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, compress
from operator import call
from types import CodeType, FrameType
from typing import Any

NO_STACK = -1
Frame = tuple[str, int, str]  # file, running line, function

_OWN_FOLDER = os.path.dirname(__file__) + os.sep
_PROFILER_CALLS = ("profile.start", "profile.step", "profile._finish")  # time in these is no line's
_INTERVAL_NS = 2_000_000
_SAMPLES_AT_FULL_RATE = 2000  # after these the interval grows with the recording's age: an hour has 16,000 samples
_MOST_CPU_SHARE = 0.015  # for reading stacks, which is slow where they are many or deep
_MOST_FRAMES = 256
_MOST_THREADS = 256
# A thread that asks for the interpreter's lock gets it after the switch interval, or as soon as an operator lets go of
# it. With the usual 5 ms, operators would get the time of all the Python that runs before them.
_SWITCH_SECONDS = 2**-14
_STILL_SAMPLES = 8


@dataclass
class ThreadSamples:
    """From `times[i]` until the next, the thread's stack was `stacks[i]`."""

    native_id: int | None
    name: str
    times: "array[int]" = field(default_factory=lambda: array("q"))
    stacks: "array[int]" = field(default_factory=lambda: array("q"))
    unchanged: int = 0  # samples since its stack last changed
    top: int = 0  # stands for its innermost frame and instruction

    def note(self, since_ns: int, stack: int) -> None:
        if self.stacks and self.stacks[-1] == stack:
            self.unchanged += 1
        else:
            self.times.append(since_ns)
            self.stacks.append(stack)
            self.unchanged = 0


class Sampler:
    """Samples from `start` to `stop`, once. The thread that makes it is `home`.

    With `root`, only that thread is sampled, and only the frames that `root` has called.
    """

    def __init__(self, *, since_ns: int | None = None, slowdown: int = 1, root: CodeType | None = None) -> None:
        self.home = threading.get_ident()
        self.threads: list[ThreadSamples] = []
        self.since_ns = self.last_ns = time.time_ns()
        self.count = 0
        self.error: Exception | None = None
        self._born_ns, self._slowdown, self._root = since_ns or self.since_ns, slowdown, root
        self._live: dict[int, ThreadSamples] = {}
        self._codes: dict[int, CodeType] = {}  # kept, so that their ids stay theirs
        self._numbers: dict[tuple[int, ...], int] = {}
        self._stacks: list[tuple[int, ...]] = []  # a code's id and an instruction for each frame, innermost first
        self._frames: dict[tuple[int, int], Frame | None] = {}
        self._jitter = random.Random()  # a fixed interval could fall in step with a loop
        self._cost_ns = self._rivalry = 0.0
        self._stopping, self._running = threading.Lock(), threading.Lock()
        self._pid = os.getpid()

    def start(self) -> None:
        # Unlike a `Thread`, this one is hidden from the program's `threading.enumerate`, and from its tracers.
        self._stopping.acquire()
        _thread.start_new_thread(self.run, (self._wait,))

    def stop(self) -> None:
        if self._stopping.locked() and self._pid == os.getpid():
            self._stopping.release()
            if self._running.acquire(timeout=2):
                self._running.release()

    def run(self, wait: Callable[[float], bool]) -> None:
        """Samples on this thread while `wait(seconds)` returns True."""
        with self._running:
            try:
                _switching.hurry()
                while wait((interval := self._interval_ns()) * (0.5 + self._jitter.random()) / 1e9):
                    self._sample(interval)
            except Exception as error:
                self.error = error
            finally:
                _switching.restore()

    def frames_of(self, stack: int) -> list[Frame]:
        """Outermost first, and without our own."""
        if stack == NO_STACK:
            return []
        numbers = self._stacks[stack]
        places = list(zip(numbers[::2], numbers[1::2], strict=True))
        if any(self._codes[code].co_qualname in _PROFILER_CALLS and _is_own(self._codes[code]) for code, _ in places):
            return []
        for place in places:
            if place not in self._frames:
                self._frames[place] = _frame_at(self._codes[place[0]], place[1])
        return [frame for place in reversed(places) if (frame := self._frames[place])]

    def _wait(self, seconds: float) -> bool:
        if not self._stopping.acquire(timeout=seconds):
            return True
        self._stopping.release()
        return False

    def _interval_ns(self) -> float:
        by_age = (self.last_ns - self._born_ns) / _SAMPLES_AT_FULL_RATE
        return max(max(_INTERVAL_NS, by_age) * self._slowdown, self._cost_ns / _MOST_CPU_SHARE)

    def _sample(self, interval_ns: float) -> None:
        now, cpu_before = max(time.time_ns(), self.last_ns), time.thread_time_ns()
        # A sample that comes late was kept waiting by the line that it finds, so that line gets the delay.
        since = self.last_ns + int(min(interval_ns, now - self.last_ns) / 2) if self.count else self.last_ns
        tops = current_frames()
        del tops[threading.get_ident()]
        if self._root:
            tops = {ident: top for ident, top in tops.items() if ident == self.home}
        for ident in self._live.keys() - tops.keys():
            self._live.pop(ident).note(since, NO_STACK)
        moving = 0
        for ident, top in tops.items():
            if thread := self._thread_of(ident, since):
                place, was = id(top) + top.f_lasti, thread.top
                is_parked = ident != self.home and place == was and thread.unchanged > _STILL_SAMPLES
                is_skipped = is_parked and thread.unchanged % _STILL_SAMPLES
                thread.note(since, thread.stacks[-1] if is_skipped else self._number_of(top))
                thread.top = place
                moving += ident != self.home and not thread.unchanged
        # Threads that compete for the lock must go on doing so as they do unsampled.
        is_home_active = (home := self._live.get(self.home)) and home.unchanged < 10 * _STILL_SAMPLES
        self._rivalry += ((moving + bool(is_home_active) > 1) - self._rivalry) / 16
        if self._rivalry > 0.25:
            _switching.restore()
        elif self._rivalry < 0.05:
            _switching.hurry()
        self.last_ns, self.count = now, self.count + 1
        self._cost_ns += (time.thread_time_ns() - cpu_before - self._cost_ns) / 16

    def _thread_of(self, ident: int, since_ns: int) -> ThreadSamples | None:
        thread = getattr(threading, "_active", {}).get(ident)
        native_id = getattr(thread, "native_id", None)
        if (known := self._live.get(ident)) and known.native_id == native_id:
            return known
        if known:  # a new thread has its number
            self._live.pop(ident).note(since_ns, NO_STACK)
        if thread is None:  # such as autograd's, which is in Python only now and then
            known = next((each for each in self.threads if each.name == f"thread {ident}"), None)
        if thread is not None or not known:
            if len(self.threads) >= _MOST_THREADS and ident != self.home:
                return None
            known = ThreadSamples(native_id, str(thread.name) if thread else f"thread {ident}")
            self.threads.insert(0 if ident == self.home else len(self.threads), known)
        self._live[ident] = known
        return known

    def _number_of(self, frame: FrameType | None) -> int:
        numbers: list[int] = []
        codes, root = [], self._root
        while frame is not None and (code := frame.f_code) is not root:
            numbers += id(code), frame.f_lasti
            codes.append(code)
            frame = frame.f_back
        key = tuple(numbers[-2 * _MOST_FRAMES :])
        if (number := self._numbers.get(key)) is None:
            self._codes.update(zip(numbers[::2], codes, strict=True))
            number = self._numbers[key] = len(self._stacks)
            self._stacks.append(key)
        return number


def current_frames() -> dict[int, FrameType]:
    """Python 3.11 can deadlock if it collects garbage in `_current_frames`. No bytecode runs between these calls, so
    no other thread sees the collector off."""
    results: list[Any] = []
    results.extend(map(call, chain((gc.isenabled, gc.disable, sys._current_frames), compress([gc.enable], results))))
    frames: dict[int, FrameType] = results[2]
    results.clear()
    return frames


def _is_own(code: CodeType) -> bool:
    return code.co_filename.startswith(_OWN_FOLDER)


def _frame_at(code: CodeType, instruction: int) -> Frame | None:
    if _is_own(code):
        return None
    line = code.co_firstlineno
    for start, _, each in code.co_lines():
        if start > instruction:
            break
        line = each or line  # the jump that ends a loop may have no line
    return code.co_filename, line, code.co_name


class _Switching:
    """Shortens the interpreter's switch interval, and puts the program's own back."""

    def __init__(self) -> None:
        self._own: float | None = None
        self._short = 0.0

    def hurry(self) -> None:
        if self._own is None and (own := sys.getswitchinterval()) > _SWITCH_SECONDS:
            self._own = own
            sys.setswitchinterval(_SWITCH_SECONDS)
            self._short = sys.getswitchinterval()

    def restore(self) -> None:
        own, self._own = self._own, None
        if own is not None and sys.getswitchinterval() == self._short:  # else the program has set another since
            sys.setswitchinterval(own + 1e-10)  # it is cut to whole microseconds


_switching = _Switching()
with suppress(AttributeError):  # Windows
    os.register_at_fork(after_in_child=_switching.restore)
