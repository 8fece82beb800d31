"""The header's "stepscope" field, which our recorder writes. Its values are as untrusted as the rest of a trace."""

from typing import Any

from stepscope.model.arguments import header_fields, parse_json
from stepscope.model.trace import Trace

_VERSION = 1


def recorded_fields(trace: Trace) -> dict[str, Any]:
    """Empty for another recorder's trace, or one in a version that we do not know."""
    if trace.capture.process is not None:
        return {}  # a merged file has the header of only one of its processes
    fields = parse_json(header_fields(trace.header).get("stepscope", "null"))
    return fields if isinstance(fields, dict) and fields.get("version") == _VERSION else {}
