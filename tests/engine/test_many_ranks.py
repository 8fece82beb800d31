"""Runs of many files: what is kept of each, and the executors that they run on."""

import contextlib
import io
import json
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from unittest.mock import Mock

import distributed
import pytest
import support
from generate_ranks import slow_rank, write_job
from support import TIMELINE_ANALYSES, cli, write

import stepscope
from stepscope.engine import dask_executor, loading, process_executor
from stepscope.engine.dask_executor import DaskExecutor
from stepscope.engine.executor import THREADS
from stepscope.engine.process_executor import ProcessExecutor
from stepscope.engine.registry import ANALYSES
from stepscope.engine.selection import Selection
from stepscope.engine.tasks import AnalysisByName
from stepscope.engine.trace_set import TraceSet
from stepscope.model.cores import core_count
from stepscope.model.trace import Events, Trace
from stepscope.sources.cache import Cache

RANKS = 40
RUN_LEVEL = ("summary", "steps", "ops", "kernels", "comms", "stragglers")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    write_job(folder, RANKS, steps=4, layers=2)
    return folder


@pytest.fixture(scope="module")
def expected(job):
    run = stepscope.load(job, cache=False)
    return {name: getattr(run, name)().to_dict() for name in TIMELINE_ANALYSES}


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CORES", "2")


def test_the_straggler_is_named_among_several_groups_on_one_screen(job, expected):
    assert [row["rank"] for row in expected["stragglers"]["tables"]["stragglers"]] == [slow_rank(RANKS)]
    lines = cli("summary", job).out.splitlines()
    assert f"The others wait for rank {slow_rank(RANKS)}" in lines[0]
    assert len(lines) <= 40
    assert any(line.startswith(f"rank{slow_rank(RANKS)} ") for line in lines)


def test_many_files_go_to_processes(job, expected, two_cores, monkeypatch):
    monkeypatch.setattr(loading, "load_traces", None)  # this process must read no trace itself
    assert cli("path", job, "--format", "json").json == expected["path"]


@pytest.mark.parametrize("name", TIMELINE_ANALYSES)
def test_no_partial_result_holds_a_trace(job, name):
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            assert not isinstance(value, Trace | Events)

    options = {option.name: option.default for option in ANALYSES[name].options}
    Pickler(io.BytesIO()).dump(stepscope.load(job, rank=0)._traces.map(AnalysisByName(name, options)))


@pytest.mark.parametrize("flags", [(), ("--no-cache",)])
def test_each_file_is_read_once_and_let_go(job, two_cores, monkeypatch, flags):
    alive, most, real = [], [], loading.load_traces

    def watched(*arguments):
        traces = real(*arguments)
        alive.append(weakref.ref(traces[0].events.start))
        most.append(sum(each() is not None for each in alive))
        return traces

    monkeypatch.setattr(loading, "load_traces", watched)
    for name in RUN_LEVEL:
        alive.clear()
        assert cli(name, job, "--rank", "0-11", *flags).status == 0
        assert len(alive) == 12
    assert max(most) <= 3


def test_trace_ids_hold_after_a_file_that_fails(tmp_path):
    for name in "acd":
        write(tmp_path / f"{name}.json", support.training())
    write(tmp_path / "b.json", b'{"traceEvents": [' + b"[" * 5000)
    answer = cli("steps", tmp_path, "--format", "json").json
    assert answer == stepscope.load(tmp_path).steps().to_dict()
    assert [row["trace_id"] for row in answer["tables"]["statistics"]] == [0, 1, 2]


