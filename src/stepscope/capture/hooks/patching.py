"""Hooks on torch's classes that are in place only while steps are recorded, and that torch.compile leaves alone."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from stepscope.capture.collectors import Collector
from stepscope.capture.compiled_code import uncompiled
from stepscope.knowledge.recorded_labels import CATEGORY

_INHERITED = object()


class Label(NamedTuple):
    """Arguments for one of the profiler's own events, which cannot be given any."""

    name: str  # of that event
    time_ns: int
    thread: int
    arguments: dict[str, Any]


class Hooks(Collector):
    """Dynamo guards on each method that it meets, so it must never see one change. Hooks step aside while it compiles,
    and stay off a class at whose methods it has broken a graph."""

    def __init__(self) -> None:
        self._torch: Any = sys.modules["torch"]
        self._replaced: dict[tuple[type, str], tuple[Any, Any]] = {}
        self._labels: list[Label] = []
        self._callbacks: Any = None
        uncompiled(self._torch, Hooks.label)

    def install(self) -> None:
        """Called before every recorded step, since the job may have imported more since the last."""

    def start(self) -> None:
        self.install()
        if self._replaced and not self._callbacks and (callbacks := imported("torch._dynamo", "callback_handler")):
            self._callbacks = callbacks
            callbacks.register_start_callback(self._remove)
            callbacks.register_end_callback(self._put_back)

    def step(self, is_profiled: bool, will_record: bool) -> None:
        if will_record:
            self.start()
        else:
            self.stop()

    def stop(self) -> None:
        if callbacks := self._callbacks:
            self._callbacks = None
            with suppress(ValueError):  # torch.compiler.reset() has dropped them
                callbacks.remove_start_callback(self._remove)
                callbacks.remove_end_callback(self._put_back)
        self._remove()

    def _put_back(self, *_: object) -> None:
        with suppress(Exception):
            self.install()

    def _remove(self, *_: object) -> None:
        while self._replaced:
            (owner, name), (original, hook) = self._replaced.popitem()
            if vars(owner).get(name) is not hook:
                continue  # the job has wrapped it in turn; with no profiler running, it only passes calls on
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def events(self, base_ns: int) -> list[dict[str, Any]]:
        labels, self._labels = self._labels, []
        common = {"ph": "i", "s": "t", "cat": CATEGORY, "pid": os.getpid()}
        return [
            common | {"name": name, "tid": thread, "ts": (time_ns - base_ns) / 1000, "args": arguments}
            for name, time_ns, thread, arguments in labels
        ]

    def label(self, name: str, arguments: dict[str, Any]) -> None:
        """For the event of that name which this thread is beginning."""
        self._labels.append(Label(name, time.time_ns(), threading.get_native_id(), arguments))

    def wrap(self, owner: type | None, name: str, make_hook: Callable[[Any], Any]) -> None:
        """Replaces a method with `make_hook(method)`, once. One that this torch lacks is skipped."""
        if owner and (owner, name) not in self._replaced and (method := getattr(owner, name, None)):
            self.put(owner, name, uncompiled(self._torch, make_hook(method), callees=False))

    def put(self, owner: type, name: str, hook: object) -> None:
        if (owner, name) not in self._replaced and not _has_broken_a_graph(owner):
            original = vars(owner).get(name, _INHERITED)
            with suppress(AttributeError, TypeError):  # the class is immutable
                setattr(owner, name, hook)
                self._replaced[owner, name] = original, hook


def _has_broken_a_graph(owner: type) -> bool:
    counters = imported("torch._dynamo.utils", "counters") or {}
    reasons = " ".join(str(reason) for key in ("graph_break", "unimplemented") for reason in [*counters.get(key, ())])
    return any(re.search(rf"\b{re.escape(each.__name__)}\b", reasons) for each in (owner, *owner.__subclasses__()))


def imported(module: str, name: str) -> Any:
    """None unless the job has imported the module, and it has that name."""
    return getattr(sys.modules.get(module), name, None)
