"""The little that recording and timing need from each kind of device."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stepscope.model.errors import UsageError

KINDS = ("cuda", "xpu", "hpu")  # ROCm is "cuda" to torch
_FLUSH_BYTES = 256 << 20  # larger than any last-level cache so far


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise UsageError("this needs PyTorch 2.4 or later: pip install torch") from None
    return torch


def available_kind() -> str | None:
    """The kind of accelerator in use. An HPU appears in torch only once the program has imported its bridge."""
    torch = sys.modules.get("torch")
    return next((kind for kind in KINDS if hasattr(torch, kind) and getattr(torch, kind).is_available()), None)


def lazy_submitter() -> Callable[[], None] | None:
    """The function that submits recorded operators to the device in Gaudi's lazy mode, if that is in use."""
    core = sys.modules.get("habana_frameworks.torch.core")
    mode = os.environ.get("PT_HPU_LAZY_MODE")
    # The default changed between releases, so without the variable the bridge is asked.
    asked = getattr(sys.modules.get("habana_frameworks.torch.utils.internal"), "is_lazy", bool)
    return core.mark_step if core and (mode == "1" if mode else asked()) else None


@dataclass(frozen=True)
class Accelerator:
    kind: str
    module: Any  # torch.cuda, torch.xpu or torch.hpu

    def cache_flusher(self) -> Callable[[], object] | None:
        """A function that empties the device's last-level cache; None on Gaudi, which has no such cache."""
        if self.kind == "hpu":
            return None
        torch = import_torch()
        flush: Callable[[], object] = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device=self.kind).zero_
        return flush

    @property
    def sleep(self) -> Callable[[int], None] | None:
        """A function that keeps the device busy for some cycles, while the host queues what is to be timed."""
        return getattr(self.module, "_sleep", None)

    def graph_of(self, work: Callable[[], object]) -> Callable[[], object] | None:
        """Captures `work`, and returns its replay."""
        graph_type = getattr(self.module, f"{self.kind.upper()}Graph", None)
        if not graph_type or not hasattr(self.module, "graph"):
            return None
        graph = graph_type()
        with self.module.graph(graph):
            outputs = work()
        return lambda: (graph.replay(), outputs)
