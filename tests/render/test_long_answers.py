"""Answers too long to hold as Python values are the same as short ones."""

import json
import pickle

import pytest
from support import load, training

from stepscope.model import answer, columns
from stepscope.model.answer import Answer, Schema
from stepscope.model.columns import Encoded, chained
from stepscope.model.errors import UsageError
from stepscope.render import data
from stepscope.sql import query, tables


@pytest.fixture
def shrink(monkeypatch):
    def shrunk():
        monkeypatch.setattr(columns, "_MOST_DECODED_ROWS", 1)
        monkeypatch.setattr(answer, "PIECE_ROWS", 2)
        monkeypatch.setattr(columns, "PIECE_ROWS", 2)
        monkeypatch.setattr(tables, "_OBJECTS_AT_ONCE", 7)
        monkeypatch.setattr(query, "_BATCH_ROWS", 7)
        monkeypatch.setattr("stepscope.sources.scratch.SPILL_BYTES", 400)

    return shrunk


def test_an_encoded_column_reads_as_its_list():
    column, plain = chained([Encoded([(list, range(3))]), [], [3, None], Encoded([(list, "ab")])]), [0, 1, 2, 3, None]
    plain += "ab"
    bounds = (None, *range(-8, 9))
    for index in (*range(-7, 7), *(slice(a, b, step) for a in bounds for b in bounds for step in (1, -2))):
        assert column[index] == plain[index]
    assert (pickle.loads(pickle.dumps(column)), column.count(None)) == (plain, 1)
    assert column != plain[::-1]


@pytest.mark.parametrize("rows", [0, 1, 2, 5])
def test_pieces_of_json_join_into_the_whole(shrink, rows):
    shrink()
    table = Schema.of("a", "A.", name=("text", "Name.")).table({"name": f"{{}}]\x7f{row}"} for row in range(rows))
    whole = Answer([table, Schema.of("b", "B.").table([])], ["{}"])
    assert "".join(data.json_pieces(whole)) == data.as_json(data.as_dict(whole))
    assert data.as_csv(table).count("\n") == rows + 1


@pytest.mark.parametrize("text", ["select * from events order by id", "select * from flows", "select 'a'::enum('a')"])
def test_a_query_through_scratch_files_gives_the_same_rows(shrink, text):
    run = load(training())
    expected = run.sql(text).rows()
    shrink()
    assert run.sql(text).rows() == expected


def test_a_mistake_in_a_late_row_is_told_like_any_other():
    with pytest.raises(UsageError, match=r"^the query failed: [^{]*too late"):
        load(training()).sql("select if(i < 3000000, i, error('too late')) from range(3000001) t(i)")


def test_memory_is_the_same_when_its_long_tables_are_encoded(shrink):
    def record(time, device):
        size = 64 if time % 2 else -64
        arguments = {"Addr": (time + 1) // 2, "Bytes": size, "Device Type": 1, "Device Id": device}
        return {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": time, "args": arguments}

    events = [*training(), *(record(time, device) for device in (0, 1) for time in range(12))]
    expected = load(events).memory()
    shrink()
    found = load(events).memory()
    assert isinstance(found._answer["lifetimes"].columns["address"], Encoded)
    assert json.dumps(found.to_dict()) == json.dumps(expected.to_dict())
    assert found.translated("zh").to_csv("lifetimes") == expected.translated("zh").to_csv("lifetimes")
    assert str(found) == str(expected)


def test_deep_stacks_are_cut_and_stay_apart():
    def nested(root, start):
        names = [root, *(f"a.py({depth}): f" for depth in range(300)), "aten::mm"]
        common = {"ph": "X", "pid": 1, "tid": 1}
        return [
            common
            | {"cat": "cpu_op" if "::" in name else "python_function", "name": name}
            | {"ts": start + depth, "dur": 900 - 2 * depth}
            for depth, name in enumerate(names)
        ]

    rows = load([*nested("a.py(1): x", 0), *nested("a.py(1): y", 1000), *nested("a.py(1): x", 2000)]).ops(by="stack")
    assert sorted(row["calls"] for row in rows.rows("ops")) == [1, 2]
    for row in rows.rows("ops"):
        *frames, rest = row["stack"].split("; ")
        assert frames == [f"a.py({depth}): f" for depth in range(299, 171, -1)]
        assert rest.startswith("... 173 more (")


def test_a_query_is_held_to_the_bound_unless_it_cannot_spill(monkeypatch):
    monkeypatch.setenv("STEPSCOPE_MEMORY_BYTES", "128M")
    run, limit = load(training()), "current_setting('memory_limit') = '128.0 MiB' as is_held"
    assert run.sql(f"select {limit}").rows() == [{"is_held": True}]
    unspillable = f"select len(list(repeat('a', 10000) || i)) as n, {limit} from range(20000) t(i)"
    assert run.sql(unspillable).rows() == [{"n": 20000, "is_held": False}]
