"""How far input may expand, in memory and on disk. docs/reference/limits.md states these to users."""

import errno
import os
import re
from typing import NamedTuple

from stepscope.model.errors import FileError, UsageError
from stepscope.model.message import say

_MAX_BYTES = 200 << 30
SPARED_DISK_BYTES, _SPARED_SHARE = 1 << 30, 0.05


class Expansion(NamedTuple):
    applies_from: int
    ratio: int


# Real traces shrink 10 to 60 times. Deflate cannot pass 1,032, and a bomb comes close.
STREAMED = Expansion(256 << 20, 500)
# A format that is held whole is dense already, and decoding it takes many times its size.
HELD = Expansion(4 << 20, 200)
# Tiny events cost more as rows than as text. The tables of real traces are 2 to 12 times their compressed text.
TABLES = Expansion(64 << 20, 100)


def size_setting(variable: str, default: int = 0) -> int:
    """The bytes that an environment variable sets. It may end in K, M, G or T (powers of 1,024), then B or iB."""
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*([KMGT]?)(?:i?B)?", text, re.IGNORECASE)
    if not match:
        raise UsageError(
            say("{variable} must be a size such as 500M or 20G, not {text!r}", variable=variable, text=text)
        )
    return int(float(match[1]) * (1 << 10 * " KMGT".index(match[2].upper() or " ")))


def check_size(path: str, what: str, size: int) -> None:
    if size > (limit := size_setting("STEPSCOPE_MAX_BYTES") or _MAX_BYTES):
        raise FileError(path, say("{what} exceeds {limit:,} bytes; raise STEPSCOPE_MAX_BYTES", what=what, limit=limit))


def check_expansion(path: str, what: str, size: int, packed_size: int, limit: Expansion) -> None:
    """Refuses a bomb, given how much has come out of how much so far."""
    if size > max(limit.applies_from, limit.ratio * packed_size) and not size_setting("STEPSCOPE_MAX_BYTES"):
        raise FileError(
            path,
            say(
                "{what} expands more than {ratio} times, as no trace does; set STEPSCOPE_MAX_BYTES to read it",
                what=what,
                ratio=limit.ratio,
            ),
        )


def require_free_space(descriptor: int, size: int) -> None:
    """Raises OSError if `size` more bytes would nearly fill the disk, which the profiled job may need."""
    disk = os.fstatvfs(descriptor)
    spared = min(SPARED_DISK_BYTES, _SPARED_SHARE * disk.f_blocks * disk.f_frsize)
    # Some file systems state no size at all.
    if disk.f_blocks and disk.f_bavail * disk.f_frsize - size < spared:
        raise OSError(errno.ENOSPC, "Too little space is left on the disk for a temporary copy")
