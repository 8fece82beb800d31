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
from itertools import chain, compress, takewhile
from operator import attrgetter, call
from types import CodeType, FrameType
from typing import Any

NO_STACK = -1
Frame = tuple[str, int, str]  # file, running line, function
_Stack = tuple[tuple[int, ...], tuple[int, ...]]  # each frame's code's id, and its instruction; innermost first

_CALLER, _CODE, _INSTRUCTION = map(attrgetter, ("f_back", "f_code", "f_lasti"))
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
_MOST_RIVALRY = 0.25  # the recent share of samples in which several threads had moved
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
        self.threads = [ThreadSamples(threading.get_native_id(), str(threading.current_thread().name))]  # home first
        self.since_ns = self.last_ns = time.time_ns()
        self.count = 0
        self.error: Exception | None = None
        self._born_ns, self._slowdown, self._root = since_ns or self.since_ns, slowdown, root
        self._live: dict[int, ThreadSamples] = {}
        self._codes: dict[int, CodeType] = {}  # kept, so that their ids stay theirs
        self._numbers: dict[_Stack, int] = {}
        self._stacks: list[_Stack] = []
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
        places = list(takewhile(lambda place: place[0] != id(self._root), zip(*self._stacks[stack], strict=True)))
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
        # The stack that matters most is read at once, since its thread soon takes the lock back and moves on.
        cpu_before, tops = time.thread_time_ns(), current_frames()
        home_stack = self._number_of(tops.pop(self.home, None))
        now = max(time.time_ns(), self.last_ns)
        # A sample that comes late was kept waiting by the line that it finds, so that line gets the delay.
        since = self.last_ns + int(min(interval_ns, now - self.last_ns) / 2) if self.count else self.last_ns
        self.threads[0].note(since, home_stack)
        del tops[threading.get_ident()]
        if not self._root and (tops or self._live):
            self._sample_others(tops, since)
        self.last_ns, self.count = now, self.count + 1
        self._cost_ns += (time.thread_time_ns() - cpu_before - self._cost_ns) / 16

    def _sample_others(self, tops: dict[int, FrameType], since_ns: int) -> None:
        for ident in self._live.keys() - tops.keys():
            self._live.pop(ident).note(since_ns, NO_STACK)
        moving = int(self.threads[0].unchanged < 10 * _STILL_SAMPLES)
        for ident, top in tops.items():
            if thread := self._thread_of(ident, since_ns):
                # A thread that has long stood still, as in an idle pool, is read in full only now and then.
                place = id(top) + top.f_lasti
                is_skipped = place == thread.top and thread.unchanged > _STILL_SAMPLES and self.count % _STILL_SAMPLES
                thread.note(since_ns, thread.stacks[-1] if is_skipped else self._number_of(top))
                thread.top = place
                moving += not thread.unchanged and len(thread.stacks) > 1
        # Threads that compete for the lock must go on doing so as they do unsampled.
        self._rivalry += ((moving > 1) - self._rivalry) / 16
        if self._rivalry < _MOST_RIVALRY:
            _switching.hurry()
        else:
            _switching.restore()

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
            if len(self.threads) >= _MOST_THREADS:
                return None
            known = ThreadSamples(native_id, str(thread.name) if thread else f"thread {ident}")
            self.threads.append(known)
        self._live[ident] = known
        return known

    def _number_of(self, top: FrameType | None) -> int:
        if top is None:
            return NO_STACK
        frames = [top]
        frames.extend(filter(None, map(_CALLER, frames)))  # the list feeds itself, with no bytecode in between
        instructions, codes = tuple(map(_INSTRUCTION, frames)), list(map(_CODE, frames))
        key = tuple(map(id, codes[-_MOST_FRAMES:])), instructions[-_MOST_FRAMES:]
        if (number := self._numbers.get(key)) is None:
            self._codes.update(zip(map(id, codes), codes, strict=True))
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
