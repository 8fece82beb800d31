"""Small sound traces to start from, all from the tests' generators and fixtures."""

import gzip
import json
import pickle
import random
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

import generate_paddle
import generate_timeline
import jobs
import numpy as np
import synthetic_ascend
import synthetic_gaudi
import synthetic_hangs
import synthetic_jobs
import synthetic_logs
import synthetic_rpd
import synthetic_snapshots
import synthetic_xla
from support import ROOT, T0, annotation, event, frame, kernel, kineto, launch, marker, op, training, write

import stepscope


def _fixture(pattern):
    data = next((ROOT / "tests/fixtures").glob(pattern)).read_bytes()
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def _details(at):
    """What `training` lacks, for the step that starts `at`."""
    shapes = {"Input_Dims": [[8, 16], [16, 4]], "Input_type": ["float", "float"], "Concrete_Inputs": ["", "[1, 2]"]}
    group = {"Process_Group_Name": "0", "Process_Group_Ranks": "[0, 1]", "Group_size": 2, "Rank": 0, "Seq": at}
    group |= {"Collective_name": "allreduce", "In_msg_nelems": 64, "Out_msg_nelems": 64, "dtype": "Float"}
    size = {"grid": [2, 1, 1], "block": [128, 1, 1], "registers_per_thread": 32, "shared_memory": 64}
    size |= {"blocks_per_SM": 1.5, "est._achieved_occupancy_%": 40}
    block = {"Addr": 4096 + at, "Device_Type": 1, "Device_Id": 0, "Total_Allocated": 512 + at, "Total_Reserved": 2048}
    place, ids = {"pid": 100, "tid": 1, "ts": T0 + at + 53}, 1000 + at
    return [
        annotation("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", at, 1),
        frame("train.py(12): step", at + 50, 45, Python_id=1),
        frame("nn.Module: Linear_0", at + 51, 14, Python_id=2, Python_parent_id=1, Python_module_id=0),
        op("aten::mm", at + 53, 5, External_id=ids, Sequence_number=at, Call_stack="a.py(3): f;b.py(4): g", **shapes),
        launch(ids, at + 54, External_id=ids),
        kernel("volta_sgemm_32x32_nn", at + 57, 5, ids, **size),
        op("aten::conv2d", at + 59, 1, **shapes | {"Input_Dims": [[1, 3, 8, 8], [4, 3, 3, 3], [], [], [], [], []]}),
        op("aten::scaled_dot_product_attention", at + 61, 1, **shapes | {"Input_Dims": [[1, 2, 8, 4]] * 3}),
        op("autograd::engine::evaluate_function: MmBackward0", at + 66, 9, tid=2, Sequence_number=at, Fwd_thread_id=1),
        op("record_param_comms", at + 67, 4, tid=2, **group),
        launch(ids + 1, at + 68, tid=2),
        kernel("ncclDevKernel_AllReduce_Sum_f32", at + 71, 6, ids + 1, 20, **group),
        annotation("Optimizer.step#Adam.step", at + 76, 5),
        launch(ids + 2, at + 77, name="cudaMemcpyAsync"),
        kernel("Memcpy DtoH (Device -> Pageable)", at + 80, 3, ids + 2, category="gpu_memcpy", bytes=4096),
        launch(ids + 3, at + 82, name="cudaStreamWaitEvent"),
        kernel("Stream Wait Event", at + 82, 1, ids + 3, category="cuda_sync", wait_on_stream=20),
        launch(ids + 4, at + 85, 5, name="cudaDeviceSynchronize"),
        event("cpu_instant_event", "[memory]", at + 55, 0, Bytes=512, **block) | {"ph": "i"},
        event("cpu_instant_event", "[memory]", at + 79, 0, Bytes=-512, **block) | {"ph": "i"},
        place | {"ph": "s", "cat": "fwdbwd", "name": "fwdbwd", "id": ids},
        place | {"ph": "f", "cat": "fwdbwd", "name": "fwdbwd", "id": ids, "tid": 2, "ts": T0 + at + 66},
        place | {"ph": "C", "name": "load", "args": {"value": at}},
        place | {"ph": "B", "name": "span", "tid": 3},
        place | {"ph": "E", "name": "span", "tid": 3, "ts": T0 + at + 60},
        place | {"ph": "M", "name": "thread_name", "args": {"name": "main"}},
        place | {"ph": "M", "name": "thread_sort_index", "args": {"sort_index": 1}},
    ]


