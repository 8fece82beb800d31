"""Marks the requests and iterations of transformers' `generate()`, with their token counts.

Counts come from shapes alone, so no device is waited for. An iteration begins where its inputs are prepared, which is
outside whatever torch.compile has compiled.
"""

import functools
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

from stepscope.capture.collectors import Collector
from stepscope.capture.marks import Mark
from stepscope.knowledge.serving_marks import iteration_name, request_name

MODULE = "transformers.generation.utils"
_PREPARE = "prepare_inputs_for_generation"


class Listener:
    """Called on the thread that generates."""

    def before_iteration(self, model: Any, *, starts_request: bool) -> None:
        """The time that this takes is in no iteration."""

    def after_iteration(self, mark: Mark) -> None: ...

    def after_request(self, mark: Mark) -> None: ...


listeners: list[Listener] = []
_running = threading.local()
_patching = threading.Lock()
_requests_of_model = Counter[int]()


class GenerateMarks(Collector, Listener):
    """Adds the requests and iterations that lie wholly in the recording."""

    def __init__(self) -> None:
        self._marks: list[Mark] = []
        self._since_ns: int | None = None
        self._until_ns = 0

    def start(self) -> None:
        if module := sys.modules.get(MODULE):
            watch(module)
        listeners.append(self)

    def before_change(self) -> None:
        self._until_ns = time.time_ns()

    def after_change(self, is_recording: bool) -> None:
        self._since_ns = (self._since_ns or time.time_ns()) if is_recording else None

    def stop(self) -> None:
        with suppress(ValueError):
            listeners.remove(self)

    def after_iteration(self, mark: Mark) -> None:
        if self._since_ns and mark.start_ns >= self._since_ns:
            self._marks.append(mark)

    after_request = after_iteration

    def events(self, base_ns: int) -> list[dict[str, Any]]:
        marks, self._marks, self._since_ns = self._marks, [], None
        return [mark.event(base_ns) for mark in marks if mark.end_ns <= self._until_ns]


def is_generating() -> bool:
    return getattr(_running, "request", None) is not None


