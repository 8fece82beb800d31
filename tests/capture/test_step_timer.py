"""Timing the steps around the profiled ones, with real torch."""

import gzip
import time
from pathlib import Path

import pytest
import torch
from support import strict_json

import stepscope
from stepscope.capture import step_timer


def states(path):
    text = Path(path).read_bytes()
    timed = strict_json(gzip.decompress(text) if path.endswith(".gz") else text)["stepscope"]["timed_steps"]
    return dict(zip(timed["step"], timed["profiler"], strict=True))


def take(profile, count):
    for _ in range(count):
        torch.ones(4).sum()
        time.sleep(0.002)
        profile.step()


@pytest.mark.parametrize("use_gzip", [True, False])
def test_the_trace_is_saved_at_once_and_gets_the_later_steps_when_there_are_enough(tmp_path, monkeypatch, use_gzip):
    monkeypatch.setattr(step_timer, "_MOST_AFTER", 9)
    window = {0: "off", 2: "on", 3: "on"}
    with stepscope.profile(tmp_path, wait=1, warmup=1, active=2, use_gzip=use_gzip) as profile:
        take(profile, 4)
        assert states(*profile.paths) == window
        take(profile, 12)
        assert states(*profile.paths) == window | {4: "saving"} | dict.fromkeys(range(5, 13), "off")
    assert [str(path) for path in tmp_path.iterdir()] == profile.paths
    run = profile.load()
    assert run.summary().rows("step_time")[0]["unprofiled_min_ns"] > 2e6
    assert all(0 < row["cpu_ns"] < row["duration_ns"] - 1e6 for row in run.steps().rows("steps"))


def test_each_window_gets_the_steps_up_to_the_next_and_a_removed_trace_stays_removed(tmp_path):
    with stepscope.profile(tmp_path, wait=3, warmup=1, active=1, repeat=2) as profile:
        take(profile, 13)
        Path(profile.paths[1]).unlink()
    assert [str(path) for path in tmp_path.iterdir()] == profile.paths[:1]
    assert list(states(profile.paths[0]).values()) == ["off"] * 3 + ["on", "saving", "off", "off"]


class Event:
    """Stands in for the events of a device that takes 7 ms a step, and is two steps behind the host."""

    recorded = 0

    def __init__(self, enable_timing):
        self.number = Event.recorded

    def record(self):
        Event.recorded += 1

    def query(self):
        return self.number < Event.recorded - 2

    def elapsed_time(self, later):
        return 7.0 * (later.number - self.number)


def test_a_device_times_the_steps_that_it_has_finished(monkeypatch):
    stand_ins = {"is_initialized": lambda: True, "memory_reserved": lambda: 1, "is_current_stream_capturing": bool}
    for name, value in (stand_ins | {"Event": Event}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    timer = step_timer.StepTimer()
    for _ in range(5):
        timer.step(is_profiled=False, will_record=False)
    assert timer.fields()["timed_steps"]["device_us"] == [None, 7000, 7000, None, None]