def test_the_cache_is_not_listed_for_every_entry(job, monkeypatch):
    listings = []
    monkeypatch.setattr(Cache, "_evict", lambda self, real=Cache._evict: listings.append(real(self)))
    monkeypatch.setattr("stepscope.sources.cache._RECOUNT_AFTER_S", 1000)
    stepscope.load(job)
    assert len(listings) <= core_count()


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """A real scheduler and two worker processes, each with a cache and a working directory of its own."""
    folder = tmp_path_factory.mktemp("dask")
    file, common = (
        folder / "scheduler.json",
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    with contextlib.ExitStack() as stack:

        def start(name, *arguments):
            (folder / name).mkdir()
            command = [Path(sys.executable).with_name("dask"), *arguments, *common, "--scheduler-file", file]
            settings = os.environ | {"STEPSCOPE_CACHE_DIR": str(folder / name / "cache")}
            process = stack.enter_context(
                subprocess.Popen(command, cwd=folder / name, env=settings, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            return process

        start("scheduler", "scheduler", "--port", "0")
        workers = {name: start(name, "worker", "--nthreads", "1", "--no-nanny") for name in ("one", "two")}
        with distributed.Client(scheduler_file=str(file), timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            yield client, file, workers


def test_every_analysis_gives_the_same_answer_on_every_executor(job, tmp_path, scheduler, monkeypatch):
    budget = write(tmp_path / "budget.toml", b'version = 1\n[step_time]\nmax = "1 ms"\n')

    def answers(executor):
        traces = TraceSet.load([(None, str(job))], Selection.of({"rank": "0,1,8"}), None, executor=executor)
        run = stepscope.Run(traces)
        results = {name: getattr(run, name)() for name in TIMELINE_ANALYSES}
        results |= {"diff": run.diff(run), "check": run.check(budget)}
        return {name: result.to_dict() for name, result in results.items()}

    on_threads = answers(THREADS)
    monkeypatch.setattr(type(THREADS), "map", lambda _, work, tasks: pytest.fail("it ran on threads"))
    with process_executor.ProcessPoolExecutor(1) as pool:  # one for all, as starting it takes longer than an analysis
        monkeypatch.setattr(process_executor, "ProcessPoolExecutor", Mock(return_value=Mock(map=pool.map)))
        assert answers(ProcessExecutor()) == on_threads
    assert answers(DaskExecutor(scheduler[0])) == on_threads


def test_a_cluster_reads_and_caches_the_files_itself(job, expected, scheduler, cache_folder, monkeypatch):
    client, file, _ = scheduler
    monkeypatch.chdir(job)
    monkeypatch.setattr(loading, "load_traces", None)  # the client must read no trace itself
    assert stepscope.load(job, client=client).steps().to_dict() == expected["steps"]
    assert cli("summary", job, "--scheduler", file, "--format", "json").json == expected["summary"]
    address = json.loads(file.read_text())["address"]
    assert cli("diff", ".", ".", "--steps", "2-4", "--rank", "0-3", "--scheduler", address).status == 0
    assert list(cache_folder.iterdir()) == []
    assert all(list((file.parent / name / "cache").iterdir()) for name in ("one", "two"))


def test_errors_come_back_from_a_cluster_as_they_are(tmp_path, scheduler, monkeypatch):
    client, file, _ = scheduler
    write(tmp_path / "good.json", support.training())
    write(tmp_path / "bad.json", b'{"traceEvents": [' + b"[" * 5000)
    assert stepscope.load(tmp_path, client=client).errors == stepscope.load(tmp_path).errors != {}
    assert cli("modules", tmp_path, "--depth=-1", "--scheduler", file).err == cli("modules", tmp_path, "--depth=-1").err
    monkeypatch.setattr(dask_executor, "__version__", "0.0.0")
    assert "install the same" in cli("steps", tmp_path, "--scheduler", file).err


def test_a_worker_may_die_in_the_middle(job, expected, scheduler):
    client, file, workers = scheduler
    cache = file.parent / "one/cache"
    for entry in [*cache.iterdir(), *(file.parent / "two/cache").iterdir()]:
        entry.unlink()

    def kill_once_it_works():
        deadline = time.monotonic() + 60
        while not any(cache.iterdir()) and time.monotonic() < deadline:
            time.sleep(0.001)
        workers["one"].kill()

    (killer := threading.Thread(target=kill_once_it_works)).start()
    answer = cli("summary", job, "--scheduler", file, "--format", "json").json
    killer.join()
    assert answer == expected["summary"]
    assert (len(client.nthreads()), any(cache.iterdir())) == (1, True)


def test_a_scheduler_that_cannot_be_found(job, tmp_path):
    outcome = cli("steps", job, "--scheduler", tmp_path / "absent.json")
    assert (outcome.status, "cannot reach a Dask scheduler" in outcome.err) == (2, True)


def test_what_is_kept_of_a_rank_does_not_grow_with_its_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("stepscope.replay.ranks._EVENTS_OF_A_JOB", 100)
    write_job(tmp_path, 4, steps=40, layers=1)
    run = stepscope.load(tmp_path)
    for chosen, steps in ((None, 4), ("3-30", 28)):
        result = run.stragglers(steps=chosen)
        assert [row["rank"] for row in result.rows("stragglers")] == [slow_rank(4)]
        assert {row["steps"] for row in result.rows("replay")} == {steps}
        assert ("rests on steps 21 to 24" in " ".join(result.notes)) == (chosen is None)
