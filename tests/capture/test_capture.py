"""`trace_handler` and `profile`, with real torch."""

import gc
import gzip
import os
import re
import signal
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import damage, kineto, one, rows, strict_json, training
from torch._C._profiler import _RecordFunctionFast
from torch.profiler import ProfilerActivity, profile, record_function

import stepscope
from stepscope.capture import handler


def saved(folder):
    [path] = Path(folder).iterdir()
    assert re.fullmatch(r".+\.\d{19}\.pt\.trace\.json\.gz", path.name)
    return strict_json(gzip.decompress(path.read_bytes()))


def names(document):
    return [event["name"] for event in document["traceEvents"] if event["ph"] == "X"]


def test_bytes_that_are_not_text_end_as_a_valid_file_with_every_event(tmp_path):
    raw_counts = []

    def spoil_and_save(profiler):
        export = profiler.export_chrome_trace

        def spoiled(path):
            export(path)
            text = Path(path).read_bytes()
            raw_counts.append(text.count(b'"ph": '))
            Path(path).write_bytes(text.replace(b"): work", b"): \x9d\xf8\x8e"))

        profiler.export_chrome_trace = spoiled
        stepscope.trace_handler(tmp_path)(profiler)

    def work():
        return torch.ones(9).sum()

    with profile(
        activities=[ProfilerActivity.CPU], with_stack=True, profile_memory=True, on_trace_ready=spoil_and_save
    ):
        work()
    document = saved(tmp_path)
    assert [len(document["traceEvents"])] == raw_counts
    assert any(name.endswith("): \ufffd\ufffd\ufffd") for name in names(document))
    assert document["torch_version"] == torch.__version__


def test_everything_that_breaks_or_blanks_the_export(tmp_path):
    awkward = ['a "b" c', "tab\there", "数据 é"]
    settings = {"with_stack": True, "record_shapes": True, "on_trace_ready": stepscope.trace_handler(tmp_path, "w")}
    with profile(activities=[ProfilerActivity.CPU], **settings) as profiler:
        profiler.add_metadata("quoted", 'a "b"')
        profiler.add_metadata('k"ey', "v")
        profiler.add_metadata_json("escaped", r'{"a": "x \"y\""}')
        profiler.add_metadata_json("empty", "")
        for name in awkward:
            with record_function(name):
                eval(compile("(lambda: torch.ones(1))()", 'a "file"', "eval"))
        with _RecordFunctionFast("keywords", [], {"inf": float("inf"), "nan": float("nan"), "tab": "a\tb"}):
            pass
    document = saved(tmp_path)
    assert [name for name in names(document) if name in awkward] == awkward
    assert (names(document).count("aten::ones"), names(document).count('a "file"(1): <lambda>')) == (3, 3)
    assert [document[key] for key in ("quoted", 'k"ey', "escaped", "empty")] == ['a "b"', "v", {"a": 'x "y"'}, None]
    [arguments] = [event["args"] for event in document["traceEvents"] if event["name"] == "keywords"]
    if torch.__version__ >= "2.5":  # which first writes keywords
        assert [arguments[key] for key in ("inf", "nan", "tab")] == [None, None, "a\tb"]
    assert damage(stepscope.load(tmp_path)) == {}


def exporter(text, error=None):
    def export(path):
        Path(path).write_bytes(text)
        if error:
            raise error

    return types.SimpleNamespace(export_chrome_trace=export)


TEXT = kineto(training())


@pytest.mark.parametrize(
    ("text", "error", "disk_is_full"),
    [(TEXT[:900], RuntimeError("boom"), False), (TEXT[:900], None, False), (TEXT, None, True)],
    ids=["exporter error", "cut export", "full disk"],
)
def test_a_failure_warns_and_keeps_the_raw_file(tmp_path, monkeypatch, text, error, disk_is_full):
    def no_space(_):
        raise OSError(28, "No space left on device")

    if disk_is_full:
        monkeypatch.setattr(os, "fsync", no_space)
    with pytest.warns(UserWarning, match="raw export is kept") as warned:
        stepscope.trace_handler(tmp_path)(exporter(text, error))
    [raw] = tmp_path.iterdir()
    assert (raw.suffix, raw.read_bytes()) == (".tmp", text)
    assert str(raw) in str(warned[0].message)
    assert one(stepscope.load(tmp_path), "select count(*) from events") > 3