def _pytorch(rank=0):
    groups = [{"pg_name": "0", "pg_desc": "default_pg", "pg_size": 2, "ranks": [0, 1]}]
    device = {"id": 0, "name": "NVIDIA A100-SXM4-40GB", "totalGlobalMem": 40 << 30, "numSms": 108, "computeMajor": 8}
    return {
        "schemaVersion": 1,
        "deviceProperties": [device | {"computeMinor": 0}],
        "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": 2, "pg_config": groups},
        "baseTimeNanoseconds": 1_700_000_000 * 10**9,
        "traceEvents": training(4) + [each for at in range(0, 400, 100) for each in _details(at)],
    }


def names():
    """One of each sort of name that is taken apart."""
    kernels = [
        "triton_poi_fused_add_12_0d1de2",
        "loop_add_fusion.12.clone",
        "fusedTPCNode_1_2",
        "nvfuser_none_f0_c1_r0",
    ]
    kernels += [
        "_ZN2at6native18elementwise_kernelILi128EEEv",
        "hcom_allReduce__586_0_1",
        "Cijk_Ailk_Bljk_MT64x64_MI16x16",
    ]
    kernels += ["void at::native::f<4, g<float>::{lambda(int)#1}>(int)", "ncclKernel_AllReduce_RING_LL_Sum_float(a*)"]
    host = ["execute_context_1(8)_generation_2(2)", "step[DECODE bs=4]", "nccl:all_reduce", "FSDP::all_gather (a.0)"]
    host += ["Torch-Compiled Region: 0/1", "a/site-packages/b.py(1): <built-in method f of T object at 0x7f00aa11bb22>"]
    events = [kernel(name, 10 * at + 5, 4, 500 + at) for at, name in enumerate(kernels)]
    events += [launch(500 + at, 10 * at + 2, 1) for at in range(len(kernels))]
    events += [make(name, 10 * at + 1, 3) for at, name in enumerate(host) for make in (op, annotation, frame)]
    return kineto([marker(1, 0, 100), *events])


def _job(**faults):
    program = synthetic_jobs.Program(1, steps=4, layers=4, **faults)
    return jobs.saved(lambda folder: synthetic_jobs.save(program, folder))


def _thinned(data):
    """With a few events of each name, and only the Python frames that wait."""
    seen, kept = Counter(), []
    for each in json.loads(data)["traceEvents"]:
        seen[name := each.get("name", "")] += 1
        kept += [each] * (each.get("ph") == "M" or (seen[name] < 7 and (name[:1] != "$" or "ready" in name)))
    return json.dumps({"traceEvents": kept}).encode()


def _exported():
    with tempfile.TemporaryDirectory() as name:
        stepscope.load(write(Path(name, "run/t.json"), json.dumps(_pytorch()).encode()), cache=False).export(
            output := Path(name, "export.json")
        )
        return output.read_bytes().replace(name.encode(), b"")


@cache
def json_runs():
    """By dialect: a run's files, by their paths."""
    as_json = synthetic_gaudi.as_json
    ascend = [synthetic_ascend.training(dialect=dialect) for dialect in ("old", "new")]
    pipeline = generate_timeline.Job(stages=2, chunks=2, microbatches=2, steps=2, slow=((1, 0),), overlaps=True)
    return {
        "pytorch": {"t.json": as_json(_pytorch())},
        "pytorch ranks": {f"rank{rank}.json": as_json(_pytorch(rank)) for rank in range(2)},
        "pytorch straggler": _job(ranks=2, slow_rank=1, slow_kernels=2),
        "pytorch slow host": _job(load_us=3000, sync_every=1, upload_us=500),
        "chrome": {"t.json": as_json([each | {"cat": "app"} for each in _pytorch()["traceEvents"]][:60])},
        "our export": {"t.json": _exported()},
        "paddle": {"t.paddle_trace.json": generate_paddle.as_json(generate_paddle.steps(3, 4)).encode()},
        "gaudi merged": {"t.json": as_json(synthetic_gaudi.torch_trace("merged", bridge_calls=True))},
        "gaudi kineto": {"t.json": as_json(synthetic_gaudi.torch_trace("kineto"))},
        "gaudi timeline": {"t.json": as_json(synthetic_gaudi.timeline())},
        "jax tpu": {"t.trace.json": gzip.decompress(synthetic_xla.trace_json(synthetic_xla.tpu_job()))},
        "jax gpu": {"t.trace.json": gzip.decompress(synthetic_xla.trace_json(synthetic_xla.gpu_job()))},
        "jax cpu": {"t.trace.json": _thinned(_fixture("jax/**/*.trace.json.gz"))},
        "rpd": {"t.json": synthetic_rpd.training(processes=2, steps=3).as_chrome()},
        "bytedance": {"t.json": json.dumps(generate_timeline.Simulation(pipeline).events()).encode()},
        "ascend old": synthetic_ascend.files(ascend[0]),
        "ascend new": synthetic_ascend.files(ascend[1]),
    }


