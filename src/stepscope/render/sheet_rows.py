"""The rows of a workbook's tables. XlsxWriter takes ten times as long over each cell, so it writes only the rest.

It saves an outline, in which each table has its header and a last row of blank cells. `fill_sheets` copies that
archive, and puts the real rows in the place of the blank one, with its styles.
"""

import json
import math
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

from xlsxwriter.utility import xl_col_to_name

from stepscope.model.display import printable

# Excel's limits.
EXACT_BELOW = 10**15  # it keeps 15 digits
_LONGEST_CELL = 32_767  # in UTF-16 units

_NEVER_CUT = _LONGEST_CELL // 10  # even if every character is written as an escape
_ROWS_AT_ONCE = 10_000
_BYTES_AT_ONCE = 1 << 20
_LIKE_AN_ESCAPE = re.compile("_(?=x[0-9a-fA-F]{4}_)")
_NEEDS_CARE = re.compile("_x|\0 | \0")
_FIRST_MARK = 0x0B  # no text holds a control character from here on, so they can stand for styles


@dataclass(frozen=True)
class Body:
    """A file of rows, with a mark where each cell's style goes."""

    path: str
    marks: list[str]  # by column


class Cells:
    """Puts values within Excel's limits, and counts those that it had to cut or store as text."""

    def __init__(self) -> None:
        self.cut = self.long_integers = 0

    def text(self, value: Any) -> str:
        """For a value that Excel cannot hold as a number."""
        self.long_integers += isinstance(value, int)
        text = as_text(value)
        if len(text) > _LONGEST_CELL // 2 and len(encoded := text.encode("utf-16-le")) > 2 * _LONGEST_CELL:
            self.cut += 1
            return encoded[: 2 * (_LONGEST_CELL - 1)].decode("utf-16-le", "ignore") + "…"
        return text

    def write_body(self, path: str, columns: Sequence[Sequence[Any]], rows: range, styles: Sequence[Any]) -> Body:
        """`rows` of the columns, to go below a header."""
        marks = [chr(_FIRST_MARK + [*dict.fromkeys(styles)].index(style)) for style in styles]
        with open(path, "wb") as file:
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                piece = rows[first : first + _ROWS_AT_ONCE]
                numbers = [*map(str, range(first + 2, first + 2 + len(piece)))]
                file.write(self._rows([column[piece.start : piece.stop] for column in columns], numbers, marks))
        return Body(path, marks)

    def _rows(self, columns: list[Sequence[Any]], numbers: list[str], marks: list[str]) -> bytes:
        """Row numbers alternate with what stands between them, which depends on one value alone."""
        known = [place for place, values in enumerate(columns) if values.count(None) < len(values)]
        following = [*(f'<c r="{xl_col_to_name(place)}' for place in known), "</row>"]
        fields = [['<row r="'] * len(numbers), numbers, [f'">{following[0]}'] * len(numbers)]
        for place, tail in zip(known, following[1:], strict=True):
            fields += numbers, self._cells(columns[place], f'" s="{marks[place]}"', f"</c>{tail}")
        parts = [""] * (len(fields) * len(numbers))
        for place, field in enumerate(fields):
            parts[place :: len(fields)] = field
        return "".join(parts).encode()

    def _cells(self, values: Sequence[Any], head: str, tail: str) -> list[str]:
        """Each cell's XML after its address. Most columns repeat a few values, which are then written once."""
        kinds = set(map(type, values)) - {NoneType}
        if len(kinds) == 1 and issubclass(kind := kinds.pop(), str | float | int):
            distinct = [*dict.fromkeys(values).keys() - {None}]
            if contents := self._uncounted(distinct, kind):
                cells = {value: f"{head}{each}{tail}" for value, each in zip(distinct, contents, strict=True)}
                cells[None] = f'">{tail}'
                return [*map(cells.__getitem__, values)]
        return [f'">{tail}' if value is None else f"{head}{self._content(value)}{tail}" for value in values]

    def _uncounted(self, values: list[Any], kind: type) -> list[str] | None:
        """`_content` of each, unless one might have to be counted."""
        if kind is int:
            return [f"><v>{value}</v>" for value in values] if max(map(abs, values)) < EXACT_BELOW else None
        if issubclass(kind, str):
            if max(map(len, values)) >= _NEVER_CUT:
                return None
            if "".join(values).isprintable() and not _NEEDS_CARE.search(joined := "\0".join(["", *values, ""])):
                return [f' t="inlineStr"><is><t>{text}</t></is>' for text in _escaped(joined).split("\0")[1:-1]]
        return [*map(self._content, values)]

    def _content(self, value: Any) -> str:
        """A cell's XML from its type on."""
        if isinstance(value, bool):
            return f' t="b"><v>{value:d}</v>'
        if isinstance(value, float) or (isinstance(value, int) and abs(value) < EXACT_BELOW):
            return f"><v>{value:.16G}</v>" if math.isfinite(value) else ">"
        text = _escaped(self.text(value))
        if "_x" in text:
            text = _LIKE_AN_ESCAPE.sub("_x005F_", text)
        text = text.replace("\ufffe", "_xFFFE_").replace("\uffff", "_xFFFF_")  # XML cannot hold them
        space = ' xml:space="preserve"' if text != text.strip() else ""
        return f' t="inlineStr"><is><t{space}>{text}</t></is>'


def as_text(value: Any) -> str:
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), keep="\n\t")


def _escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def fill_sheets(outline: str, bodies: Mapping[int, Body], path: str) -> None:
    """Copies the workbook `outline` to `path`. `bodies` are by their sheet's number, from 1."""
    by_name = {f"xl/worksheets/sheet{number}.xml": body for number, body in bodies.items()}
    # Higher levels take three times as long, and save a fifth.
    with (
        zipfile.ZipFile(outline) as given,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for name in given.namelist():
            body = by_name.get(name)
            is_huge = body is not None and os.path.getsize(body.path) > 1 << 30
            with archive.open(name, "w", force_zip64=is_huge) as member:
                member.writelines(_filled(given.read(name), body) if body else [given.read(name)])


def _filled(sheet: bytes, body: Body) -> Iterator[bytes]:
    before, _, rest = sheet.rpartition(b"<row ")
    blanks, _, after = rest.partition(b"</row>")
    styles = dict(zip(body.marks, re.findall(rb' s="(\d+)"', blanks), strict=True))
    yield before
    with open(body.path, "rb") as file:
        while piece := file.read(_BYTES_AT_ONCE):
            for mark, style in styles.items():
                piece = piece.replace(mark.encode(), style)
            yield piece
    os.remove(body.path)
    yield after
