"""An annotation around each microbatch of a stage of torch.distributed.pipelining, whatever the schedule."""

import functools
from typing import Any

from stepscope.capture.compiled_code import uncompiled
from stepscope.capture.hooks.patching import Hooks, imported

# Each method's annotation, and its argument that numbers the microbatch.
_METHODS = {
    "forward_one_chunk": ("PipelineStage.forward", "fwd_chunk_id"),
    "backward_one_chunk": ("PipelineStage.backward", "bwd_chunk_id"),
    "backward_weight_one_chunk": ("PipelineStage.backward_weight", "bwd_chunk_id"),
}


class PipelineHooks(Hooks):
    def install(self) -> None:
        stage_type = imported("torch.distributed.pipelining.stage", "_PipelineStageBase")
        for method, (name, keyword) in _METHODS.items():
            self.wrap(stage_type, method, functools.partial(self._annotated, name, keyword))

    def _annotated(self, name: str, keyword: str, method: Any) -> Any:
        autograd, place_of = self._torch.autograd, uncompiled(self._torch, _place_of)

        @functools.wraps(method)
        def wrapper(stage: Any, *arguments: Any, **keywords: Any) -> Any:
            if not autograd._profiler_enabled():
                return method(stage, *arguments, **keywords)
            with autograd.profiler.record_function(name):
                self.label(name, place_of(stage, arguments[0] if arguments else keywords.get(keyword)))
                return method(stage, *arguments, **keywords)

        return wrapper


def _place_of(stage: Any, microbatch: object) -> dict[str, Any]:
    place = {"stage": getattr(stage, "stage_index", None), "microbatch": microbatch}
    return {key: value for key, value in place.items() if type(value) is int}