@cache
def protobufs():
    return {
        "made.paddle_trace.pb": generate_paddle.as_protobuf(generate_paddle.steps(3, 4)),
        "recorded.paddle_trace.pb": _fixture("paddle/*.pb.gz"),
        "tpu.xplane.pb": synthetic_xla.xplane(synthetic_xla.tpu_job()),
        "gpu.xplane.pb": synthetic_xla.xplane(synthetic_xla.gpu_job(), ["a warning"]),
        "jax.xplane.pb": _fixture("jax/**/*.xplane.pb"),
        "tensorflow.xplane.pb": _fixture("tensorflow/**/*.xplane.pb.gz"),
    }


@cache
def hangs():
    """Jobs' dumps, all as JSON or lines of it."""
    found = {
        kind: {
            path.stem: gzip.decompress(path.read_bytes())
            for path in sorted(ROOT.glob(f"tests/fixtures/hangs/{kind}/*"))
        }
        for kind in ("skip", "mismatch", "gil", "dead", "message", "lock", "error", "size")
    }
    for fault in ("host", "device"):
        dumps = synthetic_hangs.simulated(0, {1: fault}, stages=2)
        found[fault] = {f"dump_{rank}": json.dumps(dump).encode() for rank, dump in dumps.items()}
    return found


@cache
def watch_logs():
    with tempfile.TemporaryDirectory() as folder:
        slower = np.repeat([0, 9], 60)
        for rank, place in enumerate(("wait", "extra")):
            notes = [
                synthetic_logs.write_capture(folder, rank, step, "healthy", kineto(training())) for step in (9, 99)
            ]
            synthetic_logs.write_log(folder, rank, steps=120, notes=notes, header={"world_size": 2}, **{place: slower})
        return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(Path(folder).rglob("rank*"))}


def rpd_recording(schema):
    made = synthetic_rpd.training(schema, processes=2, steps=3)
    graph = made.call(100, "hipGraphLaunch", 0, 9000)
    for place, kind in enumerate(("KernelExecution", "Barrier", "Memcpy")):
        made.work(100, graph, kind, "DeviceToHost", 20_000 * (place + 1), 5000)
    return made


def for_scanner():
    """A few events at a time, in several layouts. The last byte is the harness's choice of style and pieces."""
    texts = [kineto(_details(0)[first : first + 2], INFO=["a", {"b": 1.5e3}]) for first in range(0, 26, 3)]
    for dialect, files in json_runs().items():
        document = next(json.loads(data) for name, data in files.items() if name.endswith(".json"))
        events = document["traceEvents"] if isinstance(document, dict) else document
        few = events[:: len(events) // 3 + 1]
        texts += [json.dumps(few, separators=(",", ":")), json.dumps({"traceEvents": few, "a": dialect}, indent=1)]
    texts += ['[{"ph":"X","ts":1}]', '{"a":"b","traceEvents":[{"ph":"M","args":{"a":["b"]}},{"ph":"i","ts":1}],"c":1}']
    texts += ['[{"name":"a[1.0 ms]","ph":"X","ts":"1.5","pid":"7"},{"name":"\\u00e9","ph":"s","id":-1}]']
    texts = [text.encode() if isinstance(text, str) else text for text in texts]
    return [text + bytes([4 * index + (3 if b"s]" in text else 0)]) for index, text in enumerate(texts)]


def for_wire():
    return [data[:2000] for data in protobufs().values()]


@cache
def pickles():
    """Plain data, by the name of its file."""
    fragmented, short = synthetic_snapshots.fragmented(), synthetic_snapshots.short_of_memory()
    snapshots = [fragmented.dumped(), fragmented.dumped(newest=9), short.dumped(), short.dumped(release="2.0")]
    snapshots += [synthetic_snapshots.expandable().dumped(), synthetic_snapshots.training().dumped()]
    snapshots.append(pickle.loads(_fixture("snapshots/host-v1.snapshot.pickle")))
    return {f"snapshot{number}.pickle": each for number, each in enumerate(snapshots)}


def for_opcodes():
    shared = [1.5, b"bytes", (2**70, -(2**40))]
    values = [[shared, {"a": shared, 1: (None, True, ())}, [[], {}]], synthetic_snapshots.fragmented().dumped(newest=2)]
    return [pickle.dumps(value, protocol) for value in values for protocol in (3, 5)]


def for_loops():
    """Short inputs repeat, and so make columns of few distinct values."""
    return [random.Random(seed).randbytes(1 + seed * 5) for seed in range(100)]
