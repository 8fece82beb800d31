"""Which framework's loop takes the steps. Without stacks, a trace does not show it."""

import sys
import traceback
from typing import Any

from stepscope.capture.collectors import Collector
from stepscope.capture.hooks.patching import imported

_LOOPS = {"transformers.trainer": "trainer", "lightning.pytorch.": "lightning", "pytorch_lightning.": "lightning"}


class TrainingLoop(Collector):
    def __init__(self) -> None:
        self._loop: str | None = None

    def step(self, is_profiled: bool, will_record: bool) -> None:
        if not will_record or self._loop:
            return
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())]
        running = (loop for module in modules for prefix, loop in _LOOPS.items() if module.startswith(prefix))
        # With accelerate the loop is the user's own, so only its state tells.
        is_accelerated = getattr(imported("accelerate.state", "AcceleratorState"), "_shared_state", None)
        self._loop = next(running, "accelerate" if is_accelerated else "torch")

    def fields(self) -> dict[str, Any]:
        return {"loop": self._loop} if self._loop else {}
