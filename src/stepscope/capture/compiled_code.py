"""Keeps our hooks out of torch.compile's sight, so that it compiles what it would without them."""

from collections.abc import Callable
from typing import Any, TypeVar

from stepscope.capture.imports import when_imported

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(torch: Any, function: _Function, *, callees: bool = True) -> _Function:
    """Dynamo takes any frame that runs after a graph break for a function to compile, unless told to skip it."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if callees else default))
    elif hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    return function


class CompiledCode:
    """Stands for a compiled function where a module is expected."""


def watch_compiled_calls(enter: Callable[[CompiledCode], None], leave: Callable[[CompiledCode], None]) -> None:
    """Calls these around each call of compiled code, while dynamo is off and before it checks its guards."""

    def patch(eval_frame: Any) -> None:
        if not hasattr(eval_frame, "OptimizeContext"):
            return
        initialise = eval_frame.OptimizeContext.__init__

        def initialise_and_watch(context: Any, *arguments: Any, **keywords: Any) -> None:
            initialise(context, *arguments, **keywords)
            code = CompiledCode()

            def enter_and_return_leave() -> Callable[[], None]:
                enter(code)
                return lambda: leave(code)

            getattr(context, "enter_exit_hooks", []).append(enter_and_return_leave)

        eval_frame.OptimizeContext.__init__ = initialise_and_watch

    when_imported("torch._dynamo.eval_frame", patch)
