"""Gaudi's CSV files and workbooks, however a spreadsheet saved them."""

import csv
import gzip
import io
import re
import zipfile
from functools import cache

import pytest
from support import CORPUS, checks, damage, load, one, rows, write
from synthetic_gaudi import archive, as_csv, as_workbook, event_rows, node_rows
from test_gaudi import engines, expected

import stepscope
from stepscope.model.errors import FileError

REAL_EVENTS = CORPUS / "gaudi" / "debug_hw_prof_accel0_001.csv"
REAL_NODES = CORPUS / "gaudi" / "debug_hw_prof_accel0_001_analyzed_nodes.csv"


def numbers(table, change):
    return [[change(cell) if re.fullmatch(r"\d+\.\d+", cell) else cell for cell in row] for row in table]


def with_commas(table):
    return numbers(table, lambda cell: cell.replace(".", ","))


def grouped(table, marks):
    return numbers(table, lambda cell: f"{float(cell):,.6f}".translate(str.maketrans(",.", marks)))


def trimmed(row):
    return row if row[-1] else trimmed(row[:-1])


SAVED = {
    "semicolons and decimal commas": lambda table: as_csv(with_commas(table), ";", "utf-8-sig"),
    "quoted decimal commas": lambda table: as_csv(with_commas(table), quoting=csv.QUOTE_ALL),
    "unicode text": lambda table: as_csv(table, "\t", "utf-16"),
    "utf-16 with no mark": lambda table: as_csv(table, "\t", "utf-16-be"),
    "code page": lambda table: as_csv(table, ";", "cp1252"),
    "titles": lambda table: b"sep=;\r\n" + as_csv([["Run 7, by Name"], [], ["", ""], *table], ";"),
    "blank rows": lambda table: as_csv([each for row in table for each in (row, [], [""] * len(row))]),
    "reordered columns": lambda table: as_csv([row[::-1] for row in table]),
    "sorted rows": lambda table: as_csv([table[0], *sorted(table[1:], reverse=True)]),
    "repeated header": lambda table: as_csv([*table[:3], table[0], *table[3:]]),
    "thousands": lambda table: as_csv(grouped(table, ",.")),
    "german thousands": lambda table: as_csv(grouped(table, ".,"), ";"),
    "french thousands": lambda table: as_csv(grouped(table, "\u202f,"), ";"),
    "short rows": lambda table: as_csv(map(trimmed, table)),
    "old mac": lambda table: as_csv(table, lineterminator="\r").rstrip(),
    "gzip": lambda table: gzip.compress(as_csv(table)),
    "workbook": lambda table: as_workbook(About=[["nothing"]], Data=[["Title"], [], *table]),
}
TABLES = {
    "events": event_rows,
    "nodes": node_rows,
    "real events": lambda: list(csv.reader(io.StringIO(REAL_EVENTS.read_text(encoding="utf-8")))),
    "real nodes": lambda: list(csv.reader(io.StringIO(REAL_NODES.read_text(encoding="utf-8")))),
}


def everything(content):
    run = load(content)
    events = rows(run, "select name, kind, family, start_ns, duration_ns, args from events order by all")
    counters = rows(run, "select name, time_ns, series, value from counters order by all")
    return engines(run), events, counters, damage(run), list(checks(run))


@cache
def unchanged(table):
    return everything(as_csv(TABLES[table]()))


@pytest.mark.corpus
@pytest.mark.parametrize("path", [REAL_EVENTS, REAL_NODES], ids=["events", "nodes"])
def test_intels_own_active_times(path):
    run = stepscope.load(path)
    assert engines(run) == {"MME": (18_814, 0, 18_814), "TPC": (3_722, 0, 3_722)}
    assert [row["busy_ns"] for row in run.summary().rows("devices")] == [18_814 + 3_722]
    assert damage(run) == {}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    "table", [pytest.param(name, marks=[pytest.mark.corpus] if "real" in name else []) for name in TABLES]
)
def test_a_spreadsheet_changes_nothing(table, saved):
    original = unchanged(table)
    assert original[0]["MME"][0] > 0
    assert everything(SAVED[saved](TABLES[table]())) == original


def test_counters_and_dates_keep_their_digits():
    run = load(as_csv(numbers(event_rows(), lambda cell: f"1700000{cell}" if len(cell) > 9 else cell)))
    assert one(run, "select origin_ns from traces") == 1_700_000_554_804_100_125
    assert engines(run) == expected(3)
    assert rows(run, "select distinct name, series, value from counters") == [("stalls", "SPMU value", 2.5)]


