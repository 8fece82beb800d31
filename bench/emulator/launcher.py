"""Runs a job, with a host and a device process per rank, and saves its traces and its own timing."""

import itertools
import json
import statistics
import time
from multiprocessing import connection
from multiprocessing.connection import Connection
from pathlib import Path

from . import clock
from .counters import FORK, Counters
from .device import STREAMS, Device, progress
from .host import Host
from .spec import Change, Job

TIMEOUT_S = 60


def run(job: Job, change: Change, seed: str, folder: Path) -> None:
    """Forks, so call it from a process without threads."""
    clock.use_precise_timers()
    folder.mkdir(parents=True, exist_ok=True)
    counters, barrier = Counters(_counter_keys(job.ranks)), FORK.Barrier(job.ranks)
    processes, reports = [], []
    for rank in range(job.ranks):
        device, (reader, writer) = Device(rank, counters), FORK.Pipe(duplex=False)
        arguments = job, change, seed, rank, device, counters, barrier, folder, writer
        processes += [FORK.Process(target=device.serve), FORK.Process(target=_run_host, args=arguments)]
        reports.append(reader)
    _run_all(processes)
    ranks = [reader.recv() for reader in reports]
    timing = {
        "step_ns": statistics.mean(statistics.mean(rank["steps_ns"]) for rank in ranks),
        "noise": max(rank["noise"] for rank in ranks),
        "ranks": ranks,
    }
    # Not named *.json, so that nothing takes it for a trace.
    (folder / "timing.txt").write_text(json.dumps(timing))


def _counter_keys(ranks: int) -> list[tuple]:
    every = range(ranks)
    return [
        *itertools.starmap(progress, itertools.product(every, STREAMS)),
        *(("arrived", rank) for rank in every),
        *itertools.product(("sent", "receiving", "received"), every, every),
    ]


def _run_all(processes: list) -> None:
    """Wait for all to end. If one fails its peers would wait for ever, so end them too."""
    deadline, running = time.monotonic() + TIMEOUT_S, processes
    for process in processes:
        process.start()
    try:
        while running:
            if not connection.wait([process.sentinel for process in running], deadline - time.monotonic()):
                raise TimeoutError(f"the job did not end in {TIMEOUT_S} s")
            running = [process for process in running if process.is_alive()]
            if any(process.exitcode for process in processes):
                raise RuntimeError("a process of the job failed")
    finally:
        for process in running:
            process.kill()


def _run_host(
    job: Job,
    change: Change,
    seed: str,
    rank: int,
    device: Device,
    counters: Counters,
    barrier,
    folder: Path,
    report: Connection,
) -> None:
    host = Host(job, change, seed, rank, device, counters)
    barrier.wait()
    with host.trace.frame("train.py(90): <module>", "train.py(72): main"):
        job.script(host)
    barrier.wait()  # writing a trace takes a core from ranks that are still running
    times, device_delays = device.stop()
    begin, end = host.window
    host.cuda.add_device_events(times, launched_after=0 if job.earlier_work else begin)
    offset_ns = round(rank * job.clock_skew_ms * 1e6)
    host.trace.write(folder / f"rank{rank}.pt.trace.json.gz", _header(job, rank), host.window, offset_ns)

    # A step is over once the host has left it and the device has finished its work. A host may run far ahead.
    ends = [max([left, *(times[e.stream][e.position - 1][1] for e in queued)]) for left, queued in host.step_ends]
    ends = ends[job.warm_steps - 1 :]
    late = max(sum(ns for when, ns in log if begin <= when <= end) for log in (clock.delays, device_delays))
    report.send({"steps_ns": [b - a for a, b in itertools.pairwise(ends)], "noise": late / (end - begin)})


def _header(job: Job, rank: int) -> dict:
    if job.ranks == 1:
        return {}
    groups = [("0", "default_pg", range(job.ranks)), *([job.group_of(rank)] if job.subgroups else [])]
    backend = "cuda:nccl" if job.backend == "nccl" else "cpu:gloo,cuda:gloo"
    config = [
        {"pg_name": name, "pg_desc": role, "backend_config": backend, "pg_size": len(ranks), "ranks": list(ranks)}
        for name, role, ranks in groups
    ]
    info = {"backend": job.backend, "rank": rank, "world_size": job.ranks, "pg_count": len(config), "pg_config": config}
    return {"distributedInfo": info}
