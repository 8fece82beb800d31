"""Assertions on what a message underlines. They start from the underlines, so the text around those never matters."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.cells import cell_len

from stepscope.model.display import printable
from stepscope.model.highlight import MARKER

_UNDERLINE = re.compile(rf"[ \t]*(~+)({re.escape(MARKER)})?\s*")
_STYLING = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_TORCHSCRIPT_HEADER = re.compile(r'\s*File ".*", line \d+')
_HEADER_REACH = 3  # TorchScript puts up to two lines of context between its header and the range
_LEAST_KEPT = 5  # cells on each side of the "…" in a span that `underlined` has cut
_QUOTED_CHARACTERS = 2000


@dataclass
class _Raised:
    value: BaseException | None = None  # set when the block ends


def assert_highlighted(message: str | BaseException, text: str) -> None:
    """Fails unless some highlight in `message` underlines exactly `text`.

    For a range of several lines, `text` is all of it or one whole line of it, with any indentation.
    """
    __tracebackhide__ = True
    if not isinstance(message, str | BaseException) or not isinstance(text, str):
        raise TypeError("assert_highlighted takes a message or an exception, and the text that should be underlined")
    plain = _unstyled(message)
    found = _highlights(plain)
    if not any(_marks(lines, text) for lines in found):
        marked = ", ".join(dict.fromkeys(repr("\n".join(lines)) for lines in found))
        instead = f"the message underlines {marked}" if found else "nothing is underlined in the message"
        raise AssertionError(f"expected {text!r} to be underlined, but {instead}:\n{_quoted(plain)}")


@contextmanager
def raises_with_highlight(
    error: type[BaseException] | tuple[type[BaseException], ...], pattern: str | re.Pattern[str], text: str
) -> Iterator[_Raised]:
    """Fails unless the block raises `error`, with a message that `pattern` is found in and that underlines `text`.

    Afterwards, the exception is the `value` of what the `with` gave.
    """
    __tracebackhide__ = True
    expression, raised = re.compile(pattern), _Raised()
    try:
        yield raised
    except error as caught:
        raised.value = caught
        if not expression.search(plain := _unstyled(caught)):
            raise AssertionError(f"{expression.pattern!r} is not found in the message:\n{_quoted(plain)}") from caught
        assert_highlighted(caught, text)
    else:
        names = " or ".join(each.__name__ for each in (error if isinstance(error, tuple) else (error,)))
        raise AssertionError(f"expected {names} with {text!r} underlined, but nothing was raised")


def _marks(lines: list[str], text: str) -> bool:
    """Whether a highlight, given as the underlined part of each of its lines, marks `text`."""
    if len(lines) == 1:
        return text == lines[0] or _is_cut_from(lines[0], text)
    # Underlines skip indentation, and blank lines have none.
    wanted = [line.strip() for line in text.split("\n") if line.strip()]
    marked = [line.strip() for line in lines]
    return wanted == marked or (len(wanted) == 1 and wanted[0] in marked)


def _unstyled(message: str | BaseException) -> str:
    return _STYLING.sub("", str(message))


def _quoted(message: str) -> str:
    """The message for a failure's text; only its end if it is long, which is where TorchScript shows the source."""
    shown = message if len(message) <= _QUOTED_CHARACTERS else "…" + message[-_QUOTED_CHARACTERS:]
    return printable(shown.replace("\r\n", "\n"), keep="\n\t")


def _highlights(message: str) -> list[list[str]]:
    """The underlined part of each line of each highlight. It reads from the bottom up, since a marker ends a range."""
    lines = message.split("\n")
    underlines = {row: match for row, line in enumerate(lines) if row and (match := _UNDERLINE.fullmatch(line))}
    # Beside real markers, a bare row of tildes that leads to none is only a heading or a rule.
    ends = [row for row, match in underlines.items() if match[2]] or list(underlines)
    found, top = list[list[str]](), len(lines)
    for end in reversed(ends):
        if end >= top:
            continue
        rows = [end]
        while (above := _filled_row_before(lines, rows[-1] - 1)) in underlines and not underlines[above][2]:
            rows.append(above)
        top = rows[-1] - 1
        in_bytes = any(map(_TORCHSCRIPT_HEADER.match, lines[max(top - _HEADER_REACH, 0) : top]))
        found.append([_above(lines[row - 1], *underlines[row].span(1), in_bytes) for row in rows[::-1]])
    return found[::-1]


def _filled_row_before(lines: list[str], row: int) -> int:
    return next((earlier for earlier in range(row - 1, -1, -1) if lines[earlier].strip()), -1)


def _above(line: str, start: int, end: int, in_bytes: bool) -> str:
    """The text above an underline. TorchScript counts bytes and a terminal cells; the other is tried if one fails."""
    for read in (_by_bytes, _by_cells) if in_bytes else (_by_cells, _by_bytes):
        if (text := read(line, start, end)) is not None:
            return text.removesuffix("\r")
    # It runs past the line's end, and the padding keeps it from equalling what it only partly covers.
    rest = line.removesuffix("\r")[_index_of_cell(line, start) :]
    return rest and rest.ljust(end - start)


def _by_bytes(line: str, start: int, end: int) -> str | None:
    encoded = line.encode(errors="replace")
    try:
        return encoded[start:end].decode() if end <= len(encoded) else None
    except UnicodeDecodeError:
        return None


def _by_cells(line: str, start: int, end: int) -> str | None:
    first, last = _index_of_cell(line, start), _index_of_cell(line, end)
    return line[first:last] if (_cells(line[:first]), _cells(line[:last])) == (start, end) else None


def _index_of_cell(line: str, cell: int) -> int:
    """The index of the character at a terminal cell; the last such, to keep a combining mark with its letter."""
    return bisect_right(range(len(line) + 1), cell, key=lambda index: _cells(line[:index])) - 1


def _cells(text: str) -> int:
    return cell_len(text.replace("\t", " "))


def _is_cut_from(shown: str, text: str) -> bool:
    """Whether `shown` is `text` shortened to its two ends, equally wide, around a "…"."""
    for cut in re.finditer("…", shown):
        head, tail = shown[: cut.start()], shown[cut.end() :]
        narrower, wider = sorted((cell_len(head), cell_len(tail)))
        is_a_cut = narrower >= _LEAST_KEPT and wider - narrower <= 1 and len(text) > len(shown)
        if is_a_cut and text.startswith(head) and text.endswith(tail):
            return True
    return False
