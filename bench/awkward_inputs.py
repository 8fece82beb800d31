"""Inputs of every other format and kind, and jobs of several ranks, each extreme in one way.

Each takes a folder and a size `n`, and fills the folder. The tests' generators do the writing.
"""

import json
import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import generate_paddle
import generate_timeline
import numpy as np
import synthetic_ascend as ascend
import synthetic_gaudi as gaudi
import synthetic_hangs as hangs
import synthetic_layers as layers
import synthetic_logs as logs
import synthetic_nsight as nsight
import synthetic_pipelines as pipelines
import synthetic_rpd as rpd
import synthetic_snapshots as snapshots
import synthetic_waits as waits
import synthetic_xla as xla
from support import annotation, event, kernel, launch, marker, op, training, write

import stepscope


def _file(name: str, content: Callable[[int], bytes], folder: Path, n: int) -> None:
    write(folder / name, content(n))


def _exported(folder: Path, n: int) -> None:
    stepscope.load(source := write(folder / "source.json", training(n)), cache=False).export(folder / "t.json")
    source.unlink()


def _gaudi_nodes(n: int) -> bytes:
    nodes = ((("TPC", "MME")[each % 2], f"node {each}", 10 * each, 10 * each + 15, 9, 4) for each in range(n))
    return gaudi.as_csv(gaudi.node_rows(*nodes))


def _ascend(recording: ascend.Recording, folder: Path) -> None:
    for name, data in ascend.files(recording).items():
        write(folder / name, data)


def _ascend_streams(folder: Path, n: int) -> None:
    """Each has one task, of a name of its own. The host has queued them all before the first runs."""
    made = ascend.Recording("new")
    for each in range(n):
        origin = made.enqueue(f"aclnnOp{each}", 30 * each, taken=30 * (n + each))
        made.task(f"aclnnOp{each}_Op", "AI_CORE", 30 * (2 * n + each), 20, origin, stream=each + 2)
    _ascend(made, folder)


def _xla_operations(is_nested: bool, n: int) -> bytes:
    """Each has a name and a scope of its own."""
    spans = [(each, 2 * (n - each)) if is_nested else (2 * each, 2) for each in range(n)]
    kind = "while" if is_nested else "fusion"
    work = [xla.hlo(f"{kind}.{at}", kind, kind, *span, f"jit(f)/layer_{at}/mul") for at, span in enumerate(spans)]
    lines = {"XLA Modules": [xla.Event("jit_f(1)", 0, 2 * n, {"run_id": 1})], "XLA Ops": work}
    return xla.xplane([xla.Plane("/device:TPU:0", lines)])


def _xla_lines(n: int) -> bytes:
    """Each thread launches on a stream of its own, and has a statistic of its own."""
    host = {f"t/{at}": [xla.Event("gemm", 9 * at, 2, {"correlation_id": at + 1, f"key {at}": 1})] for at in range(n)}
    streams = {
        f"Stream #{at}(Compute)": [xla.Event("gemm", 9 * at + 3, 5, {"correlation_id": at + 1})] for at in range(n)
    }
    return xla.xplane([xla.Plane("/device:GPU:0", streams), xla.Plane("/host:CPU", host)])


def _nsight(strain: str, folder: Path, n: int) -> None:
    export = nsight.Export()
    for each in range(n):
        at, pid = 1000 + 40_000 * each, 100 + each * (strain == "processes")
        thread = pid + each * (strain == "threads")
        export.range(pid, f"range {each}", at, 40_000 * (2 * n - each) if strain == "depth" else at + 30_000, thread)
        if strain == "communicators":
            export.nccl(pid, "ncclCommInitRank", at + 10, at + 20, each, 2, 0)
            export.nccl(pid, "ncclSend", at + 900, at + 9000, each, 64, 1)
        name = "ncclDevKernel_SendRecv" if strain == "communicators" else f"kernel_{each}"
        export.kernel(pid, name, at + 1000, 9000, thread=thread, stream=7 + thread - pid)
    export.write(folder / "t.sqlite")


def _rpd_queues(folder: Path, n: int) -> None:
    made = rpd.Recording()
    for each in range(n):
        made.range(100, f"range {each}", 20_000 * each, 9000)
        call = made.call(100, "hipLaunchKernel", 20_000 * each + 10, 2000, tid=100 + each)
        made.work(100, call, "KernelExecution", f"kernel_{each}", 20_000 * each + 5000, 9000, queue=each)
    made.write(folder / "t.rpd")


def _bytedance(varied: str, folder: Path, n: int) -> None:
    sizes = {"replicas": 2, "stages": 2, "microbatches": 2, "steps": 3} | {varied: n}
    job = generate_timeline.Job(**sizes, slow=((1, 0),))
    write(folder / "t.json", json.dumps(generate_timeline.Simulation(job).events()).encode())


def _pipeline(marks: str, varied: str, folder: Path, n: int) -> None:
    pipelines.save(pipelines.Job(marks=marks, last_stage=2, **{"size": 2, "microbatches": 4} | {varied: n}), folder)


