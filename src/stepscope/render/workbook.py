"""Answers as an Excel workbook: contents, findings, and a sheet per table."""

import json
import math
import os
import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from stepscope.model.answer import Answer, Column, Table
from stepscope.model.display import printable
from stepscope.model.finding import Finding
from stepscope.model.message import say
from stepscope.render.messages import translate
from stepscope.sources.temporary import temporary_folder

# Excel's limits.
_MOST_ROWS = 1_048_575  # below the header
_LONGEST_CELL = 32_767  # in UTF-16 units
_LONGEST_NAME = 31
_EXACT_BELOW = 10**15  # it keeps 15 digits

_NUMBER_FORMATS = {"ns": "#,##0", "bytes": "#,##0", "count": "#,##0", "id": "0", "share": "0.0%", "number": "General"}
_SOURCE = ("file", "line", "text")
_WIDEST_COLUMN = 60
_PROSE_WIDTH = 100


def write_workbook(file: IO[bytes], answers: Mapping[str, Answer], language: str) -> None:
    """The answers are already in `language`. Rows go through a temporary folder, so memory does not grow with them."""
    with temporary_folder() as folder:
        # An archive that fails halfway prints a traceback later, so `file` only gets a finished one.
        path = os.path.join(folder, "workbook.xlsx")
        book = _Book(xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": folder, "use_zip64": True}))
        _Report(book, language).write(answers)
        try:
            book.workbook.close()
        except FileCreateError as error:
            raise error.args[0] from None  # the OSError that it wraps
        with open(path, "rb") as finished:
            shutil.copyfileobj(finished, file)


class _Book:
    """Writes values to cells within Excel's limits, and counts those that it had to cut or store as text."""

    def __init__(self, workbook: Any) -> None:
        self.workbook = workbook
        self.cut_cells = self.long_integers = 0
        self._names = {"history"}  # which Excel keeps for itself
        self._styles: dict[str, Any] = {}
        self.header = self.style(bold=True, font_color="#FFFFFF", bg_color="#2F3E56")

    def style(self, **properties: Any) -> Any:
        if (key := repr(properties)) not in self._styles:
            self._styles[key] = self.workbook.add_format({"valign": "top", **properties})
        return self._styles[key]

    def sheet(self, wanted: str) -> Any:
        stem = re.sub(r"[\[\]:*?/\\'\U00010000-\U0010ffff]", "_", printable(wanted)).strip() or "_"
        name, number = stem[:_LONGEST_NAME], 1
        while name.lower() in self._names:
            suffix = f" ({(number := number + 1)})"
            name = stem[: _LONGEST_NAME - len(suffix)] + suffix
        self._names.add(name.lower())
        return self.workbook.add_worksheet(name)

    def row(self, sheet: Any, row: int, values: Iterable[Any], styles: Sequence[Any]) -> None:
        for place, value in enumerate(values):
            if value is None:
                continue
            if isinstance(value, bool):
                sheet.write_boolean(row, place, value, styles[place])
            elif isinstance(value, float):
                if math.isfinite(value):
                    sheet.write_number(row, place, value, styles[place])
            elif isinstance(value, int) and abs(value) < _EXACT_BELOW:
                sheet.write_number(row, place, value, styles[place])
            else:
                self.long_integers += isinstance(value, int)
                self._text(sheet, row, place, _as_text(value), styles[place])

    def _text(self, sheet: Any, row: int, place: int, text: str, style: Any) -> None:
        if len(text) > _LONGEST_CELL // 2 and len(encoded := text.encode("utf-16-le")) > 2 * _LONGEST_CELL:
            text = encoded[: 2 * (_LONGEST_CELL - 1)].decode("utf-16-le", "ignore") + "…"
            self.cut_cells += 1
        if text.startswith("<r>") and text.endswith("</r>"):
            # Some versions of XlsxWriter take this for their own markup, and write it unescaped.
            sheet.write_rich_string(row, place, text[0], text[1], text[2:], style)
        else:
            sheet.write_string(row, place, text, style)


def _as_text(value: Any) -> str:
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), keep="\n\t")


def _width(value: Any) -> int:
    if isinstance(value, float):
        return 11
    text = f"{value:,}" if isinstance(value, int) else _as_text(value)[:2000]
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


@dataclass
class _ListedTable:
    analysis: str
    table: Table
    first: "_ListedTable | None" = None  # an earlier entry with the same table
    sheets: list[tuple[str, int]] = field(default_factory=list)  # each one's name and rows


def _entries(answers: Mapping[str, Answer]) -> list[_ListedTable]:
    entries: list[_ListedTable] = []
    for analysis, answer in answers.items():
        for table in filter(len, answer.tables):
            namesakes = (each for each in entries if each.table.schema.name == table.schema.name)
            same = (each for each in namesakes if each.table.columns == table.columns)
            entries.append(_ListedTable(analysis, table, next(same, None)))
    return entries


