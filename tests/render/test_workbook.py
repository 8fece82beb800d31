"""Workbooks, read back as a spreadsheet reads them."""

import errno
import io
import tempfile
import zipfile
from dataclasses import replace

import openpyxl
import pytest
from support import load, training

from stepscope.model.answer import Answer, Schema
from stepscope.model.finding import Finding
from stepscope.model.source_line import SourceLine
from stepscope.render import sheet_rows, workbook
from stepscope.render.workbook import write_workbook

THINGS = Schema.of(
    "things",
    "Some things.",
    name=("text", "Its name."),
    time_ns=("ns", "Its time."),
    share=("share", "Its share."),
    partial=("flag", "Whether it is partial."),
)
FINDING = Finding(
    "sync", "=Title", "Seen.", "Do.", 1500, None, SourceLine("a.py", 7, "f", "x.item()"), 0, [1], "run", 1
)


def things(rows, name="things"):
    return replace(THINGS, name=name).table(rows)


def written(answers, language="en"):
    write_workbook(file := io.BytesIO(), answers, language)
    return file


def read(*rows, **answers):
    return openpyxl.load_workbook(written(answers or {"summary": Answer([things(rows)])}))


def words(sheet):
    return "\n".join(str(value) for row in sheet.values for value in row if value is not None)


def test_numbers_are_numbers_and_unknown_is_empty():
    sheet = read({"name": "a", "time_ns": 1234567890123, "share": 0.25, "partial": False}, {"name": "b"})["things"]
    header = ("name", "time_ns", "share", "partial")
    assert list(sheet.values) == [header, ("a", 1234567890123, 0.25, False), ("b", None, None, None)]
    assert [sheet["B2"].number_format, sheet["C2"].number_format] == ["#,##0", "0.0%"]
    assert (sheet.freeze_panes, sheet.auto_filter.ref, sheet["B1"].comment.text) == ("A2", "A1:D3", "Its time.")
    assert sheet.column_dimensions["B"].width > len("1,234,567,890,123")


def test_every_table_of_a_real_answer_comes_back():
    run = load(training())
    answers = {name: getattr(run, name)()._answer for name in ("summary", "steps", "ops", "kernels", "comms")}
    book = openpyxl.load_workbook(written(answers))
    listed = [row for row in book["Contents"].iter_rows(min_row=5) if row[1].hyperlink]
    tables = [table for answer in answers.values() for table in answer.tables if len(table)]
    assert len(listed) == len(tables) > 10
    for line, table in zip(listed, tables, strict=True):
        assert line[1].hyperlink.location == f"'{line[1].value}'!A1"
        assert (line[2].value, line[3].value) == (len(table), table.schema.description)
        header, *rows = book[line[1].value].values
        for row, expected in zip(rows, table.rows(), strict=True):
            assert dict(zip(header, row, strict=True)) == {
                key: pytest.approx(value) if isinstance(value, float) else value for key, value in expected.items()
            }


def test_names_stay_text():
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "{=1+1}", "http://example.invalid/", "mailto:a@b", "007", "1e5", "TRUE"]
    names += ["<r><t>a</t></r></is><f>1+1</f><is><r></r>", "<r>&</r>", " padded ", "a\nb", "名字😀"]
    file = written({"summary": Answer([things({"name": name} for name in names)], names, [FINDING])})
    cells = openpyxl.load_workbook(file)["things"]["A"][1:]
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in cells] == [(name, "s", None) for name in names]
    with zipfile.ZipFile(file) as archive:
        parts = [archive.read(name) for name in archive.namelist()]
    assert not any(b"<f>" in part or b"<f " in part or b'"External"' in part for part in parts)


def test_characters_that_xml_cannot_hold_are_spelled_out():
    sheet = read({"name": "a\0\x1b\r\ud800\udcff"}, {"name": "\uffff"}, {"name": ["x", {"y": 1}]})["things"]
    assert sheet["A2"].value == r"a\x00\x1b\r\ud800\xff"
    assert sheet["A4"].value == '["x", {"y": 1}]'


@pytest.mark.parametrize("character", ["x", "😀", "\0"])
def test_a_long_cell_is_cut_and_says_so(character):
    book = read({"name": "y" + character * 40_000}, {"name": "z" * 32_767})
    cut = book["things"]["A2"].value
    assert cut.endswith("…")
    assert 32_766 <= len(cut.encode("utf-16-le")) // 2 <= 32_767
    assert book["things"]["A3"].value == "z" * 32_767
    assert "ending in …: 1." in words(book["Contents"])


