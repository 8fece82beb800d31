"""Keeps the profiler's first start from taking seconds."""

import sys
from typing import Any


def spare_inductor_import(torch: Any) -> None:
    """torch asks `hasattr(torch, "_inductor")` to learn whether CUDA graphs are on, and that imports the compiler.

    They cannot be on in a compiler that was never imported, so its profiler's module is told that there is none.
    """

    def has_attribute(owner: object, name: str) -> bool:
        return (owner is not torch or name != "_inductor" or "torch._inductor" in sys.modules) and hasattr(owner, name)

    if module := sys.modules.get("torch.profiler.profiler"):
        vars(module)["hasattr"] = has_attribute
