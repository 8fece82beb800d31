"""Answers as an Excel workbook: contents, findings, and a sheet per table."""

import math
import os
import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import IO, Any

import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from stepscope.model.answer import Answer, Schema, Table
from stepscope.model.display import printable
from stepscope.model.finding import Finding
from stepscope.model.message import say
from stepscope.render.messages import localised_schema, translate
from stepscope.render.sheet_rows import EXACT_BELOW, Body, Cells, as_text, fill_sheets
from stepscope.sources.temporary import temporary_errors, temporary_folder

# Excel's limits.
_MOST_ROWS = 1_048_575  # below the header
_LONGEST_NAME = 31

_NUMBER_FORMATS = {"ns": "#,##0", "bytes": "#,##0", "count": "#,##0", "id": "0", "share": "0.0%", "number": "General"}
_SOURCE = ("file", "line", "text")
_WIDEST_COLUMN = 60
_CONTENTS_WIDTHS = (14, _LONGEST_NAME, 12, 100)
_LINE_HEIGHT, _HIGHEST_ROW = 15, 409  # in points
_LINE_FILL = 0.95  # of a column's width, since lines end between words

_Line = tuple[str, str, int, str]  # of the contents: an analysis, a sheet, its rows and its description


def write_workbook(file: IO[bytes], answers: Mapping[str, Answer], language: str, about: Sequence[str] = ()) -> None:
    """The answers, and the first notes in `about`, are already in `language`.

    Rows go through a temporary folder, so memory does not grow with them.
    """
    with ExitStack() as stack:
        # An archive that fails halfway prints a traceback later, so `file` only gets a finished one.
        with temporary_errors():
            folder = stack.enter_context(temporary_folder())
            outline, path = (os.path.join(folder, name) for name in ("outline.xlsx", "workbook.xlsx"))
            book = _Book(xlsxwriter.Workbook(outline, {"constant_memory": True, "tmpdir": folder}), folder)
            _write_report(book, answers, language, about)
            try:
                book.workbook.close()
            except FileCreateError as error:
                raise error.args[0] from None  # the OSError that it wraps
            fill_sheets(outline, book.bodies, path)
        with open(path, "rb") as finished:
            shutil.copyfileobj(finished, file)


class _Book:
    def __init__(self, workbook: Any, folder: str) -> None:
        self.workbook, self.cells, self._folder = workbook, Cells(), folder
        self.bodies: dict[int, Body] = {}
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
            elif isinstance(value, int) and abs(value) < EXACT_BELOW:
                sheet.write_number(row, place, value, styles[place])
            else:
                self._text(sheet, row, place, self.cells.text(value), styles[place])

    def grid(self, sheet: Any, columns: Sequence[Sequence[Any]], rows: range, styles: Sequence[Any]) -> None:
        """Writes `rows` of the columns below the header."""
        for place, style in enumerate(styles):
            sheet.write_blank(len(rows), place, None, style)
        number = self.workbook.worksheets().index(sheet) + 1
        self.bodies[number] = self.cells.write_body(os.path.join(self._folder, f"{number}.xml"), columns, rows, styles)

    def _text(self, sheet: Any, row: int, place: int, text: str, style: Any) -> None:
        if text.startswith("<r>") and text.endswith("</r>"):
            # Some versions of XlsxWriter take this for their own markup, and write it unescaped.
            sheet.write_rich_string(row, place, text[0], text[1], text[2:], style)
        else:
            sheet.write_string(row, place, text, style)


def _width(value: Any) -> int:
    if isinstance(value, float):
        return 11
    text = f"{value:,}" if isinstance(value, int) else as_text(value)[:2000]
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


def _fit_row(sheet: Any, row: int, values: Iterable[Any], widths: Iterable[int]) -> None:
    """Makes room for wrapped text, which LibreOffice would otherwise cut, or draw over the next row."""
    texts = ((value, width) for value, width in zip(values, widths, strict=True) if isinstance(value, str))
    lines = max((math.ceil(_width(text) / (width * _LINE_FILL)) for text, width in texts), default=1)
    if lines > 1:
        sheet.set_row(row, min(lines * _LINE_HEIGHT, _HIGHEST_ROW))


def _write_report(book: _Book, answers: Mapping[str, Answer], language: str, about: Sequence[str]) -> None:
    contents = book.sheet(translate(say("Contents"), language))
    lines = [_write_findings(book, answers.values(), language), *_write_tables(book, answers)]
    notes: dict[str, list[str]] = {note: [] for note in about}
    for analysis, answer in answers.items():
        for note in answer.notes:
            notes.setdefault(note, []).append(analysis)
    notes |= {translate(note, language): [] for note in _own_notes(book, answers.values())}
    _write_contents(book, contents, lines, notes, language)


def _write_findings(book: _Book, answers: Iterable[Answer], language: str) -> _Line:
    schema = Schema.of(
        "findings",
        say("What to fix, largest saving first."),
        title=("text", say("What is wrong.")),
        saving_ns=("ns", say("What a fix would save per step, as the replay predicts.")),
        evidence=("text", say("What the trace shows.")),
        advice=("text", say("What to change.")),
        source_file=("text", say("The file of your code that is responsible.")),
        source_line=("id", say("The line in that file.")),
        source_text=("text", say("That line's text, if it could be read.")),
        rank=("id", say("The rank, if the finding concerns only one.")),
        code=("text", say("The kind of finding.")),
        run=("text", say("The run that it was found in.")),
        span=("id", say("The span that it was found in.")),
        saving_low_ns=("ns", say("The low end of that saving's range.")),
        saving_high_ns=("ns", say("The high end.")),
    )
    findings: list[Finding] = []
    for answer in answers:
        findings += [finding for finding in answer.findings if finding not in findings]
    rows = [vars(each) | {f"source_{key}": getattr(each.source, key, None) for key in _SOURCE} for each in findings]
    sheet, schema = book.sheet(translate(say("Findings"), language)), localised_schema(schema, language)
    _write_grid(book, sheet, schema.table(rows), range(len(rows)), text_wrap=True)
    return "", sheet.name, len(rows), schema.description


