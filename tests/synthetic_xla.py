"""Synthetic XLA profiles of GPUs and TPUs, in both encodings. No such hardware made them. Times are microseconds."""

import gzip
import json
import struct
from dataclasses import dataclass, field

BEGAN_NS = 1_750_000_000_000_000_000
_ONLY_IN_PROTOBUF = ("_p", "_c", "_pt", "_ct", "_r", "flops", "program_id")


@dataclass
class Event:
    name: str
    start: float
    duration: float
    stats: dict = field(default_factory=dict)
    display: str = ""
    shared: dict = field(default_factory=dict)  # the stats of its metadata


@dataclass
class Plane:
    name: str
    lines: dict
    stats: dict = field(default_factory=dict)
    start_ns: int = 0  # of each line


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields):
    """From pairs of a field's number and its value. As in proto3, a plain zero or an empty text is left out."""
    encoded = []
    for number, value, *is_in_oneof in fields:
        value = value.encode() if isinstance(value, str) else value
        if isinstance(value, float):
            encoded += varint(number << 3 | 1), struct.pack("<d", value)
        elif isinstance(value, bytes) and (value or is_in_oneof):
            encoded += varint(number << 3 | 2), varint(len(value)), value
        elif value or is_in_oneof:
            encoded += varint(number << 3), varint(value)
    return b"".join(encoded)


def _plane(plane):
    stat_ids, event_ids, metadata = {}, {}, []

    def stats(number, values):
        for key, value in values.items():
            # Texts are given in place and by reference, in turn.
            kind = {float: 2, str: 5 + 2 * (len(key) % 2), bytes: 6}.get(type(value)) or (3 if value >= 0 else 4)
            value = stat_ids.setdefault(value, len(stat_ids) + 1) if kind == 7 else value
            yield number, message((1, stat_ids.setdefault(key, len(stat_ids) + 1)), (kind, value, True))

    def encoded(event):
        if (key := (event.name, repr(event.shared))) not in event_ids:
            number = event_ids[key] = len(event_ids) + 1
            described = message((1, number), (2, event.name), (4, event.display), *stats(5, event.shared))
            metadata.append((4, message((1, number), (2, described))))
        offset = round(event.start * 1e6) - plane.start_ns * 1000
        return message((1, event_ids[key]), (2, offset, True), (3, round(event.duration * 1e6)), *stats(4, event.stats))

    lines = [
        (3, message((1, number), (2, name), (3, plane.start_ns), *((4, encoded(event)) for event in events)))
        for number, (name, events) in enumerate(plane.lines.items(), 1)
    ]
    own = list(stats(6, plane.stats))
    names = [(5, message((1, number), (2, message((1, number), (2, name))))) for name, number in stat_ids.items()]
    return message((2, plane.name), *lines, *metadata, *names, *own)


def xplane(planes, warnings=()):
    planes = [*planes, Plane("Task Environment", {}, {"profile_start_time": BEGAN_NS})]
    return message(*((1, _plane(plane)) for plane in planes), *((3, text) for text in warnings), (4, "node"))


def trace_json(planes):
    records = []
    for pid, plane in enumerate(planes, 1):
        records.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": plane.name}})
        for tid, (name, events) in enumerate(plane.lines.items(), 1):
            records.append({"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": name}})
            for event in events if name != "Async XLA Ops" else ():
                stats = ({"long_name": event.name} if event.display else {}) | event.shared | event.stats
                args = {key: str(value) for key, value in stats.items() if key not in _ONLY_IN_PROTOBUF}
                place = {"ph": "X", "pid": pid, "tid": tid, "ts": event.start, "dur": event.duration}
                if not event.name.startswith("Memory"):
                    records.append(
                        place | {"name": stats.get("step_name") or event.display or event.name, "args": args}
                    )
    whole = {"displayTimeUnit": "ns", "metadata": {"highres-ticks": True}, "traceEvents": [*records, {}]}
    return gzip.compress(json.dumps(whole).encode(), 1)


def hlo(name, opcode, category, start, duration, path="", tail="", **shared):
    shape = "bf16[1024,512]{1,0:T(8,128)(2,1)}"
    shared |= {"hlo_category": category, "shape_with_layout": shape} | ({"tf_op": f"{path}:"} if path else {})
    return Event(f"%{name} = {shape} {opcode}({shape} %p){tail}", start, duration, {}, name, shared)


def jitted(name, start, duration):
    return [Event(f"PjitFunction({name})", start, duration), Event(f"PjitFunction({name})", start + 1, duration - 2)]


def _tpu_step(at):
    """10 ms: 6 of compute, 2 of communication, 1 of copies and 1 idle."""
    cost = {"model_flops": 200 * 10**9, "bytes_accessed": 10**8}
    forward, backward = "jit(step)/jvp(dense)/dot_general", "jit(step)/transpose(jvp(dense))/dot_general"
    return [
        hlo("infeed.1", "infeed", "infeed", at, 400),
        hlo("while.1", "while", "while", at + 400, 4000, "jit(step)/while"),
        hlo("fusion.1", "fusion", "convolution fusion", at + 400, 2000, forward, **cost),
        hlo("fusion.1", "fusion", "convolution fusion", at + 2400, 2000, forward, **cost),
        hlo("all-gather-start.1", "all-gather-start", "all-gather-start", at + 4400, 100),
        hlo("fusion.2", "fusion", "convolution fusion", at + 4500, 1500, backward),
        hlo("all-gather-done.1", "all-gather-done", "all-gather-done", at + 6000, 400),
        hlo("psum.3", "all-reduce", "all-reduce", at + 6400, 1500, "jit(step)/psum", ", replica_groups={{0,1,2,3}}"),
        hlo("copy-done.1", "copy-done", "copy-done", at + 7900, 600),
        hlo("multiply_fusion", "fusion", "loop fusion", at + 8500, 500, "jit(step)/adamw/mul"),
    ]