def test_long_integers_keep_every_digit():
    values = [10**15 - 1, 10**15 + 1, 1_700_000_000_123_456_789, -(2**63)]
    book = read(*({"time_ns": value, "share": float("nan")} for value in values))
    assert [cell.value for cell in book["things"]["B"][1:]] == [values[0], *map(str, values[1:])]
    assert book["things"]["C2"].value is None
    assert "15 digits" in words(book["Contents"])
    assert "15 digits" not in words(read({"time_ns": 1})["Contents"])


def test_rows_past_the_limit_continue_on_more_sheets(monkeypatch):
    monkeypatch.setattr(workbook, "_MOST_ROWS", 4)
    book = read(*({"time_ns": number} for number in range(9)))
    assert book.sheetnames[2:] == ["things", "things (2)", "things (3)"]
    assert [cell.value for sheet in book.worksheets[2:] for cell in sheet["B"][1:]] == list(range(9))
    assert "continues" in words(book["Contents"])


def test_sheet_names_are_legal_and_tables_come_once():
    one, two = [{"name": "a"}], [{"name": "b"}]
    odd = ["findings", "History", "'a/b:[c]*?\\'", "x" * 40, "x" * 41]
    book = read(
        summary=Answer([things(one), things(one, "shared"), things([], "empty")]),
        things=Answer([things(two), things(one, "shared"), *(things(one, name) for name in odd)]),
    )
    assert book.sheetnames == [
        *("Contents", "Findings", "summary things", "shared", "things", "findings (2)", "History (2)"),
        *("_a_b__c_____", "x" * 31, "x" * 27 + " (2)"),
    ]


def test_findings_and_notes_come_once_in_the_language():
    answer = Answer([], ["A note."], [FINDING, replace(FINDING, source=None, saving_ns=None)])
    contents, findings = openpyxl.load_workbook(written({"summary": answer, "other": answer}, "zh"))
    assert (contents.title, words(contents).count("A note.")) == ("目录", 1)
    assert [row[:7] for row in findings.values][1:] == [
        ("=Title", 1500, "Seen.", "Do.", "a.py", 7, "x.item()"),
        ("=Title", None, "Seen.", "Do.", None, None, None),
    ]
    assert not any(cell.comment.text.isascii() for cell in findings[1])


def test_no_temporary_file_is_left(tmp_path, monkeypatch):
    class FullDisk(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    answers = {"summary": Answer([things([{"name": "a"}])])}
    written(answers)
    with pytest.raises(OSError, match="No space"):
        write_workbook(FullDisk(), answers, "en")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 0, -5, 10**15 - 1, -(10**15), 0.1, 1e300, float("nan"), [1, "<"], {"a": None}),
        *("", " a ", "a\n", "<r>&amp;</r>", "]]>", "=A1", "_x0041_", "\0\x1b\udc80", "\uffff", "名😀", "😀" * 20_000),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_rows_written_in_bulk_read_as_those_that_xlsxwriter_writes(value, monkeypatch):
    monkeypatch.setattr(sheet_rows, "_ROWS_AT_ONCE", 2)
    rows = [{"name": each, "time_ns": number} for number, each in enumerate([value, value, value, None, "a", value])]
    book = read(summary=Answer([things(rows)], [], [replace(FINDING, title=value)]))
    assert [row[1] for row in book["things"].values] == ["time_ns", *range(6)]
    cells = [book["Findings"]["A2"], *(book["things"][f"A{row}"] for row in (2, 3, 4, 7))]
    assert len({(cell.value, cell.quotePrefix or cell.value is None) for cell in cells}) == 1
    assert (book["things"]["A5"].value, book["things"].dimensions) == (None, "A1:D7")


def test_no_text_can_pass_for_the_mark_of_a_style():
    text = "".join(map(chr, range(0x0B, 0x20)))
    assert read({"name": text, "time_ns": 1})["things"]["A2"].value == text.encode("unicode_escape").decode()


def test_a_name_of_digits_is_not_flagged_as_a_number():
    with zipfile.ZipFile(written({"summary": Answer([things([{"name": "007"}])])})) as archive:
        assert b'numberStoredAsText="1"' in archive.read("xl/worksheets/sheet3.xml")


@pytest.mark.parametrize("text", ["word " * 60, "词语" * 75])
def test_a_row_is_high_enough_for_its_wrapped_text(text):
    book = read(summary=Answer([things([{"name": text}])], [text], [replace(FINDING, advice=text)]))
    for sheet in (book["Contents"], book["Findings"]):
        (cell,) = (cell for row in sheet.rows for cell in row if cell.value == text)
        assert sheet.row_dimensions[cell.row].height >= 15 * 300 / sheet.column_dimensions[cell.column_letter].width
    assert book["things"].row_dimensions[2].height is None
