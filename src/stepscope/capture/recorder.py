"""Finds the steps of a program that was not written to be profiled, and records some."""

import functools
import multiprocessing.util
import os
import signal
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stepscope.capture.notices import tell

if TYPE_CHECKING:
    from stepscope.capture.profiler import profile

# A program that has an optimizer, but has called its model this often without using it, is only evaluating.
_CALLS_WITHOUT_OPTIMIZER = 500


class Recorder:
    def __init__(self, torch: Any, settings: dict[str, Any], at_end: Callable[[], None]) -> None:
        self._torch, self._settings, self._at_end = torch, settings, at_end
        self._profile: profile | None = None
        self._is_wanted = self._has_optimizer = False
        self._module_hooks: list[Any] = []
        self._model: Any = None
        self._other_calls = Counter[int]()  # of each other outermost module, since the model's last
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._closing_optimizer = self._model_calls = self._announced_paths = 0
        self._thread: threading.Thread | None = None
        self._depths = threading.local()
        self._watch_optimizers()
        self._watch_profilers()
        os.register_at_fork(after_in_child=self._after_fork)

    def request(self) -> None:
        if self._is_wanted:
            return
        self._is_wanted = True
        if not len(self._optimizers):
            modules = self._torch.nn.modules.module
            self._module_hooks = [
                modules.register_module_forward_pre_hook(self._before_module),
                modules.register_module_forward_hook(self._after_module, always_call=True),
            ]

    def finish(self) -> None:
        self._is_wanted = False
        self._remove_module_hooks()
        if recording := self._profile:
            self._profile = None
            recording.stop()
            self._announce_saved(recording)
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGTERM) == self._terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _watch_optimizers(self) -> None:
        """Wraps every optimizer's step. torch's own hooks run inside its annotation, where a profiler must not stop."""
        optimizer_type = self._torch.optim.Optimizer
        annotate = optimizer_type.profile_hook_step

        def annotate_and_count(step: Callable[..., Any]) -> Callable[..., Any]:
            self._has_optimizer = True
            annotated = annotate(step)

            @functools.wraps(annotated)
            def counted_step(optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
                if self._is_tracing() or getattr(self._depths, "in_optimizer", False):
                    return annotated(optimizer, *arguments, **keywords)
                self._depths.in_optimizer = True
                try:
                    result = annotated(optimizer, *arguments, **keywords)
                finally:
                    self._depths.in_optimizer = False
                self._after_optimizer(optimizer)
                return result

            return counted_step

        optimizer_type.profile_hook_step = staticmethod(annotate_and_count)

    def _watch_profilers(self) -> None:
        """Ends our recording when the program starts a profiler of its own, since only one can run."""
        profiler_type = self._torch.autograd.profiler.profile
        prepare = profiler_type._prepare_trace

        @functools.wraps(prepare)
        def make_way_and_prepare(profiler: Any, *arguments: Any, **keywords: Any) -> Any:
            ours = self._profile and self._profile._profiler
            if self._is_wanted and profiler is not getattr(ours, "profiler", None):
                tell("the program starts a profiler of its own, so this recording ends here")
                self.finish()
            return prepare(profiler, *arguments, **keywords)

        profiler_type._prepare_trace = make_way_and_prepare

    def _is_tracing(self) -> bool:
        """Whether a graph is being compiled or captured. Such a call is no step, and must not run the profiler."""
        torch = self._torch
        return bool(
            torch.compiler.is_compiling()
            or torch.jit.is_tracing()
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )

    def _after_optimizer(self, optimizer: Any) -> None:
        # Of several optimizers, the one that came last in the first iteration ends each step.
        is_new = optimizer not in self._optimizers
        has_closer = any(id(each) == self._closing_optimizer for each in self._optimizers)
        if is_new or not has_closer:
            self._optimizers.add(optimizer)
            self._closing_optimizer = id(optimizer)
            self._remove_module_hooks()
        # An optimizer that joins another belongs to the iteration which that one has already ended.
        if self._is_wanted and id(optimizer) == self._closing_optimizer and not (is_new and has_closer):
            self._end_step()

    def _before_module(self, module: Any, _: object) -> None:
        if self._is_tracing():
            return
        self._depths.modules = depth = getattr(self._depths, "modules", 0) + 1
        if depth == 1 and not self._settings["on_signal"] and not self._profile:
            self._begin()

    def _after_module(self, module: Any, *_: object) -> None:
        if self._is_tracing() or not getattr(self._depths, "modules", 0):
            return
        self._depths.modules -= 1
        if self._depths.modules:
            return
        model = self._model and self._model()
        if model is None or (model is not module and self._replaces_model(module, model)):
            self._model, model = weakref.ref(module), module
            self._model_calls = 0
        if model is module:
            self._model_calls += 1
            self._other_calls.clear()
            if not self._has_optimizer or self._model_calls > _CALLS_WITHOUT_OPTIMIZER:
                self._end_step()

    def _replaces_model(self, module: Any, model: Any) -> bool:
        """Whether `module` is likelier to be the model: it has parameters and `model` has none, or it runs far more."""
        if not _has_parameters(module):
            return False
        self._other_calls[id(module)] += 1
        return not _has_parameters(model) or self._other_calls[id(module)] > 2 * self._model_calls + 1

    def _begin(self) -> None:
        if self._torch.utils.data.get_worker_info():
            self._is_wanted = False
            self._remove_module_hooks()
            return
        from stepscope.capture.profiler import profile

        self._profile = profile(self._settings["dir"], **self._settings["profile"])
        self._announced_paths, self._thread = 0, threading.current_thread()
        if self._thread is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminate)
        if self._thread is not threading.main_thread():
            self._finish_with(self._thread)
        multiprocessing.util.Finalize(None, self.finish, exitpriority=0)  # a forked worker ends without atexit
        self._profile.start()

    def _finish_with(self, thread: Any) -> None:
        """Saves the recording as the thread ends, since no other can. `_delete` is the last thing that it runs."""

        def finish_and_delete() -> None:
            try:
                if self._profile and self._thread is thread:
                    self.finish()
            finally:
                type(thread)._delete(thread)

        thread._delete = finish_and_delete

    def _end_step(self) -> None:
        if not self._profile:
            self._begin()
        elif threading.current_thread() is self._thread:
            self._profile.step()
            self._announce_saved(self._profile)
            if 0 < self._settings["profile"]["repeat"] <= self._profile._saves:
                self.finish()

    def _announce_saved(self, recording: "profile") -> None:
        for path in recording.paths[self._announced_paths :]:
            tell(f"{'kept' if path.endswith('.tmp') else 'saved'} {path}")
        self._announced_paths = len(recording.paths)

    def _terminate(self, number: int, _: object) -> None:
        try:
            # A scheduler signals the loader's workers too, and their deaths must not interrupt the save.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._at_end()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _remove_module_hooks(self) -> None:
        while self._module_hooks:
            self._module_hooks.pop().remove()
        self._depths.modules = 0

    def _after_fork(self) -> None:
        """Drops a forked child's copy of the parent's recording, without saving it."""
        if self._profile:
            self._profile._release()
            self._profile = None
            self.finish()


def _has_parameters(module: Any) -> bool:
    return next(module.parameters(), None) is not None
