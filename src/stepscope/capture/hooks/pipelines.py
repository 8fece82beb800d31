"""An annotation around each microbatch of a stage of torch.distributed.pipelining, whatever the schedule."""

import functools
import threading
import time
from typing import Any

from stepscope.capture.hooks.patching import Hooks, Label, imported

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
        autograd = self._torch.autograd

        @functools.wraps(method)
        def wrapper(stage: Any, *arguments: Any, **keywords: Any) -> Any:
            if not autograd._profiler_enabled():
                return method(stage, *arguments, **keywords)
            place = {
                "stage": getattr(stage, "stage_index", None),
                "microbatch": arguments[0] if arguments else keywords.get(keyword),
            }
            known = {key: value for key, value in place.items() if type(value) is int}
            with autograd.profiler.record_function(name):
                self._labels.append(Label(name, time.time_ns(), threading.get_native_id(), known))
                return method(stage, *arguments, **keywords)

        return wrapper
