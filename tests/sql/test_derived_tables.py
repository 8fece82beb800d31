"""The tables `collectives`, `waits`, `phases` and `modules` say what the commands say."""

from unittest.mock import Mock

import duckdb
import pytest
from support import CORPUS, ROOT, frame, kernel, launch, load, marker, one, op, rows, training, write
from synthetic_jobs import Program, planted, save
from synthetic_waits import WAITS, Loop, gloo_job

import stepscope
from stepscope.sql import derived
from stepscope.sql.confined import confined_query

OF_EVENT = "on t.trace_id = e.trace_id and t.event_id = e.id"


def model():
    return [
        *(marker(1, 0, 200), frame("nn.Module: Net_0", 20, 40), frame("nn.Module: Linear_0", 25, 15)),
        *(op("aten::mm", 27, 10, Sequence_number=1), launch(1, 30), kernel("gemm", 300, 20, 1)),
        *(op("aten::relu", 45, 10, Sequence_number=2), launch(2, 47), kernel("relu", 320, 5, 2)),
        op("autograd::engine::evaluate_function: MmBackward0", 110, 30, tid=2, Sequence_number=1),
        *(launch(3, 112, tid=2), kernel("gemm'", 335, 40, 3), op("aten::zeros", 190, 5)),
    ]


def assert_agrees_with_comms(run, **choices):
    comms = run.comms(**choices)
    sums = "count(*) calls, sum(duration_ns) total_ns, sum(wait_ns) wait_ns, sum(transfer_ns) transfer_ns"
    query = f"select trace_id, {sums}, sum(exposed_ns) exposed_ns, sum(is_last::int) last_calls from collectives"
    ours = run.sql(f"{query} group by 1 order by 1", **choices).rows()
    theirs = sorted(comms.rows("workers"), key=lambda row: row["trace_id"])
    assert ours
    assert ours == [{key: row[key] for key in ours[0]} for row in theirs]
    query = "select count(*) ranks, sum(wait_ns) wait_ns, max(matched_by) matched_by, max(process_group)"
    matches = run.sql(f"{query} from collectives where match_id is not null group by match_id", **choices).rows()
    keys = ("ranks", "wait_ns", "matched_by", "group")
    assert sorted(tuple(row.values()) for row in matches) == sorted(
        tuple(row[key] for key in keys) for row in comms.rows("collectives")
    )


def assert_agrees_with_modules(run):
    query = f"""
        select module_path path, count(*) filter (is_call and not is_backward) calls,
            coalesce(sum(host_self_ns) filter (not is_backward), 0) host_self_ns,
            coalesce(sum(host_self_ns) filter (is_backward), 0) backward_host_self_ns,
            coalesce(sum(duration_ns) filter (device_id is not null and not is_backward), 0) device_self_ns
        from events e join modules t {OF_EVENT} group by 1"""
    ours = {row["path"]: row for row in run.sql(query).rows()}
    assert ours
    assert ours == {row["path"]: {key: row[key] or 0 for key in ours[row["path"]]} for row in run.modules().rows()}


@pytest.mark.parametrize("choices", [{}, {"steps": "2-3"}, {"rank": 0}])
def test_collectives_agree_with_comms_in_each_of_several_recordings(tmp_path, choices):
    save(planted("straggler", 1), tmp_path / "nccl")
    gloo_job(tmp_path / "gloo", 40_000)
    assert_agrees_with_comms(stepscope.load(tmp_path), **choices)


def test_collectives_name_the_late_rank_and_its_kernels(tmp_path):
    run = stepscope.load(save(Program(1, ranks=3, slow_rank=2, slow_kernels=1.5), tmp_path))
    query = f"""select distinct rank, family, operation, wait_ns from collectives t join events e {OF_EVENT}
        join traces on traces.trace_id = t.trace_id where is_last"""
    assert rows(run, query) == [(2, "communication", "all-reduce", 0)]


