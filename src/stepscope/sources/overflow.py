"""A bound on the memory of NumPy's arrays, whichever code makes them: past it, large ones are backed by files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from stepscope import _native
from stepscope.sources.settings import size_setting

LEAST_BYTES = 16 << 20  # smaller arrays are neither counted nor moved
_DEFAULT_BYTES = 3 << 29


@contextmanager
def overflowing(folder: str | None) -> Iterator[None]:
    """Holds for arrays that this thread makes meanwhile, so a program's own are left alone. Threads share the bound."""
    folders = [folder] if folder else []
    with suppress(OSError):
        folders.append(tempfile.gettempdir())
    budget = size_setting("STEPSCOPE_MEMORY_BYTES", _DEFAULT_BYTES)
    # Where compiled extensions find NumPy's functions. That module's name changed in NumPy 2.
    api = np.empty.__self__._ARRAY_API  # type: ignore[attr-defined]
    allocator = _native.overflowing_allocator(api, list(map(os.fsencode, folders)), min(budget, 1 << 62), LEAST_BYTES)
    before = _native.swap_allocator(api, allocator)
    try:
        yield
    finally:
        _native.swap_allocator(api, before)
