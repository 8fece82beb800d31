"""A line of text with one span underlined."""

from rich.cells import cell_len

MARKER = " <--- HERE"


def underlined(before: str, span: str, after: str, width: int) -> tuple[str, str]:
    """The line and its underline, cut to `width` cells around the span. All three parts must be printable."""
    room = max(width - len(MARKER), 20)
    if cell_len(span) > room * 3 // 4:
        span = _head(span, room * 3 // 8) + _tail(span, room * 3 // 8).removeprefix("…")
    before = _tail(before, room - max(cell_len(span), 1))
    line = before + span + _head(after, width - cell_len(before + span))
    return line, " " * cell_len(before) + "~" * max(cell_len(span), 1) + MARKER


def _head(text: str, cells: int) -> str:
    if cell_len(text) <= cells:
        return text
    text = text[: cells * 2]
    while text and cell_len(text) >= cells:
        text = text[:-1]
    return text + "…"


def _tail(text: str, cells: int) -> str:
    return _head(text[::-1], cells)[::-1]
