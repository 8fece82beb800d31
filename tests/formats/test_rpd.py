"""rocmProfileData's databases, and the Chrome traces converted from them."""

import gzip
import sqlite3
from contextlib import closing

import pytest
from support import CORPUS, checks, cli, damage, one, rows, write
from synthetic_rpd import ALL_REDUCE, GEMM, STEP_NS, US, Recording, training

import stepscope

REAL = CORPUS / "rocm-rpd/matmul_result.rpd"
LAUNCHES = """select w.kind, w.name, c.name, count(*), sum(w.duration_ns) from events w
    left join events c on c.trace_id = w.trace_id and c.id = w.launch_id
    where w.device_id is not null group by all order by all"""


def opened(tmp_path, recording, form="rpd"):
    path = tmp_path / f"job.{form}"
    return stepscope.load(recording.write(path) if form == "rpd" else write(path, recording.as_chrome()))


def changed(tmp_path, script):
    path = training().write(tmp_path / "job.rpd")
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


@pytest.mark.parametrize("form", ["rpd", "json"])
@pytest.mark.parametrize("schema", [1, 2, 3])
def test_every_schema_gives_launches_work_operators_and_steps(tmp_path, schema, form):
    run = opened(tmp_path, training(schema), form)
    assert rows(run, LAUNCHES) == [
        ("copy", "Memcpy HtoD", "hipMemcpyWithStream", 4, 120 * US),
        ("kernel", GEMM, "hipExtModuleLaunchKernel", 4, 1600 * US),
        ("kernel", ALL_REDUCE, "hipExtLaunchKernel", 4, 2000 * US),
        ("memset", "Memset", "hipMemsetAsync", 4, 20 * US),
    ]
    assert rows(run, "select step, duration_ns, inferred from steps") == [(step, STEP_NS, False) for step in range(4)]
    assert {row["name"]: row["device_self_ns"] for row in run.ops().rows()}["aten::mm"] == 1600 * US
    assert rows(run, "select distinct name from instants") == [("loaded",)]
    assert one(run, "select name from events where role = 'profiler'") == "OpTable::writeRows"
    assert rows(run, "select distinct kind from waits order by 1") == [("sync",), ("upload",)]
    assert (one(run, "select format from traces"), damage(run)) == ("rpd", {})
    [verdict] = run.whatif(scale={"family:matmul": 0.5}).rows("verdict")
    assert verdict["trusted"]
    assert verdict["predicted_ns"] == pytest.approx(STEP_NS - 200 * US, rel=0.02)


@pytest.mark.parametrize("schema", [1, 2, 3])
def test_a_database_also_gives_sizes_and_backward_links(tmp_path, schema):
    run = opened(tmp_path, training(schema))
    query = "select distinct args->>'grid', args->>'block' from events where kind = 'kernel'"
    assert one(run, query) == ("[8,2,1]", "[256,1,1]")
    assert run.kernels().rows("copies")[0]["size_bytes"] == 4 * 4096
    assert one(run, "select count(forward_id) from events") == 4


@pytest.mark.parametrize("form", ["rpd", "json"])
def test_each_process_with_work_is_a_worker(tmp_path, form):
    run = opened(tmp_path, training(processes=2), form)
    assert rows(run, "select worker, device_id from traces join devices using (trace_id) order by 1") == [
        ("job:pid100", 2),
        ("job:pid101", 3),
    ]
    assert {row["worker"]: row["wait_ns"] for row in run.comms().rows("workers")} == {
        "job:pid100": 400 * US,
        "job:pid101": 0,
    }


def test_work_with_no_call_stays_with_the_process_of_its_session(tmp_path):
    made = training(processes=2)
    made.work(101, None, "KernelExecution", "orphan", 0, US, gpu=3)
    assert one(opened(tmp_path, made), "select trace_id, launch_id from events where name = 'orphan'") == (1, None)


@pytest.mark.parametrize("form", ["rpd", "json"])
def test_a_graph_launches_several_kernels_and_a_barrier_is_no_work(tmp_path, form):
    made = Recording()
    graph = made.call(100, "hipGraphLaunch", 0, 9 * US)
    for place, (kind, name) in enumerate([("KernelExecution", "a"), ("Barrier", ""), ("KernelExecution", "b")]):
        made.work(100, graph, kind, name, (20 + 10 * place) * US, 5 * US)
    query = "select name, launch_id, args->>'grid' from events where kind = 'kernel' order by 1"
    assert rows(opened(tmp_path, made, form), query) == [("a", 0, None), ("b", 0, None)]


