"""Tells a program that answers requests from one that trains or loops, and hands its calls to a `ServingRecorder`."""

import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stepscope.capture.hooks import generate
from stepscope.capture.imports import when_imported
from stepscope.capture.marks import Mark
from stepscope.knowledge.serving_marks import CALL_NAME

if TYPE_CHECKING:
    from stepscope.capture.serving import ServingRecorder

# A server may warm its model up on the main thread, and then answer on others.
_SERVERS = ("uvicorn", "starlette", "flask", "gunicorn", "aiohttp.web", "tornado.web", "django.core.handlers")


class Requests(generate.Listener):
    """`may_record(generates)` is asked before a recording begins, and `at_end` is called when that has ended by itself.

    `on_one_thread` ends a step of `generate()` where torch cannot record all threads.
    """

    def __init__(
        self,
        torch: Any,
        settings: dict[str, Any],
        may_record: Callable[[bool], bool],
        on_one_thread: Callable[[], None],
        at_end: Callable[[], None],
    ) -> None:
        self._settings, self._may_record = settings, may_record
        self._on_one_thread, self._at_end = on_one_thread, at_end
        self._sees_all_threads = _can_record_all_threads(torch)
        self._recorder: ServingRecorder | None = None
        self._generates = self._has_ended_step = False
        self._calls, self._choosing = threading.local(), threading.RLock()
        self._sizes: dict[int, int] = {}
        generate.listeners.append(self)
        when_imported(generate.MODULE, generate.watch)

    @property
    def is_recording(self) -> bool:
        return self._recorder is not None

    @property
    def has_begun(self) -> bool:
        return bool((recorder := self._recorder) and recorder.has_begun)

    def is_own_thread(self) -> bool:
        return threading.current_thread().name == "stepscope" or getattr(self._calls, "is_preparing", False)

    def before_call(self) -> bool:
        """Of an outermost module. Returns whether it is dealt with here."""
        if generate.is_generating() or self._generates:
            return self._generates
        if not self._recorder and self._sees_all_threads and self._may_be_served():
            self._begin(generates=False)
        if recorder := self._recorder:
            recorder.before_call()
            self._calls.start_ns = time.time_ns()
        return recorder is not None

    def after_call(self) -> bool:
        """Of the model. Returns whether it is dealt with here."""
        start_ns, self._calls.start_ns = getattr(self._calls, "start_ns", 0), 0
        if (recorder := self._recorder) and start_ns and not self._generates:
            recorder.after_call(Mark.here(CALL_NAME, start_ns, time.time_ns()))
        return recorder is not None or self._generates

    def before_iteration(self, model: Any, *, starts_request: bool) -> None:
        if not self._generates:
            self._begin(generates=True)
        if not self._generates:
            return
        if not (recorder := self._recorder):
            if not starts_request or not self._has_ended_step:
                self._on_one_thread()
            return
        if id(model) not in self._sizes:
            self._sizes[id(model)] = sum(1 for _ in model.modules())
        recorder.before_call(starts_request=starts_request, modules=self._sizes[id(model)])

    def after_iteration(self, mark: Mark) -> None:
        if (recorder := self._recorder) and self._generates:
            recorder.after_call(mark)

    def after_request(self, mark: Mark) -> None:
        if self._generates and not self._recorder:
            self._on_one_thread()
            self._has_ended_step = self._generates

    def finish(self) -> None:
        if recorder := self._recorder:
            recorder.finish()
        self.forget()

    def forget(self) -> None:
        self._recorder, self._generates, self._has_ended_step = None, False, False

    def _may_be_served(self) -> bool:
        is_on_main_thread = threading.current_thread() is threading.main_thread()
        asyncio = sys.modules.get("asyncio")
        is_in_loop = bool(asyncio and asyncio._get_running_loop())
        is_server = any(name in sys.modules for name in _SERVERS)
        return self._settings["on_signal"] or not is_on_main_thread or is_in_loop or is_server

    def _begin(self, *, generates: bool) -> None:
        with self._choosing:
            if self._generates or (self._recorder and (self.has_begun or not generates)):
                return
            if not self._may_record(generates):
                return
            self.finish()  # of the calls that warmed the model up
            if self._sees_all_threads:
                from stepscope.capture.serving import ServingRecorder

                by_request = generates and self._settings.get("has_default_schedule", False)
                self._calls.is_preparing = True
                try:
                    self._recorder = ServingRecorder(self._settings, self._at_end, by_request=by_request)
                finally:
                    self._calls.is_preparing = False
            self._generates = generates


def _can_record_all_threads(torch: Any) -> bool:
    try:
        torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    except (AttributeError, TypeError):
        return False
    return True
