"""A terminal to draw on. All text enters as `Text`, never as markup, and only after `printable`.

What is a `Message` is put in the screen's language; any other text is a name, and is drawn as it is.
"""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import IO, Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from stepscope.model.answer import Answer, Column, Schema, Table
from stepscope.model.columns import PIECE_ROWS
from stepscope.model.display import printable
from stepscope.model.highlight import underlined
from stepscope.model.message import say
from stepscope.model.units import counted
from stepscope.render.cells import informative_columns, is_numeric
from stepscope.render.messages import heading, in_language, shown, translate

_WIDTH_WITHOUT_TERMINAL = 120
_NARROWEST_TEXT = 12
_WIDEST_PADDING = 1000  # a longer value shifts its own row, or one would make every row as long
_LATER_ROWS = 8  # of each table after the first
_LONE_TABLE_ROWS = 40
LEVEL_STYLES = {"warning": "bold yellow", "note": "cyan", "missing": "dim"}

_OPENING, _CLOSING = "\u201c\uff08", "\u201d\u3001\u3002\uff09\uff0c\uff1a\uff1b"
_WIDE = "\u3000-\u9fff\uff00-\uffef"
# One wide character or one word, with the punctuation that must not be parted from it.
_PIECE = f"[{_OPENING}]*(?:[{_WIDE}]|[^ {_WIDE}]+)[{_CLOSING}]* *"

Cell = str | Text | tuple[str, str]  # the last is (text, style)


class Screen:
    findings_in_full = 2  # later ones get only their title

    def __init__(self, file: IO[str] | None = None, language: str = "en") -> None:
        self.language = language
        self.file = file or io.StringIO()
        self._console = Console(file=self.file, markup=False, emoji=False, highlight=False)
        self.is_terminal = self._console.is_terminal
        self.width = self._console.width if self.is_terminal else _WIDTH_WITHOUT_TERMINAL
        self.is_unicode = self._console.encoding.startswith("utf")

    def line(self, *parts: Cell) -> None:
        text = Text.assemble(*map(self._safe, parts))
        text.rstrip()
        if self.is_terminal:
            self._console.print(text, soft_wrap=True)
        else:
            self.file.write(text.plain + "\n")

    def paragraph(self, label: Cell, *parts: Cell) -> None:
        """Wraps the parts, hanging after the label."""
        lead = Text.assemble(self._safe(label))
        text, room = Text.assemble(*map(self._safe, parts)), max(self.width - lead.cell_len, 20)
        lines = text.wrap(self._console, room) if self.language == "en" else text.divide(_line_starts(text.plain, room))
        for index, line in enumerate(lines):
            self.line(lead if index == 0 else " " * lead.cell_len, line)

    def grid(
        self, rows: Sequence[Sequence[Cell]], right: Sequence[bool], *, headed: bool = True, cut: bool = True
    ) -> None:
        """Aligned columns. If too wide, headings take two lines and the widest texts give way; numbers never do."""
        texts = [[Text.assemble(self._safe(each)) for each in row] for row in rows]
        widths = _widths(texts)
        least = (
            width if is_number else min(width, _NARROWEST_TEXT) for width, is_number in zip(widths, right, strict=True)
        )
        headings = int(headed)
        if headed and cut and sum(least) + 2 * (len(widths) - 1) > self.width:
            halves = [_halves(text.plain) for text in texts[0]]
            texts[:1], headings = ([Text(half[side]) for half in halves] for side in (0, 1)), 2
            widths = _widths(texts)
        excess = sum(widths) + 2 * (len(widths) - 1) - self.width if cut else 0
        flexible = [index for index, is_number in enumerate(right) if not is_number]
        while excess > 0 and flexible and widths[widest := max(flexible, key=widths.__getitem__)] > _NARROWEST_TEXT:
            step = max(min(excess, widths[widest] - self.width), 1)
            widths[widest], excess = widths[widest] - step, excess - step
        for number, row in enumerate(texts):
            for text, width, is_number in zip(row, widths, right, strict=True):
                text.truncate(width, overflow="ellipsis")
                text.align("right" if is_number else "left", width)
            joined = Text("  ").join(row)
            if number < headings:
                joined.stylize("bold")
            self.line(joined)

    def table(self, table: Table, top: int | None, *, cut: bool = True, is_later: bool = False) -> None:
        columns = [column for column in informative_columns(table) if not cut or column.name not in table.schema.hidden]
        if columns and not (cut or self.is_terminal):
            self.whole_table(table, columns, top)
        elif columns:
            self.fitted_table(table, columns, top, cut)
        if top is not None and len(table) > top:
            rows = counted(len(table) - top, "more row")
            alone = say("{rows}: use --table {name}", rows=rows, name=table.schema.name)
            self.line((alone if is_later else say("{rows}: use --top, or --format csv", rows=rows), "dim"))

    def fitted_table(self, table: Table, columns: list[Column], top: int | None, cut: bool) -> None:
        body = ([self.cell(row[column.name], column) for column in columns] for row in table.rows(top))
        self.grid([[*map(self.column_heading, columns)], *body], [*map(is_numeric, columns)], cut=cut)

    def whole_table(self, table: Table, columns: list[Column], top: int | None) -> None:
        """As `grid` would draw it in a file. Rows may be millions, so it goes by pieces, first for the widths."""
        count = len(table) if top is None else min(top, len(table))

        def pieces() -> Iterator[list[list[str]]]:
            yield [[printable(self.column_heading(column))] for column in columns]
            for first in range(0, count, PIECE_ROWS):
                rows = slice(first, min(first + PIECE_ROWS, count))
                yield [self._plain_cells(table.columns[column.name][rows], column) for column in columns]

        widths = [*map(max, zip(*([*map(_widest, piece)] for piece in pieces()), strict=True))]
        widths = [min(width, _WIDEST_PADDING) for width in widths]
        for piece in pieces():
            aligned = map(_aligned, piece, widths, map(is_numeric, columns))
            self.file.write("\n".join(map(str.rstrip, map("  ".join, zip(*aligned, strict=True)))) + "\n")

    def _plain_cells(self, values: Sequence[Any], column: Column) -> list[str]:
        is_as_written = not column.description and column.unit in ("text", "id", "number")  # as a query's columns are
        if is_as_written and "".join(texts := ["-" if each is None else str(each) for each in values]).isprintable():
            return texts
        return [printable(in_language(self.cell(value, column), self.language)) for value in values]

    def column_heading(self, column: Column) -> str:
        return heading(column, self.language)

    def cell(self, value: Any, column: Column) -> str:
        return shown(value, column, self.language)

    def title(self, schema: Schema) -> None:
        self.paragraph((f"{schema.name}  ", "bold cyan"), (translate(schema.description, self.language), "dim"))

    def recording_title(self, run: str, span: int) -> None:
        self.line((say("{run}, span {span}", run=run, span=span), "bold cyan"))

    def entry(self, label: str, *parts: Cell) -> None:
        """A paragraph beside a short label, such as "Step"."""
        self.paragraph((self.padded(label, 7), "bold cyan"), *parts)

    def excerpt(self, indent: int, before: str, span: str, after: str) -> None:
        """A line of a file, with `span` underlined. All three parts must be printable."""
        line, underline = underlined(before, span, after, self.width - indent)
        self.line(" " * indent, line)
        self.line(" " * indent, (underline, "red"))

    def notes(self, notes: Iterable[str]) -> None:
        for index, note in enumerate(notes):
            if index == 0:
                self.line()
            self.paragraph((say("Note: "), "dim"), note)

    def padded(self, text: str, width: int) -> str:
        """The label translated and padded to `width` cells. A wide character takes two."""
        label: str = in_language(text, self.language)
        return label + " " * (width - cell_len(label))

    def _safe(self, part: Cell) -> Cell:
        if isinstance(part, Text):
            return part
        if isinstance(part, str):
            return printable(in_language(part, self.language))
        return printable(in_language(part[0], self.language)), part[1]