def test_rounded_times_are_a_warning():
    run = load(as_csv(numbers(event_rows(), lambda cell: f"{float(cell):.1f}")))
    assert "100 ns" in checks(run)["rounded-times"]["message"]
    assert any("100 ns" in note for note in run.engines().notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (as_csv(numbers(event_rows(), lambda cell: f"{float(cell):.2E}")), r"5\.55E\+08, so its times are lost"),
        (as_csv(numbers(event_rows(), lambda c: f"{int(c.replace('.', '')):_}".replace("_", ".")), ";"), "thousands"),
        (as_csv([*event_rows()[:9], *with_commas(event_rows()[9:])], ";"), "mixes decimal points"),
        (b"Unit;Node Name;Active (us)\nMME;fc;18,814\n", r"18,814 in the column 'Active \(us\)' may have"),
    ],
    ids=["scientific", "decimals taken for thousands", "mixed", "ambiguous"],
)
def test_numbers_that_lost_their_meaning_are_refused(content, message):
    with pytest.raises(FileError, match=message):
        load(content)


def test_skipped_rows_are_counted():
    table = event_rows()
    table += [["Total", "", "", "", "12.000000"], [*table[1], "surplus"], [*table[1][:4], "#VALUE!", *table[1][5:]]]
    run = load(as_csv(table))
    assert engines(run) == expected(3)
    assert damage(run) == {"skipped-row": 3}
    assert checks(run)["skipped-rows"]["level"] == "warning"


def test_a_cut_row_is_not_read_as_a_shorter_number():
    text = as_csv(event_rows())
    run = load(text[: text.rindex(b"554806700") + 5])
    assert damage(run) == {"truncated": 1, "unpaired": 1}
    assert engines(run)["NIC"][0] == 200_000


def test_a_node_is_busy_for_its_active_time_not_its_duration():
    run = load(as_csv(node_rows()))
    assert engines(run) == {"MME": (18_500, 0, 18_500), "TPC": (3_250, 0, 3_250)}
    assert one(run, "select duration_ns, args->>'Duration (us)' from events where name = 'pack'") == (1_250, "4")
    assert "active-time" in checks(run)


def test_nodes_that_overlap_without_pauses_are_a_union():
    run = load(as_csv(node_rows(("MME", "a", 1, 11, 10, 7), ("MME", "b", 6, 16, 10, 2), ("TPC", "c", 8, 18, 10, 2))))
    assert engines(run) == {"MME": (15_000, 8_000, 7_000), "TPC": (10_000, 8_000, 2_000)}


def test_a_busy_time_that_depends_on_pauses_is_unknown():
    nodes = ("MME", "a", 1, 21, 20, 17), ("TPC", "b", 2, 12, 2, 0), ("TPC", "c", 5, 25, 4, 3)
    run = load(as_csv(node_rows(*nodes)))
    assert engines(run) == {"MME": (20_000, 3_000, 17_000), "TPC": (None, None, None)}
    found = [(row["name"], row["busy_ns"], row["exposed_ns"]) for row in run.engines().rows("nodes")]
    assert found == [("a", 20_000, 17_000), ("c", 4_000, 3_000), ("b", 2_000, 0)]
    assert [row["busy_ns"] for row in run.summary().rows("devices")] == [None]
    assert damage(run) == {}


def test_a_table_with_no_active_column_has_no_busy_time():
    run = load(as_csv([row[:6] for row in node_rows()]))
    assert set(engines(run).values()) == {(None, None, None)}
    assert "includes its pauses" in checks(run)["no-device-time"]["message"]


@pytest.mark.parametrize("table", [event_rows, node_rows])
def test_a_header_alone_is_an_empty_trace(table):
    assert "empty" in checks(load(as_csv(table()[:1])))


def test_the_tables_of_one_capture_count_once(tmp_path):
    write(tmp_path / "prof_accel0_analyzed_nodes.csv", as_csv(node_rows()))
    write(tmp_path / "prof_accel0_analyzed_nodes.xlsx", as_workbook(Nodes=node_rows()))
    assert one(stepscope.load(tmp_path), "select path from traces").endswith("nodes.csv")
    write(tmp_path / "prof_accel0.csv", as_csv(event_rows()))
    assert one(stepscope.load(tmp_path), "select format from traces") == "gaudi-events"


def test_a_second_sheet_of_nodes_is_named():
    assert "'Again'" in checks(load(as_workbook(Nodes=node_rows(), Again=node_rows())))["assumed"]["message"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda xml: xml + b" " * (20 << 20), "expands to"),
        (lambda xml: b'<!DOCTYPE a [<!ENTITY b "c">]>' + xml, "cut or damaged"),
    ],
    ids=["padding", "entities"],
)
def test_workbook_bombs_are_refused(change, message):
    with zipfile.ZipFile(io.BytesIO(as_workbook(Nodes=node_rows()))) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    parts["xl/worksheets/sheet1.xml"] = change(parts["xl/worksheets/sheet1.xml"])
    with pytest.raises(FileError, match=message):
        load(archive("zip", parts))