def test_nothing_raises_even_where_warnings_are_errors(tmp_path, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        stepscope.trace_handler(tmp_path)(exporter(b""))
    assert "Nothing was written" in capsys.readouterr().err
    assert os.listdir(tmp_path) == []


def test_an_unwritable_folder_sends_the_trace_elsewhere(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(handler.tempfile, "tempdir", str(tmp_path))
    with pytest.warns(UserWarning, match="so the trace goes to"):
        stepscope.trace_handler(tmp_path / "file/logs")(exporter(TEXT))
    assert len(names(saved(*tmp_path.glob("stepscope-*")))) == len(training())


def test_workers_with_one_name_and_one_clock_get_a_file_each(tmp_path, monkeypatch):
    monkeypatch.setattr(handler.time, "time_ns", lambda: 5)
    for _ in range(3):
        stepscope.trace_handler(tmp_path, "w", use_gzip=False)(exporter(TEXT))
    assert sorted(os.listdir(tmp_path)) == [f"w.{stamp}.pt.trace.json" for stamp in (5, 6, 7)]


def loop(recording, steps):
    for _ in range(steps):
        torch.ones(4).sum()
        recording.step()


def test_a_schedule_with_repeats_options_and_collections(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    callbacks = list(gc.callbacks)
    with stepscope.profile(
        tmp_path, wait=1, warmup=1, active=2, repeat=2, shapes=True, stacks=True, memory=True
    ) as recording:
        loop(recording, 2)
        gc.collect()
        loop(recording, 9)
    run = recording.load()
    assert rows(run, "select span, rank, step from traces join steps using (trace_id) order by all") == [
        (0, 3, 2),
        (0, 3, 3),
        (1, 3, 6),
        (1, 3, 7),
    ]
    assert one(run, "select role, step from events where name = 'Python GC (generation 2)'") == (
        "garbage-collection",
        2,
    )
    assert {row["check"] for row in run.summary().rows("checks") if row["level"] == "missing"} == {"no-device"}
    assert gc.callbacks == callbacks


def test_what_was_recorded_survives_an_exception_in_a_decorated_function(tmp_path):
    recording = stepscope.profile(tmp_path, active=9)

    @recording
    def train():
        loop(recording, 2)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        train()
    assert one(recording.load(), "select count(*) from steps where not partial") == 2


def test_other_ranks_record_nothing(tmp_path):
    recording = stepscope.profile(tmp_path, ranks=[1])
    recording.start()
    loop(recording, 2)
    recording.stop()
    assert os.listdir(tmp_path) == []
    with pytest.raises(stepscope.StepscopeError, match="this is rank 0"):
        recording.load()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": (torch.profiler.schedule(wait=1, warmup=1, active=1),)}, "trailing comma"),
        ({"active": (3,)}, "trailing comma"),
        ({"active": 0}, "from 1"),
        ({"schedule": print, "wait": 1}, "in place of"),
    ],
)
def test_wrong_arguments_say_what_to_change(tmp_path, options, message):
    with pytest.raises(stepscope.StepscopeError, match=message):
        stepscope.profile(tmp_path, **options)


@pytest.mark.parametrize(
    ("steps", "message"), [(0, r"step\(\) was never called"), (2, "ended after 2 steps, and wait and warmup skip 4")]
)
def test_a_loop_that_records_nothing_says_why(tmp_path, steps, message):
    with pytest.warns(UserWarning, match=message), stepscope.profile(tmp_path, wait=1, warmup=3, active=1) as recording:
        loop(recording, steps)


def test_a_profiler_that_fails_lets_the_job_go_on(tmp_path):
    def schedule(step):
        return [torch.profiler.ProfilerAction.RECORD][step]

    with (
        pytest.warns(UserWarning, match="the job goes on"),
        stepscope.profile(tmp_path, schedule=schedule) as recording,
    ):
        loop(recording, 3)
    assert not torch.autograd._profiler_enabled()
    assert "aten::sum" in names(saved(tmp_path))


@pytest.mark.parametrize(("mode", "calls"), [("1", 3), ("0", 0)])
def test_a_step_submits_the_graph_in_gaudis_lazy_mode(tmp_path, monkeypatch, mode, calls):
    marks = []
    monkeypatch.setitem(
        sys.modules, "habana_frameworks.torch.core", types.SimpleNamespace(mark_step=lambda: marks.append(1))
    )
    monkeypatch.setenv("PT_HPU_LAZY_MODE", mode)
    with stepscope.profile(tmp_path) as recording:
        loop(recording, 3)
    assert len(marks) == calls


def test_a_dead_loader_worker_is_raised_in_the_job_after_the_save(tmp_path):
    def worker_died(*_):
        raise RuntimeError("DataLoader worker is killed")

    def export(path):
        signal.raise_signal(signal.SIGCHLD)
        Path(path).write_bytes(kineto(training()))

    previous = signal.signal(signal.SIGCHLD, worker_died)
    try:
        with pytest.raises(RuntimeError, match="worker"):
            stepscope.trace_handler(tmp_path)(types.SimpleNamespace(export_chrome_trace=export))
    finally:
        signal.signal(signal.SIGCHLD, previous)
    assert [path.suffix for path in tmp_path.iterdir()] == [".gz"]


def test_another_thread_cannot_stop_a_profile(tmp_path):
    with stepscope.profile(tmp_path) as recording:
        with pytest.warns(UserWarning, match="only the thread that started"), ThreadPoolExecutor(1) as pool:
            pool.submit(recording.stop).result()
        torch.ones(2).neg()
    assert one(recording.load(), "select count(*) from events where name = 'aten::neg'") == 1
