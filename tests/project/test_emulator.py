"""The emulator behind bench/predictions.py. Only order and lower bounds are checked, which no load can break."""

import gzip
import itertools
import json
from pathlib import Path

import pytest
from emulator import record_pair

ROUNDING_US = 0.01


def events_of(folder: Path, rank: int = 0) -> list[dict]:
    trace = json.loads(gzip.decompress((folder / f"rank{rank}.pt.trace.json.gz").read_bytes()))
    assert trace["synthetic"]
    return sorted((event for event in trace["traceEvents"] if event["ph"] == "X"), key=lambda event: event["ts"])


def named(events: list[dict], prefix: str) -> list[dict]:
    return [event for event in events if event["name"].startswith(prefix)]


def end(event: dict) -> float:
    return event["ts"] + event["dur"] - ROUNDING_US


@pytest.fixture(scope="module")
def synced(tmp_path_factory):
    return record_pair("item-removed", tmp_path_factory.mktemp("pairs"), tries=1)


def test_kernels_run_in_order_after_their_launches(synced):
    events = events_of(synced.before)
    launches = {event["args"]["correlation"]: event for event in named(events, "cudaLaunchKernel")}
    kernels = [event for event in events if event["cat"] == "kernel"]
    assert [kernel["args"]["correlation"] for kernel in kernels] == list(launches)
    assert all(launches[kernel["args"]["correlation"]]["ts"] <= kernel["ts"] for kernel in kernels)
    assert all(end(first) <= second["ts"] for first, second in itertools.pairwise(kernels))


def test_a_sync_outlasts_the_work_before_it_and_the_change_removes_it(synced):
    events = events_of(synced.before)
    copies, syncs = named(events, "Memcpy DtoH"), named(events, "cudaStreamSynchronize")
    assert len(syncs) == 24
    assert all(end(copy) <= sync["ts"] + sync["dur"] for copy, sync in zip(copies, syncs, strict=True))
    assert not named(events_of(synced.after), "cudaStreamSynchronize")


def test_the_truth_covers_the_recorded_steps(synced):
    assert synced.truth_ns > 0
    timing = json.loads((synced.after / "timing.txt").read_text())
    assert len(timing["ranks"][0]["steps_ns"]) == len(named(events_of(synced.after), "ProfilerStep#"))


def test_a_recording_is_reused(synced):
    truth_ns = synced.truth_ns
    assert record_pair(synced.name, synced.before.parents[1]).truth_ns == truth_ns


def test_a_receive_ends_after_its_send_starts_and_names_a_group_local_peer(tmp_path):
    before = record_pair("gpipe-in-subgroups", tmp_path, tries=1).before
    sends = [event for event in named(events_of(before, 1), "ncclDevKernel") if "Dst Rank" in event["args"]]
    receives = [event for event in named(events_of(before, 3), "ncclDevKernel") if "Src Rank" in event["args"]]
    assert {(each["args"]["Dst Rank"], each["args"]["Process Group Ranks"]) for each in sends} == {(1, "[1, 3]")}
    assert len(sends) == 32
    assert all(send["ts"] <= end(receive) for send, receive in zip(sends, receives, strict=True))