def _write_tables(book: _Book, answers: Mapping[str, Answer]) -> Iterator[_Line]:
    """A table that several analyses give is written once, and listed for each."""
    tables = [(analysis, table) for analysis, answer in answers.items() for table in answer.tables if len(table)]
    contents = [(table.schema.name, table.columns) for _, table in tables]
    originals = [contents.index(each) for each in contents]
    uses = Counter(contents[original][0] for original in set(originals))
    sheets: dict[tuple[int, int], Any] = {}
    for (analysis, table), original in zip(tables, originals, strict=True):
        name = table.schema.name
        for first in range(0, len(table), _MOST_ROWS):
            rows = range(len(table))[first : first + _MOST_ROWS]
            if (original, first) not in sheets:
                sheets[original, first] = book.sheet(
                    name if uses[name] == 1 or name == analysis else f"{analysis} {name}"
                )
                _write_grid(book, sheets[original, first], table, rows)
            yield analysis, sheets[original, first].name, len(rows), table.schema.description


def _own_notes(book: _Book, answers: Iterable[Answer]) -> Iterator[str]:
    yield say("Columns ending _ns are nanoseconds, and _bytes are bytes. An empty cell is unknown.")
    if book.cells.long_integers:
        yield say("Integers of more than 15 digits are stored as text, since Excel would round them.")
    if book.cells.cut:
        yield say(
            "Cells cut to Excel's 32,767 characters, and ending in …: {count}. JSON and CSV hold them whole.",
            count=book.cells.cut,
        )
    if any(len(table) > _MOST_ROWS for answer in answers for table in answer.tables):
        yield say("A table with more rows than a sheet holds continues on the next sheet.")


def _write_contents(book: _Book, sheet: Any, lines: list[_Line], notes: dict[str, list[str]], language: str) -> None:
    plain, prose = book.style(), book.style(text_wrap=True)
    count = book.style(num_format="#,##0", align="right", indent=1)
    link = book.style(font_color="#1A5FD0", underline=1)
    sheet.hide_gridlines(2)
    for place, width in enumerate(_CONTENTS_WIDTHS):
        sheet.set_column(place, place, width)
    book.row(sheet, 0, [translate(say("stepscope report"), language)], [book.style(bold=True, font_size=16)])
    headers = (say("Analysis"), say("Sheet"), say("Rows"), say("Description"))
    book.row(sheet, 2, (translate(each, language) for each in headers), [book.header] * 4)
    for row, (analysis, name, rows, description) in enumerate(lines, 3):
        _fit_row(sheet, row, values := [analysis or None, None, rows, description], _CONTENTS_WIDTHS)
        book.row(sheet, row, values, [plain, link, count, prose])
        sheet.write_url(row, 1, f"internal:'{name}'!A1", link, name)
    row = len(lines) + 4
    book.row(sheet, row, [translate(say("Notes"), language), "", "", ""], [book.header] * 4)
    for number, (note, analyses) in enumerate(notes.items(), row + 1):
        _fit_row(sheet, number, values := [None, ", ".join(analyses) or None, None, note], _CONTENTS_WIDTHS)
        book.row(sheet, number, values, [prose] * 4)


def _write_grid(book: _Book, sheet: Any, table: Table, rows: range, *, text_wrap: bool = False) -> None:
    columns = table.schema.columns
    values = [table.columns[column.name] for column in columns]
    styles = [
        book.style(num_format=_NUMBER_FORMATS[column.unit], align="right", indent=1)
        if column.unit in _NUMBER_FORMATS
        # The prefix keeps a name such as =A1 text even after its cell is edited.
        else book.style(quote_prefix=column.unit != "flag", text_wrap=text_wrap)
        for column in columns
    ]
    book.row(sheet, 0, (column.name for column in columns), [book.header] * len(columns))
    sample = [*rows[:100], *rows[:: len(rows) // 100 + 1]]
    widths = []
    for place, column in enumerate(columns):
        known = [values[place][row] for row in sample if values[place][row] is not None]
        if column.unit in _NUMBER_FORMATS:
            # A number too wide for its column is shown as ###.
            known.append(max(filter(int.__instancecheck__, values[place]), key=abs, default=0))
        width = max(_width(column.name) + 2, *map(_width, known), 0) + 2  # the filter's button takes two
        widths.append(min(width, _WIDEST_COLUMN))
        sheet.set_column(place, place, widths[-1])
        if column.description:
            size = {"width": 320, "height": 40 + 18 * (_width(column.description) // 45), "font_size": 10}
            sheet.write_comment(0, place, as_text(column.description), size)
    if text_wrap:
        for number, row in enumerate(rows, 1):
            _fit_row(sheet, number, cells := [column[row] for column in values], widths)
            book.row(sheet, number, cells, styles)
    else:
        book.grid(sheet, values, rows, styles)
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, len(rows), len(columns) - 1)
    sheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