def _line_starts(text: str, width: int) -> list[int]:
    """Where to break Chinese, which has no spaces between its words. A word longer than a line stays whole."""
    starts, start = [], 0
    for piece in re.finditer(_PIECE, text):
        if piece.start() > start and cell_len(text[start : piece.end()].rstrip()) > width:
            starts.append(start := piece.start())
    return starts


def _widths(texts: list[list[Text]]) -> list[int]:
    return [max(cell_len(text.plain) for text in column) for column in zip(*texts, strict=True)]


def _widest(texts: list[str]) -> int:
    return max(map(len if all(map(str.isascii, texts)) else cell_len, texts))


def _aligned(texts: list[str], width: int, is_right: bool) -> Iterator[str]:
    is_narrow = all(map(str.isascii, texts))
    lengths = repeat(width) if is_narrow else (width - cell_len(text) + len(text) for text in texts)
    return map(str.rjust if is_right else str.ljust, texts, lengths)


def _halves(heading: str) -> tuple[str, str]:
    """Two lines for a heading. Chinese has no spaces, and most of its words have two characters."""
    if " " in heading or heading.isascii():
        first, _, second = heading.rpartition(" ")
        return first, second
    middle = len(heading) // 4 * 2
    return heading[:middle], heading[middle:]


def draw_first_table(screen: Screen, answer: Answer, top: int | None) -> None:
    """Draws the first table alone, with no title or notes. It is cut to size only on a terminal."""
    screen.table(answer.tables[0], top or (_LONE_TABLE_ROWS if screen.is_terminal else None), cut=screen.is_terminal)


def draw_tables(screen: Screen, answer: Answer, top: int | None, *, is_asked: bool = False) -> None:
    """The layout of every answer that has none of its own."""
    tables = [table for table in answer.tables if len(table)]
    if not tables and answer.notes and len(answer.tables) > 1:
        screen.line(say("Nothing to show."))
        screen.notes(answer.notes)
        return
    for index, table in enumerate(tables or answer.tables[:1]):
        if index:
            screen.line()
        if len(answer.tables) > 1:
            screen.title(table.schema)
        is_later = index > 0 and not is_asked
        screen.table(table, min(top or _LATER_ROWS, _LATER_ROWS) if is_later else top, is_later=is_later)
    screen.notes(answer.notes)
