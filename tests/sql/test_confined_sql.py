"""SQL from the page or a budget. Guards are tried only on files and listeners that the test itself makes."""

import socket
import threading

import duckdb
import psutil
import pytest
from support import load, op, training

from stepscope.model.errors import UsageError
from stepscope.sql import confined as sql_confined
from stepscope.sql import process as sql_process
from stepscope.sql.confined import Limits, confined_query


@pytest.fixture(scope="module")
def run():
    return load(training())


def ask(run, text, **limits):
    return confined_query(run._traces.subjects(), text, Limits(**{"seconds": 60} | limits))


def query_processes():
    return [child for child in psutil.Process().children() if sql_process.__name__ in child.cmdline()]


@pytest.mark.parametrize(
    "text",
    [
        "select kind, count(*) n, sum(duration_ns) total_ns, list(id order by id) ids, 1.5, 'nan'::double, "
        "1 a, 2 a, 'é中;' from events group by 1 order by 1;; -- a comment",
        "with e as (from events where args->>'correlation' = '11') from e join steps using (step) order by id",
        "describe memory",
        "select name from events where false",
    ],
)
def test_answers_are_those_of_the_command(run, text):
    answer, expected = ask(run, text), run.sql(text)
    assert answer["result"].rows() == expected.rows()
    assert answer["result"].schema == expected._answer["result"].schema
    assert answer.notes == []


def test_tables_are_written_once_and_follow_the_selection(run, monkeypatch):
    written, write = [], sql_confined._written
    monkeypatch.setattr(sql_confined, "_written", lambda table: written.append(1) or write(table))
    other = load([op("only", 0, 1)])
    counts = [
        ask(each, "select count(*) n from events")["result"].columns["n"]
        for each in (other, other, run, run.select(steps=2))
    ]
    assert counts == [[1], [1], [24], [8]]
    assert len(written) == 3


def test_rows_are_cut_with_a_note(run):
    answer = ask(run, "from range(1000000000000)")
    assert answer["result"].columns["range"] == list(range(10_000))
    assert "first 10,000 rows" in answer.notes[0]
    assert ask(run, "from range(5)", rows=5).notes == []


def test_a_large_result_is_cut_or_refused(run):
    answer = ask(run, "select repeat('x', 1000) from range(100)", result_bytes=10_500)
    assert len(answer["result"]) == 10
    assert "first 10 rows" in answer.notes[0]
    with pytest.raises(UsageError, match="too large"):
        ask(run, "select repeat('x', 20000)", result_bytes=10_500)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("selec 1", "syntax error|Parser Error"),
        ("from nowhere", "The tables are traces, events"),
        ("select 1; select 2", "one query"),
        ("from duckdb_settings()", "cannot use duckdb_settings"),
        ("select '\ud800'", "not text"),
        ("select 1\0", "not text"),
        pytest.param("select 1" + " " * 100_000, "longer than", id="long"),
        ("select timestamp '200000-01-01'", "the query failed"),
    ],
)
def test_a_refusal_says_why(run, text, cause):
    with pytest.raises(UsageError, match=cause):
        ask(run, text)


@pytest.fixture
def outside(tmp_path):
    """Statements that reach beyond the tables. Afterwards, nothing has been written and nobody has connected."""
    (secret := tmp_path / "secret.csv").write_text("a\n1\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield [
            f"from '{secret}'",
            f"from read_text('{secret}')",
            f"from glob('{tmp_path}/*')",
            f"from read_csv('{url}/a.csv')",
            f"copy (select 1) to '{tmp_path}/out.csv'",
            f"attach '{tmp_path}/out.db'",
            f"export database '{tmp_path}/out'",
            f"install made_up from '{url}'",
            f"load '{tmp_path}/made_up.duckdb_extension'",
            "set enable_external_access = true",
            "set memory_limit = '100GB'",
        ]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert list(tmp_path.iterdir()) == [secret]


def test_the_connection_reaches_nothing_outside(outside):
    for text in outside:
        with sql_process.confined_connection(1 << 28) as connection, pytest.raises(duckdb.Error):
            connection.execute(text).fetchall()


def test_a_file_is_refused_from_end_to_end(run, outside):
    with pytest.raises(UsageError, match=r"disabled|Permission"):
        ask(run, outside[0])


def test_only_plain_reading_is_run(outside):
    refused = [
        *outside[1:],
        "",
        "-- nothing",
        "create table t as select 1",
        "drop view events",
        "explain analyze create table t as select 1",
        "with x as (insert into events values (1) returning *) from x",
        "with x as (delete from events returning *) from x",
        "pragma version",
        "call range(3)",
        "from query('select 1')",
        "select (select count(*) from system.main.Enable_Logging())",
        "select current_setting('threads')",
        "select ('threads').\"CURRENT_SETTING\"()",
        "select getenv('HOME')",
        "from pg_catalog.pg_settings",
    ]
    with sql_process.confined_connection(1 << 28) as connection:
        for text in refused:
            with pytest.raises((UsageError, duckdb.ParserException)):
                sql_process._require_plain_reading(connection, text)
        for text in ("show tables", "summarize events", "select 'getenv; drop' from unnest([1]), json_each('{}')"):
            sql_process._require_plain_reading(connection, text)


def test_a_slow_query_is_killed(run):
    with pytest.raises(UsageError, match="stopped after 1 s"):
        ask(run, "select levenshtein(repeat('a', 1000000), repeat('b', 1000000))", seconds=1)
    assert not query_processes()


@pytest.mark.parametrize(
    "text",
    [
        "select length(repeat('x', 4000000000))",
        "select length(repeat('x', 600000000))",  # under the system's limit, so only the watch catches it
        "select len(list(range)) from range(1000000000)",
    ],
)
def test_a_greedy_query_is_killed(run, text):
    with pytest.raises(UsageError, match="needs more than 64"):
        ask(run, text, memory_bytes=64 << 20)
    assert not query_processes()


def test_only_two_queries_run_at_once(run, monkeypatch):
    begun, finish = threading.Semaphore(0), threading.Event()

    def held(*_):
        begun.release()
        finish.wait()
        return {"columns": [], "rows": [], "is_cut": False}

    monkeypatch.setattr(sql_confined, "_run_in_child", held)
    threads = [threading.Thread(target=ask, args=(run, "from steps")) for _ in range(2)]
    for thread in threads:
        thread.start()
        assert begun.acquire(timeout=30)
    try:
        with pytest.raises(UsageError, match="other queries"):
            ask(run, "from steps", seconds=0.05)
    finally:
        finish.set()
        for thread in threads:
            thread.join()
    assert ask(run, "from steps").notes == []