def tpu_job(steps=4, *, marked=True, host=True, step_row=True, began=1000):
    """Two cores and an idle one. The host runs far ahead, and the runtime queues each program after its step ends."""
    starts, properties = [began + 10_000 * step for step in range(steps)], {"device_type_string": "TPU v5"}
    properties |= {"peak_teraflops_per_second": 400.0, "peak_hbm_bw_gigabytes_per_second": 1000.0}
    planes, python, runtime = [], [], []
    for core in (0, 1):
        ids = [{"run_id": 7 + core + step, "_c": 2**63 + 100 * core + step} for step in range(steps)]
        lines = {
            "Steps": [Event(str(20 + step), at, 9000) for step, at in enumerate(starts) if step_row],
            "XLA Modules": [Event("jit_step(123)", at, 9000, own) for at, own in zip(starts, ids, strict=True)],
            "XLA Ops": [event for at in starts for event in _tpu_step(at)],
            "Async XLA Ops": [hlo("all-gather-start.1", "all-gather-start", "", at + 4400, 2000) for at in starts],
            **{row: [Event("step", at, 9000) for at in starts] for row in ("Framework Ops", "Source code")},
        }
        planes.append(Plane(f"/device:TPU:{core}", lines, properties))
        for step, own in enumerate(ids):
            stats = {"run_id": own["run_id"], "device_ordinal": core, "_p": own["_c"]}
            runtime.append(Event("DoEnqueueProgram", 215 + 100 * step + 5 * core, 4, stats))
    for step in range(steps):
        python += [Event("train", 100 + 100 * step, 100, {"step_num": 5 + step, "_r": 1})] * marked
        python += jitted("step", 120 + 100 * step, 60)
    planes.append(Plane("/device:TPU:2", {"_counters_": [Event("P state", 5, 0)]}, properties))
    return [*planes, Plane("/host:CPU", {"python": python, "runtime/1": runtime}, start_ns=50)] if host else planes


def gpu_job(steps=4, *, lost=(), wait="$api.py:2479 block_until_ready"):
    """Steps of 10 ms with 5 of compute and 2 more of communication, each waited for. `lost` steps have no records."""
    details = "regs:64 static_shared:1024 dynamic_shared:512 grid:8,2,1 block:128,1,1 occ_pct:50"
    python, compute, network, copies, derived = [], [], [], [], []
    for step in range(steps):
        at, first = 1000 + 10_000 * step, 10 * step + 1

        def kernel(name, start, duration, offset, hlo_op, path, at=at, first=first):
            stats = {"correlation_id": first + offset, "kernel_details": details, "tf_op": "XlaModule:"}
            return Event(name, at + start, duration, stats | {"hlo_op": hlo_op, "name": path})

        python += [Event("train", at, 10_000, {"step_num": step}), Event("$train.py:3 main", at + 1, 9990)]
        python += [*jitted("step", at + 10, 200), Event("jit_step:XLA GPU module", at + 20, 150)]
        python += [Event(wait, at + 220, 7010)] if wait else [Event("$train.py:9 log", at + 7230, 2000)]
        address = {"allocator_name": "GPU_0_bfc", "addr": 4096, "allocation_bytes": 256}
        python.append(Event("MemoryAllocation", at + 15, 0, address | {"bytes_allocated": 1256}))
        python.append(Event("MemoryDeallocation", at + 200, 0, address | {"bytes_allocated": 1000}))
        if step in lost:
            continue
        for offset, name in enumerate(("MemcpyH2D", "cuGraphLaunch (CudaGraph:2)", "ncclDevKernel_AllGather_RING_LL")):
            python.append(Event(name, at + 30 + 40 * offset, 20, {"correlation_id": first + offset}))
        copied = {"correlation_id": first, "memcpy_details": "kind_src:pinned kind_dst:device size:4096 dest:0 async:1"}
        copies.append(Event("MemcpyH2D", at + 60, 140, copied))
        compute.append(kernel("sm90_xmma_gemm_bf16", 200, 4000, 1, "custom-call.1", "jit(step)/jvp(mlp)/dot_general"))
        compute.append(kernel("loop_convert_fusion", 4200, 1000, 1, "loop_convert_fusion", "params"))
        network.append(kernel("ncclDevKernel_AllGather_RING_LL", 4200, 3000, 2, "all-reduce-start.1", "jit(step)/psum"))
        derived.append(Event("step", at + 200, 7000))
    lines = {"Stream #7(Compute)": compute, "Stream #8(Compute)": network, "Stream #9(MemcpyH2D)": copies}
    lines |= dict.fromkeys(("XLA Modules", "XLA Ops", "TensorFlow Name Scope", "Launch Stats"), derived)
    properties = {"gpu_device_name": "NVIDIA H100 80GB HBM3", "compute_cap_major": 9, "memory_size": 80 << 30}
    idle = Plane("/device:GPU:1", {}, properties)
    return [Plane("/device:GPU:0", lines, properties, 700), idle, Plane("/host:CPU", {"python": python})]