def _groups(folder: Path, n: int) -> None:
    """Two ranks, with a process group for each collective of a step."""
    listed = [{"pg_name": str(each), "pg_desc": f"group {each}", "pg_size": 2, "ranks": [0, 1]} for each in range(n)]
    for rank in range(2):
        events = [marker(step, 40 * n * step, 40 * n) for step in range(3)]
        for each in range(3 * n):
            about = {"Process_Group_Name": str(each % n), "Collective_name": "allreduce", "In_msg_nelems": each % n + 1}
            at, about = 40 * each + 9 * rank, about | {"dtype": "Float", "Group_size": 2}
            events += [op("record_param_comms", at + 1, 8, **about), annotation("nccl:all_reduce", at + 2, 6)]
            events += [
                launch(each + 1, at + 3),
                kernel("ncclDevKernel_AllReduce", at + 6, 25 - 9 * rank, each + 1, **about),
            ]
        write(folder / f"rank{rank}.json", events, distributedInfo={"rank": rank, "world_size": 2, "pg_config": listed})


def _snapshot(strain: str, folder: Path, n: int) -> None:
    """Every other block is freed, and then an allocation fails."""
    device, per_segment = snapshots.Device(strain == "mappings"), n if strain == "blocks" else 2
    for each in range(n):
        if each % per_segment == 0:
            device.reserve(20 * each, 20 * per_segment, each * (strain == "streams"))
        frames = snapshots.stack(each + 1) * (n // 4 if strain == "depth" and each < 9 else 1)
        device.allocate(20 * each, 20, frames, each // 2 * 2 * (strain == "streams"))
    for each in range(0, n, 2):
        device.free(20 * each)
    device.fail(30, 1, snapshots.stack(7))
    write(folder / "t.pickle", pickle.dumps(device.dumped()))


def _dumps(strain: str, folder: Path, n: int) -> None:
    """The last rank has skipped the last collective."""
    ranks, calls = (n, 8) if strain == "ranks" else (4, n)
    names = [str(each * (strain == "groups")) for each in range(calls)]
    entries = [
        hangs.entry(1 if strain == "groups" else at + 1, group=name, line=at + 1) for at, name in enumerate(names)
    ]
    groups, stuck = dict.fromkeys(names, range(ranks)), entries[-1] | {"state": "scheduled", "retired": False}
    dumps = {rank: hangs.dump(entries[:-1] + [stuck] * (rank < ranks - 1), groups) for rank in range(ranks)}
    hangs.write_dumps(folder, dumps)


def _chain_of_waits(folder: Path, n: int) -> None:
    """Each rank waits for the next, in a group of those two."""
    for rank in range(n):
        groups = {str(each + 1): (each, each + 1) for each in (rank - 1, rank) if 0 <= each < n - 1}
        entries = [hangs.entry(1, group=name) for name in groups]
        entries += [hangs.entry(2, group=str(rank + 1), state="scheduled")] * (rank < n - 1)
        hangs.write_dumps(folder, {rank: hangs.dump(entries, groups)})


def _saved_hang(folder: Path, n: int) -> None:
    """With `n` threads, and a main one that is `n` calls deep."""
    stacks = {str(thread): [["train.py", thread + 1, "work"]] * (1 if thread else n) for thread in range(n)}
    for rank in range(2):
        header = {"stepscope_hang": 1, "rank": rank, "attempt": 0, "world_size": 2, "thread": 0, "trigger": "no-step"}
        write(
            folder / f"rank{rank}.attempt0.hang", f"{json.dumps(header)}\n{json.dumps({'stacks': stacks})}\n".encode()
        )


def _watch_log(strain: str, folder: Path, n: int) -> None:
    steps = {"ranks": 300, "attempts": 300, "stacks": 300, "parts": 20 * n}.get(strain, n)
    number = np.arange(steps)
    extra = {"levels": number // 100 % 2 * 9, "stalls": (number % 7 == 0) * 300}.get(strain, (number > steps // 2) * 9)
    notes = [
        {"kind": "stack", "id": 9 + each, "frames": [["a.py", each, "f"]]} for each in range(n * (strain == "stacks"))
    ]
    for each in range(n if strain in ("ranks", "attempts") else 1):
        rank, header = (each, {"world_size": n}) if strain == "ranks" else (0, {"attempt": each})
        logs.write_log(
            folder, rank, steps=steps, extra=extra, header=header, notes=notes, parts=n if strain == "parts" else 1
        )


def _served_model() -> list[dict]:
    """With layers, iterations and allocations, so that most analyses have rows for it."""
    events = layers.events_of([layers.decode(["full mlp"] * 2)] * 3, graphs=True, marks=True)
    events = [each | {"name": "step[DECODE bs=2]"} if each["cat"] == "user_annotation" else each for each in events]
    for each in range(100):
        block = {"Addr": each, "Bytes": 512, "Device_Type": 1, "Device_Id": 0, "Total_Allocated": 512 * (each + 1)}
        events.append(event("cpu_instant_event", "[memory]", 9 * each, 0, **block) | {"ph": "i"})
    return events


def _servers(folder: Path, n: int) -> None:
    for rank in range(n):
        write(folder / f"rank{rank}.json", _served_model(), distributedInfo={"rank": rank, "world_size": n})


def _runs(fill: Callable[[Path, int], object], size: int, folder: Path, n: int) -> None:
    for each in range(n):
        fill(folder / f"run{each}", size)


def _variants(prefix: str, make: Callable[..., None], **sizes: int) -> dict[str, tuple[int, Callable[..., None]]]:
    return {f"{prefix}-{strain}": (size, partial(make, strain)) for strain, size in sizes.items()}


# By name: the full size, and the writer.
INPUTS: dict[str, tuple[int, Callable[[Path, int], object]]] = {
    "exported-steps": (50_000, _exported),
    "chrome-slices": (
        500_000,
        partial(_file, "t.json", lambda n: json.dumps([op("a", at, 1) | {"cat": "a"} for at in range(n)]).encode()),
    ),
    "paddle-json": (
        20_000,
        partial(_file, "t.json", lambda n: generate_paddle.as_json(generate_paddle.steps(n, 2)).encode()),
    ),
    "paddle-protobuf": (
        20_000,
        partial(_file, "t.pb", lambda n: generate_paddle.as_protobuf(generate_paddle.steps(n, 2))),
    ),
    "gaudi-torch": (20_000, partial(_file, "t.json", lambda n: gaudi.as_json(gaudi.torch_trace("merged", n)))),
    "gaudi-hltv": (20_000, partial(_file, "t.hltv", lambda n: gaudi.hltv("zip", gaudi.as_json(gaudi.timeline(n))))),
    "gaudi-events": (20_000, partial(_file, "t.csv", lambda n: gaudi.as_csv(gaudi.event_rows(n)))),
    "gaudi-nodes": (100_000, partial(_file, "t.csv", _gaudi_nodes)),
    "ascend-steps": (10_000, lambda folder, n: _ascend(ascend.training(n, dialect="new"), folder)),
    "ascend-streams": (10_000, _ascend_streams),
    "xla-tpu-steps": (10_000, partial(_file, "t.xplane.pb", lambda n: xla.xplane(xla.tpu_job(n)))),
    "xla-gpu-steps": (10_000, partial(_file, "t.xplane.pb", lambda n: xla.xplane(xla.gpu_job(n)))),
    "xla-json": (10_000, partial(_file, "t.trace.json.gz", lambda n: xla.trace_json(xla.tpu_job(n)))),
    "xla-operations": (100_000, partial(_file, "t.xplane.pb", partial(_xla_operations, False))),
    "xla-depth": (20_000, partial(_file, "t.xplane.pb", partial(_xla_operations, True))),
    "xla-lines": (10_000, partial(_file, "t.xplane.pb", _xla_lines)),
    "nsight-steps": (10_000, lambda folder, n: nsight.training(steps=n).write(folder / "t.sqlite")),
    **_variants("nsight", _nsight, names=100_000, depth=20_000, threads=10_000, processes=500, communicators=10_000),
    "rpd-steps": (10_000, lambda folder, n: rpd.training(steps=n).write(folder / "t.rpd")),
    "rpd-json": (10_000, partial(_file, "t.json", lambda n: rpd.training(steps=n).as_chrome())),
    "rpd-queues": (10_000, _rpd_queues),
    **_variants("bytedance", _bytedance, steps=2000, replicas=200, stages=200, microbatches=2000),
    **_variants("pipeline", partial(_pipeline, "ours"), microbatches=2000, size=300),
    **_variants("unmarked-pipeline", partial(_pipeline, "none"), microbatches=2000, size=300),
    "messages": (5000, lambda folder, n: waits.Pipeline("nccl-bare").save(folder, microbatches=n)),
    "process-groups": (10_000, _groups),
    **_variants("snapshot", _snapshot, blocks=100_000, segments=20_000, mappings=20_000, streams=20_000, depth=20_000),
    **_variants("hang", _dumps, entries=50_000, groups=20_000, ranks=2000),
    "hang-chain": (3000, _chain_of_waits),
    "hang-threads": (100_000, _saved_hang),
    **_variants("watch", _watch_log, steps=10**6, levels=10**6, stalls=200_000, stacks=200_000, parts=2000),
    **_variants("watch", _watch_log, ranks=1000, attempts=300),
    "server-ranks": (2000, _servers),
    "runs-of-traces": (1000, partial(_runs, _servers, 1)),
    "runs-of-snapshots": (1000, partial(_runs, partial(_snapshot, "blocks"), 50)),
    "runs-of-dumps": (1000, partial(_runs, partial(_dumps, "entries"), 5)),
}
