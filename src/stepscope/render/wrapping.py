"""Where to break lines of Chinese, which has no spaces between its words."""

import re

from rich.cells import cell_len

_OPENING, _CLOSING = "\u201c\uff08", "\u201d\u3001\u3002\uff09\uff0c\uff1a\uff1b"
_WIDE = "\u3000-\u9fff\uff00-\uffef"
# One wide character or one word, with the punctuation that must not be parted from it.
_PIECE = re.compile(f"[{_OPENING}]*(?:[{_WIDE}]|[^ {_WIDE}]+)[{_CLOSING}]* *")


def line_starts(text: str, width: int) -> list[int]:
    """The offsets of all lines but the first. A word longer than a line stays whole."""
    starts, start = [], 0
    for piece in _PIECE.finditer(text):
        if piece.start() > start and cell_len(text[start : piece.end()].rstrip()) > width:
            starts.append(start := piece.start())
    return starts
