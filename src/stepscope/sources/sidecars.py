"""Small files that a producer writes beside a trace."""

import json
from typing import Any

from stepscope.model.errors import FileError
from stepscope.sources.content import Content
from stepscope.sources.source import Source

_MOST_BYTES = 16 << 20


def read_object(source: Source) -> dict[str, Any] | None:
    """None if it is not a readable JSON object, which must not keep the trace itself from being read."""
    try:
        value = json.loads(Content(source).whole(_MOST_BYTES).decode("utf-8-sig", "replace"))
    except (FileError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
