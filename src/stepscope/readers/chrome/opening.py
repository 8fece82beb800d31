"""What the first bytes of Chrome trace JSON tell the scanner. It imports no NumPy, so a scan can start before that."""

import re
from typing import NamedTuple

from stepscope.readers.paddle import signs


class NameStyle(NamedTuple):
    """What a producer is known to do with the names of slices."""

    timed: bool = False  # each ends in its duration, such as "[3.636 ms]", which is not part of the name
    literal: bool = False  # nothing before that is escaped, however it looks


def name_style(head: bytes) -> NameStyle:
    return NameStyle(timed=True, literal=signs.is_as_written(head)) if signs.is_json(head) else NameStyle()


def looks_like_trace(head: bytes) -> bool:
    opening = rb'(\xef\xbb\xbf)?\s*(\{[\s,]*("|\}|\Z)|\[[\s,]*([{\[\]"]|null|-?\d+\s*[],]|\Z))'
    # Text may come before the JSON, as when a log and the trace shared a stream. An archive's header is not text.
    before, key, _ = head.partition(b'"traceEvents"')
    return bool(re.match(opening, head) or (key and b"\0" not in before and before.rstrip().endswith((b"{", b","))))
