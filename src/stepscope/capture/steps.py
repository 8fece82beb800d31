"""Finds where the steps of a program end, by watching its optimizers and the outermost calls of its modules."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from stepscope.capture.model_calls import ModelCalls, is_called_by_module

# A program that has an optimizer, but has called its model this often without using it, is only evaluating.
_CALLS_WITHOUT_OPTIMIZER = 500


class StepFinder:
    """Calls `at_work` before each outermost call of a module, and `at_step_end` after each step, while it watches."""

    def __init__(self, torch: Any, at_work: Callable[[], None], at_step_end: Callable[[], None]) -> None:
        self._torch, self._at_work, self._at_step_end = torch, at_work, at_step_end
        self._is_watching = self._has_optimizer = False
        self._module_hooks: list[Any] = []
        self._model = ModelCalls()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._closing_optimizer = 0
        self.ended = 0  # steps so far, watched or not, if an optimizer ends them
        self._depths = threading.local()
        self._watch_optimizers()

    def start(self) -> None:
        self._is_watching = True
        if not len(self._optimizers):
            modules = self._torch.nn.modules.module
            self._module_hooks = [
                modules.register_module_forward_pre_hook(self._before_module),
                modules.register_module_forward_hook(self._after_module, always_call=True),
            ]

    @property
    def has_optimizer(self) -> bool:
        return self._has_optimizer

    def ignore_modules(self) -> None:
        self._remove_module_hooks()

    def stop(self) -> None:
        self._is_watching = False
        self._remove_module_hooks()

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
        if id(optimizer) == self._closing_optimizer and not (is_new and has_closer):
            self.ended += 1
            if self._is_watching:
                self._at_step_end()

    def _before_module(self, module: Any, _: object) -> None:
        if self._is_tracing():
            return
        depth = getattr(self._depths, "modules", 0) + 1
        if depth == 1 and is_called_by_module(sys._getframe()):  # we began to watch in the middle of that call
            return
        self._depths.modules = depth
        if depth == 1:
            self._at_work()

    def _after_module(self, module: Any, *_: object) -> None:
        if self._is_tracing() or not getattr(self._depths, "modules", 0):
            return
        self._depths.modules -= 1
        if self._depths.modules or not self._model.is_call_of_model(module):
            return
        if not self._has_optimizer or self._model.calls > _CALLS_WITHOUT_OPTIMIZER:
            self._at_step_end()

    def _remove_module_hooks(self) -> None:
        while self._module_hooks:
            self._module_hooks.pop().remove()
        self._depths = threading.local()  # other threads may be inside a module, and will not be seen to leave it
