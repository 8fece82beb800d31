"""Sizes that environment variables set."""

import os
import re
from typing import TypeVar

from stepscope.model.errors import UsageError

_Default = TypeVar("_Default", int, None)


def size_setting(variable: str, default: _Default) -> int | _Default:
    """A number of bytes, which may end in K, M, G or T (powers of 1,024), with or without B or iB."""
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*([KMGT]?)(?:i?B)?", text, re.IGNORECASE)
    if not match:
        raise UsageError(f"{variable} must be a size such as 500M or 20G, not {text!r}")
    return int(float(match[1]) * (1 << 10 * " KMGT".index(match[2].upper() or " ")))