class _Report:
    def __init__(self, book: _Book, language: str) -> None:
        self._book, self._language = book, language

    def write(self, answers: Mapping[str, Answer]) -> None:
        contents = self._book.sheet(self._translated(say("Contents")))
        findings: list[Finding] = []
        for answer in answers.values():
            findings += [finding for finding in answer.findings if finding not in findings]
        findings_sheet = self._findings(findings)
        entries = _entries(answers)
        distinct = [entry for entry in entries if entry.first is None]
        uses = Counter(entry.table.schema.name for entry in distinct)
        for entry in distinct:
            name = entry.table.schema.name
            title = name if uses[name] == 1 or name == entry.analysis else f"{entry.analysis} {name}"
            for first in range(0, len(entry.table), _MOST_ROWS):
                sheet, rows = self._book.sheet(title), range(len(entry.table))[first : first + _MOST_ROWS]
                columns = entry.table.schema.columns
                self._grid(sheet, columns, [entry.table.columns[each.name] for each in columns], rows)
                entry.sheets.append((sheet.name, len(rows)))
        lines = [("", findings_sheet, len(findings), self._translated(say("What to fix, largest saving first.")))]
        for entry in entries:
            lines += [(entry.analysis, *each, entry.table.schema.description) for each in (entry.first or entry).sheets]
        notes: dict[str, list[str]] = {}
        for analysis, answer in answers.items():
            for note in answer.notes:
                notes.setdefault(note, []).append(analysis)
        notes |= {
            self._translated(note): [] for note in self._own_notes(any(len(each.sheets) > 1 for each in distinct))
        }
        self._contents(contents, lines, notes)

    def _translated(self, text: str) -> str:
        return translate(text, self._language)

    def _own_notes(self, is_continued: bool) -> Iterable[str]:
        yield say("Columns ending _ns are nanoseconds, and _bytes are bytes. An empty cell is unknown.")
        if self._book.long_integers:
            yield say("Integers of more than 15 digits are stored as text, since Excel would round them.")
        if self._book.cut_cells:
            yield say(
                "Cells cut to Excel's 32,767 characters, and ending in …: {count}. JSON and CSV hold them whole.",
                count=self._book.cut_cells,
            )
        if is_continued:
            yield say("A table with more rows than a sheet holds continues on the next sheet.")

    def _contents(self, sheet: Any, lines: list[tuple[str, str, int, str]], notes: dict[str, list[str]]) -> None:
        book = self._book
        plain, prose = book.style(), book.style(text_wrap=True)
        count = book.style(num_format="#,##0", align="right", indent=1)
        link = book.style(font_color="#1A5FD0", underline=1)
        sheet.hide_gridlines(2)
        for place, width in enumerate((14, _LONGEST_NAME, 12, _PROSE_WIDTH)):
            sheet.set_column(place, place, width)
        book.row(sheet, 0, [self._translated(say("stepscope report"))], [book.style(bold=True, font_size=16)])
        headers = (say("Analysis"), say("Sheet"), say("Rows"), say("Description"))
        book.row(sheet, 2, map(self._translated, headers), [book.header] * 4)
        for row, (analysis, name, rows, description) in enumerate(lines, 3):
            book.row(sheet, row, [analysis or None, None, rows, description], [plain, link, count, prose])
            sheet.write_url(row, 1, f"internal:'{name}'!A1", link, name)
        row = len(lines) + 4
        book.row(sheet, row, [self._translated(say("Notes")), "", "", ""], [book.header] * 4)
        for number, (note, analyses) in enumerate(notes.items(), row + 1):
            book.row(sheet, number, [None, ", ".join(analyses) or None, None, note], [prose] * 4)

    def _findings(self, findings: list[Finding]) -> str:
        columns = (
            Column("title", "text", say("What is wrong.")),
            Column("saving_ns", "ns", say("What a fix would save per step, as the replay predicts.")),
            Column("evidence", "text", say("What the trace shows.")),
            Column("advice", "text", say("What to change.")),
            Column("source_file", "text", say("The file of your code that is responsible.")),
            Column("source_line", "id", say("The line in that file.")),
            Column("source_text", "text", say("That line's text, if it could be read.")),
            Column("rank", "id", say("The rank, if the finding concerns only one.")),
            Column("code", "text", say("The kind of finding.")),
            Column("run", "text", say("The run that it was found in.")),
            Column("span", "id", say("The span that it was found in.")),
            Column("saving_low_ns", "ns", say("The low end of that saving's range.")),
            Column("saving_high_ns", "ns", say("The high end.")),
        )
        rows = [vars(each) | {f"source_{key}": getattr(each.source, key, None) for key in _SOURCE} for each in findings]
        values = [[row[column.name] for row in rows] for column in columns]
        sheet = self._book.sheet(self._translated(say("Findings")))
        described = [Column(each.name, each.unit, self._translated(each.description)) for each in columns]
        self._grid(sheet, described, values, range(len(findings)), text_wrap=True)
        return str(sheet.name)

    def _grid(
        self, sheet: Any, columns: Sequence[Column], values: Sequence[Sequence[Any]], rows: range, **text_style: Any
    ) -> None:
        book = self._book
        styles = [
            book.style(num_format=_NUMBER_FORMATS[column.unit], align="right")
            if column.unit in _NUMBER_FORMATS
            # The prefix keeps a name such as =A1 text even after its cell is edited.
            else book.style(quote_prefix=column.unit != "flag", **text_style)
            for column in columns
        ]
        book.row(sheet, 0, (column.name for column in columns), [book.header] * len(columns))
        sample = [*rows[:100], *rows[:: len(rows) // 100 + 1]]
        for place, column in enumerate(columns):
            known = [values[place][row] for row in sample if values[place][row] is not None]
            if column.unit in _NUMBER_FORMATS:
                # A number too wide for its column is shown as ###.
                known.append(max((each for each in values[place] if isinstance(each, int)), key=abs, default=0))
            width = max(_width(column.name) + 2, *map(_width, known), 0) + 2  # the filter's button takes two
            sheet.set_column(place, place, min(width, _WIDEST_COLUMN))
            if column.description:
                size = {"width": 320, "height": 40 + 18 * (_width(column.description) // 45), "font_size": 10}
                sheet.write_comment(0, place, _as_text(column.description), size)
        for number, row in enumerate(rows, 1):
            book.row(sheet, number, [column[row] for column in values], styles)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, len(rows), len(columns) - 1)
        sheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
