"""Tells the calls of a program's model from those of its other outermost modules, such as a loss or a transform."""

import weakref
from collections import Counter
from types import FrameType
from typing import Any


class ModelCalls:
    def __init__(self) -> None:
        self.calls = 0
        self._model: Any = None
        self._other_calls = Counter[int]()  # of each other outermost module, since the model's last

    def is_call_of_model(self, module: Any) -> bool:
        """Counts an outermost call that has ended."""
        model = self._model and self._model()
        if model is None or (model is not module and self._replaces_model(module, model)):
            self._model, model = weakref.ref(module), module
            self.calls = 0
        if model is module:
            self.calls += 1
            self._other_calls.clear()
        return model is module

    def _replaces_model(self, module: Any, model: Any) -> bool:
        """Whether `module` is likelier to be the model: it has parameters and `model` has none, or it runs far more."""
        if not _has_parameters(module):
            return False
        self._other_calls[id(module)] += 1
        return not _has_parameters(model) or self._other_calls[id(module)] > 2 * self.calls + 1


def is_called_by_module(frame: FrameType | None) -> bool:
    """Whether this frame, a hook's, is under the call of a further module."""
    calls = 0
    while frame and calls < 2:
        calls += frame.f_code.co_name == "_call_impl"
        frame = frame.f_back
    return calls == 2


def _has_parameters(module: Any) -> bool:
    """What is no module, such as a compiled function or a pipeline's schedule, is taken to have some."""
    return not hasattr(module, "parameters") or next(module.parameters(), None) is not None
