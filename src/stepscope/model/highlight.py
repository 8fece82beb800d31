"""A line of text with one span underlined."""

from rich.cells import cell_len

from stepscope.model.display import printable

MARKER = " <--- HERE"

Span = tuple[int, int]  # the first character of a part of a text, and the one after its last


def excerpt(text: str, span: Span) -> str:
    """For an error's message: the line on which `span` starts, and its underline."""
    start = text.rfind("\n", 0, span[0]) + 1
    line = text[start:].partition("\n")[0].removesuffix("\r")
    first, last = span[0] - start, span[1] - start
    before, marked, after = (
        printable(part.replace("\t", "  ")) for part in (line[:first], line[first:last], line[last:])
    )
    return "\n".join(f"    {each}" for each in underlined(before, marked, after, 112))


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