@pytest.mark.parametrize("how", [*WAITS, "gloo"])
def test_waits_agree_with_the_breakdown(tmp_path, how):
    gloo_job(tmp_path, 40_000) if how == "gloo" else write(tmp_path / "trace.json", Loop(how).build()[0])
    run, part = stepscope.load(tmp_path), "communication" if how == "gloo" else "waiting for the device"
    steps = run.steps().rows("steps")
    # `summary` leaves out a step that is set aside, unless it is the only one chosen.
    groups = [
        {row["step"] for row in steps if not row["set_aside"]},
        *({row["step"]} for row in steps if row["set_aside"]),
    ]
    total = sum(
        row["mean_ns"] * len(group)
        for group in groups
        for row in run.summary(steps=sorted(group)).rows("breakdown")
        if (row["trace_id"], row["part"], row["device_id"]) == (0, part, None)
    )
    mean = total / sum(map(len, groups))
    blocked = one(run, "select sum(blocked_ns) / count(distinct step) from waits where trace_id = 0")
    assert blocked == pytest.approx(mean, abs=50_000 if how == "gloo" else 1)  # short gaps go to a running collective
    awaited = "select distinct e.kind from waits w join events e on e.trace_id = w.trace_id and e.id = work_id"
    assert {kind for (kind,) in rows(run, awaited)} <= ({"annotation"} if how == "gloo" else {"kernel", "copy"})
    assert {row["step"] for row in run.sql("from waits", steps=2).rows()} == {2}


def test_a_sync_waits_for_the_last_work_to_end_on_any_stream():
    events = [launch(1, 0), kernel("long", 10, 900, 1), launch(2, 5), kernel("short", 15, 300, 2, stream=8)]
    run = load([*events, launch(3, 20, 895, "cudaDeviceSynchronize")])
    query = """select w.kind, certainty, call.name, work.name, blocked_ns from waits w
        join events call on call.id = event_id join events work on work.id = work_id"""
    assert rows(run, query) == [("sync", "certain", "cudaDeviceSynchronize", "long", 895_000)]


@pytest.mark.parametrize("source", ["model", "paddle"])
def test_phases_agree_with_the_command(source):
    run = load(model()) if source == "model" else stepscope.load(ROOT / "tests/fixtures/paddle")
    query = f"select kind, phase, count(*) from events e join phases t {OF_EVENT} where step is not null"
    ours = rows(run, f"{query} and kind in ('op', 'kernel') group by all")
    theirs = [row for row in run.phases().rows("event_phases") if row["kind"] in ("op", "kernel")]
    assert len(ours) > 2
    assert sorted(ours) == sorted((row["kind"], row["phase"], row["calls"]) for row in theirs)


def test_modules_agree_with_the_command():
    assert_agrees_with_modules(run := load(model()))
    query = f"select module from events e join modules t {OF_EVENT} where name in ('gemm''', 'aten::zeros')"
    assert rows(run, query) == [("Linear_0",)]


@pytest.mark.parametrize("query", ["from events", "select 1", "show tables", "from information_schema.columns"])
def test_a_table_is_built_only_for_a_query_that_names_it(monkeypatch, query):
    for schema in derived.DERIVED:
        monkeypatch.setitem(derived.DERIVED, schema, Mock(side_effect=AssertionError))
    assert load(training()).sql(query).rows()


def test_a_listed_table_has_the_types_of_a_built_one():
    run, query = load(training()), "select table_name, column_name, data_type from information_schema.columns"
    assert rows(run, query) == rows(run, f"{query} -- collectives waits phases modules")
    assert one(run, "select count(*) from query_table('collec' || 'tives')") == 3


@pytest.mark.parametrize("events", [[], training(), model(), Loop("sync").build()[0]])
def test_confined_queries_and_parquet_have_the_same_rows(tmp_path, events):
    run = load(events)
    run.export(tmp_path)
    subjects = run._chosen({}).subjects()
    confined_query(subjects, "from duckdb_columns()")  # its empty tables must not be kept for the next query
    counts = "select " + ", ".join(f"(select count(*) from {schema.name}) {schema.name}" for schema in derived.DERIVED)
    assert confined_query(subjects, counts)["result"].rows() == run.sql(counts).rows()
    for schema in derived.DERIVED:
        written = duckdb.read_parquet(str(tmp_path / f"{schema.name}.parquet"))
        assert written.fetchall() == rows(run, f"from {schema.name}")


@pytest.mark.parametrize("table", ["modules", "collectives"])
def test_a_budget_does_not_pass_on_what_was_never_recorded(tmp_path, table):
    text = f'version = 1\n[[sql]]\nquery = "select count(*) from {table}"\nmax = 99\n'
    budget = write(tmp_path / "b.toml", text.encode())
    assert load(model()).check(budget).passed
    assert not load([each for each in training() if each["cat"] != "kernel"]).check(budget).passed


@pytest.mark.corpus
def test_real_traces_agree():
    assert_agrees_with_comms(stepscope.load(CORPUS / "nsys-ai/mfu_2gpu_after.sqlite"))