def watch(module: ModuleType) -> None:
    """Wraps `generate`, once. With no listener, the wrapper only passes calls on."""
    mixin: Any = getattr(module, "GenerationMixin", None)
    generate: Any = getattr(mixin, "generate", None)
    if not generate or hasattr(generate, "_is_marked"):
        return

    @functools.wraps(generate)
    def marked_generate(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if sys.modules["torch"].compiler.is_compiling() or not listeners or not hasattr(model, _PREPARE):
            return generate(model, *arguments, **keywords)
        outer, result = getattr(_running, "request", None), None
        # A draft model's generate() is a part of the iteration that asked for it.
        _running.request = request = _Request(None if outer else model, arguments, keywords)
        try:
            with _iterations_seen(model):
                request.begin()
                result = generate(model, *arguments, **keywords)
                return result
        finally:
            _running.request = outer
            request.end(result)

    marked_generate._is_marked = True  # type: ignore[attr-defined]
    mixin.generate = marked_generate


@contextmanager
def _iterations_seen(model: Any) -> Iterator[None]:
    """Wraps the method on the model itself, since subclasses and PEFT replace it."""
    attributes = vars(model)
    with _patching:
        if not hasattr(prepare := getattr(model, _PREPARE), "_own_before"):
            attributes[_PREPARE] = _marking(prepare, model, attributes.get(_PREPARE))
        _requests_of_model[id(model)] += 1
    try:
        yield
    finally:
        with _patching:
            _requests_of_model[id(model)] -= 1
            if not _requests_of_model[id(model)]:
                del _requests_of_model[id(model)]
                if hasattr(attributes.get(_PREPARE), "_own_before") and (own := attributes.pop(_PREPARE)._own_before):
                    attributes[_PREPARE] = own


def _marking(prepare: Callable[..., Any], model: Any, own_before: Any) -> Callable[..., Any]:
    @functools.wraps(prepare)  # generate() checks its arguments against this signature
    def mark_and_prepare(*arguments: Any, **keywords: Any) -> Any:
        request = getattr(_running, "request", None)
        if not request or request.model is not model:
            return prepare(*arguments, **keywords)
        request.next_iteration()
        inputs = prepare(*arguments, **keywords)
        with suppress(Exception):  # a model with inputs of another kind gets no counts
            request.count(arguments[0] if arguments else keywords.get("input_ids"), keywords, inputs)
        return inputs

    mark_and_prepare._own_before = own_before  # type: ignore[attr-defined]
    return mark_and_prepare


class _Request:
    """One call of `generate()`. Without a model it marks nothing."""

    def __init__(self, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.model = model
        self._has_encoder = bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
        given = _rows_and_length(*arguments[:1], keywords.get("inputs"), keywords.get("input_ids"), dimensions=2)
        embedded = _rows_and_length(keywords.get("inputs_embeds"), dimensions=3)
        self._rows, self._prompt = embedded or given or (None, None)
        self._echoed = given[1] if given and not self._has_encoder else None  # the output begins with these tokens
        self._iterations = self._kv_length = self._unlisted = self._start_ns = self._since_ns = 0
        self._name = iteration_name("prefill")

    def begin(self) -> None:
        if self.model is not None:
            _each(lambda each: each.before_iteration(self.model, starts_request=True))
            self._start_ns = self._since_ns = time.time_ns()

    def next_iteration(self) -> None:
        """The first began with the request, so that it holds the encoder and the making of the cache."""
        if self._iterations:
            self._end_iteration(time.time_ns())
            _each(lambda each: each.before_iteration(self.model, starts_request=False))
            self._since_ns, self._name = time.time_ns(), iteration_name("decode")
        self._iterations += 1

    def count(self, sequence: Any, keywords: dict[str, Any], inputs: Any) -> None:
        prefix = "decoder_" * self._has_encoder
        fed = _rows_and_length(inputs.get(f"{prefix}input_ids"), dimensions=2)
        fed = _rows_and_length(inputs.get(f"{prefix}inputs_embeds"), dimensions=3) or fed
        if not fed:
            return
        (rows, tokens), listed = fed, int(sequence.shape[-1])
        is_first = self._iterations == 1
        is_chunk = not is_first and not self._has_encoder and self._kv_length < (self._prompt or 0)
        if is_first:
            self._unlisted = max(tokens - listed, 0)  # a prompt of embeddings has no ids
            self._echoed = listed if self._echoed is None else self._echoed
        masked = _rows_and_length(keywords.get(f"{prefix}attention_mask"), dimensions=2)
        self._kv_length = masked[1] if masked else self._kv_length + tokens if is_chunk else self._unlisted + listed
        self._name = iteration_name("prefill" if is_first or is_chunk else "decode", rows, tokens, self._kv_length)

    def end(self, result: Any) -> None:
        if not self._start_ns:
            return
        self._end_iteration(now := time.time_ns())
        output = _rows_and_length(getattr(result, "sequences", result), dimensions=2)
        new = output[1] - self._echoed if output and self._echoed is not None else None
        mark = Mark.here(request_name(self._rows, self._prompt, new), self._start_ns - 1000, now + 1000)
        _each(lambda each: each.after_request(mark))

    def _end_iteration(self, now_ns: int) -> None:
        # A decoding method of the user's own may never prepare inputs, and then its modes are unknown.
        mark = Mark.here(self._name if self._iterations else iteration_name("whole"), self._since_ns, now_ns)
        _each(lambda each: each.after_iteration(mark))


def _rows_and_length(*tensors: Any, dimensions: int) -> tuple[int, int] | None:
    """Of the first tensor that has so many dimensions. Tokens are whole numbers, and sound is not."""
    tensor_type = sys.modules["torch"].Tensor
    for tensor in tensors:
        fits = isinstance(tensor, tensor_type) and tensor.dim() == dimensions and not tensor.is_nested
        if fits and (dimensions == 3 or not tensor.dtype.is_floating_point):
            return tensor.shape[0], tensor.shape[1]
    return None


def _each(call: Callable[[Listener], None]) -> None:
    for listener in tuple(listeners):
        with suppress(Exception):
            call(listener)