def test_gzip_and_any_name_read_the_same_and_a_converted_twin_is_read_once(tmp_path):
    plain = training().write(tmp_path / "job.rpd")
    packed = write(tmp_path / "other/anything", gzip.compress(plain.read_bytes()))
    assert rows(stepscope.load(packed), LAUNCHES) == rows(stepscope.load(plain), LAUNCHES)
    packed.unlink()
    write(tmp_path / "job.json", training().as_chrome())
    assert one(stepscope.load(tmp_path), "select path from traces").endswith("job.rpd")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("update rocpd_op set end = start - 5 where id % 4 = 2", {"impossible-duration": 4}),
        ("update rocpd_op set gpuId = 'x' where id % 4 = 2", {"skipped-row": 4}),
        ("update rocpd_api set pid = null where rowid = 2", {"skipped-row": 1}),
        ("update rocpd_api set start = 9223372036854775807 where rowid = 4", {"impossible-start": 1}),
        ("update rocpd_string set string = cast(x'ff1e00' as text)", {}),
        ("update rocpd_api_ops set api_id = -7, op_id = 1", {}),
        ("drop table rocpd_string", {}),
        ("drop table rocpd_api", {}),
        ("alter table rocpd_op drop column queueId", {}),
    ],
)
def test_odd_rows_are_counted_and_the_rest_is_read(tmp_path, script, expected):
    run = stepscope.load(changed(tmp_path, script))
    assert damage(run) == expected
    assert one(run, "select count(*) from events where device_id is not null") >= 12


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("delete from rocpd_api; delete from rocpd_op", "holds no calls and no GPU work"),
        ("alter table rocpd_op rename to t; create view rocpd_op as select * from t", "is a view"),
        (
            "delete from rocpd_op; with recursive n(i) as (select 1 union select i + 1 from n where i < 2000) "
            "insert into rocpd_api (pid) select i from n",
            "over 1,024 processes",
        ),
    ],
)
def test_a_database_that_cannot_be_read_says_why(tmp_path, script, words):
    outcome = cli("summary", changed(tmp_path, script))
    assert outcome.status
    assert words in outcome.err


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_database_is_refused(tmp_path, pack):
    data = pack(training(steps=40).write(tmp_path / "whole").read_bytes())
    outcome = cli("summary", write(tmp_path / "job.rpd", data[: len(data) // 2]))
    assert outcome.status
    assert " cut " in outcome.err


def test_a_cut_chrome_file_is_read_in_part(tmp_path):
    data = training().as_chrome()
    assert "truncated" in damage(stepscope.load(write(tmp_path / "job.json", data[: len(data) // 2])))


def test_launches_without_work_leave_device_time_unknown(tmp_path):
    run = stepscope.load(changed(tmp_path, "delete from rocpd_op"))
    assert any("none was recorded" in row["message"] for row in checks(run).values())


def test_rows_still_in_the_write_ahead_log_are_warned_of_until_it_is_emptied(tmp_path):
    path = changed(tmp_path, "pragma journal_mode = wal")
    with closing(sqlite3.connect(path)) as writer:
        writer.executescript("insert into rocpd_op select * from rocpd_op")
        assert checks(stepscope.load(path))["events-lost"]["level"] == "warning"
    assert "events-lost" not in checks(stepscope.load(path))


@pytest.mark.parametrize("table", ["select apiName_id from rocpd_api", "select opType_id from rocpd_op"])
def test_names_that_the_table_of_strings_lacks_are_warned_of(tmp_path, table):
    path = changed(tmp_path, f"delete from rocpd_string where id in ({table} limit 1)")
    assert checks(stepscope.load(path))["events-lost"]["level"] == "warning"


@pytest.mark.corpus
def test_totals_are_those_of_the_databases_own_views():
    with closing(sqlite3.connect(f"file:{REAL}?immutable=1", uri=True)) as database:
        query = "select opType, apiName, count(*), sum(op.end - op.start) from op join rocpd_api_ops on op_id = op.id"
        work = database.execute(f"{query} join api on api.id = api_id group by 1, 2 order by 1, 2").fetchall()
        kernels = dict(database.execute("select kernelName, sum(duration) from kernel group by 1"))
        [(copied,)] = database.execute("select sum(size) from copyop")
        [calls] = database.execute("select count(*), sum(end - start) from api where apiName like 'hip%'")
    run = stepscope.load(REAL)
    assert rows(run, LAUNCHES.replace("w.kind, w.name", "w.category")) == work
    assert {row["name"]: row["total_ns"] for row in run.kernels().rows("kernels")} == kernels
    assert sum(row["size_bytes"] or 0 for row in run.kernels().rows("copies")) == copied
    assert one(run, "select count(*), sum(duration_ns) from events where kind = 'runtime'") == calls


@pytest.mark.corpus
def test_the_converted_file_has_the_same_events_and_launches_to_a_microsecond():
    query = "select kind, name, start_ns // 1000, duration_ns // 1000, launch_id, device_id from events order by id"
    assert rows(stepscope.load(REAL.parent / "converted"), query) == rows(stepscope.load(REAL), query)
