"""Writes one synthetic GPU profile in both of Paddle's formats, laid out as Paddle lays them out."""

import json
import random
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

PID = 4000
EPOCH_NS = 1_700_000_000_000_000_123
TYPES = {"Operator": 0, "Dataloader": 1, "ProfileStep": 2, "UserDefined": 7, "OperatorInner": 8, "Forward": 9}
TYPES |= {"Backward": 10, "Optimization": 11}
OPERATORS = (("matmul", "ampere_sgemm_128x64_nn"), ("add", "VectorizedElementwiseKernel"), ("layer_norm", "LayerNorm"))


@dataclass
class Node:
    name: str
    category: str
    start: int
    end: int = 0
    children: list["Node"] = field(default_factory=list)
    kernel: tuple[str, int, int, int] | None = None  # name, correlation, start, end


def steps(count: int, operators_per_phase: int) -> list[Node]:
    chance, now, device_free, correlation = random.Random(0), EPOCH_NS, 0, 0

    def node(name: str, category: str, children: Iterator[Node] | None = None) -> Node:
        nonlocal now
        made = Node(name, category, now := now + chance.randint(50, 900))
        made.children = list(children or ())
        made.end = now = now + chance.randint(300, 3000)
        return made

    def stages(operator: str, kernel: str) -> Iterator[Node]:
        nonlocal device_free, correlation
        yield node(f"{operator} infer_meta", "OperatorInner")
        compute = node(f"{operator} compute", "OperatorInner")
        start = max(compute.end + 2000, device_free)
        compute.kernel = (
            kernel,
            correlation := correlation + 1,
            start,
            device_free := start + chance.randint(2000, 9000),
        )
        yield compute
        yield node(f"{operator} node_creation", "OperatorInner")

    def work() -> Iterator[Node]:
        for index in range(operators_per_phase):
            operator, kernel = OPERATORS[index % len(OPERATORS)]
            yield node(f"{operator} dygraph", "Operator", stages(operator, kernel))

    def phases() -> Iterator[Node]:
        yield node("Dataloader", "Dataloader")
        for name, category in (
            ("Net", "Forward"),
            ("Gradient Backward", "Backward"),
            ("Optimization Step", "Optimization"),
        ):
            yield node(name, category, work())

    return [node(f"ProfileStep#{number}", "ProfileStep", phases()) for number in range(count)]


def breadth_first(roots: list[Node]) -> Iterator[tuple[int, int, Node]]:
    waiting, number = deque((0, root) for root in roots), 0
    while waiting:
        parent, node = waiting.popleft()
        yield (number := number + 1), parent, node
        waiting.extend((number, child) for child in node.children)


def encoded(*values: int | float | str | bytes | None) -> bytes:
    """Protobuf fields 1, 2, and so on. None leaves one out."""

    def varint(value: int) -> bytes:
        value %= 1 << 64
        return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)

    parts = []
    for number, value in enumerate(values, 1):
        if isinstance(value, int):
            parts.append(varint(number << 3) + varint(value))
        elif isinstance(value, float):
            parts.append(varint(number << 3 | 5) + struct.pack("<f", value))
        elif value is not None:
            data = value.encode() if isinstance(value, str) else value
            parts.append(varint(number << 3 | 2) + varint(len(data)) + data)
    return b"".join(parts)


def as_protobuf(roots: list[Node]) -> bytes:
    nodes = [encoded(0, -1, encoded("root node", 7, 0, -1, 0, 0))]
    for number, parent, node in breadth_first(roots):
        call = None
        if node.kernel:
            name, correlation, start, end = node.kernel
            details = encoded(128, 1, 1, 64, 2, 1, 1024, 0, 32, 0, 0, 0, 0, 0, 1.5, 6.0, 0.25)
            work = encoded(name, 4, start, end, 0, 1, 7, correlation, details)
            call = encoded(
                encoded("cudaLaunchKernel", node.start + 99, node.end - 99, PID, PID, correlation, 211), encoded(work)
            )
        nodes.append(
            encoded(number, parent, encoded(node.name, TYPES[node.category], node.start, node.end, PID, PID), call)
        )
    thread = encoded(PID) + b"".join(encoded(None, node) for node in nodes)
    return encoded(
        "1.0.2", 0, thread, encoded("Process Cpu Utilization", "0.500000"), encoded(0, "Synthetic GPU", 1 << 30)
    )


def as_json(roots: list[Node]) -> str:
    def narrow(ns: int) -> float:
        return float(struct.unpack("f", struct.pack("f", ns / 1000))[0])

    def event(name: str, category: str, pid: int, tid: int | str, start: int, end: int, more: str = "") -> str:
        length = narrow(end - start)
        shown = f"{length / 1000:.3f} ms" if length > 1000 else f"{length:.3f} us"
        times = (f"{narrow(time - roots[0].start):.3f} us" for time in (start, end))
        return (
            f'  {{\n    "name": "{name}[{shown}]", "pid": {pid}, "tid": {json.dumps(tid)},\n'
            f'    "ts": {start // 1000}, "dur": {length:.3f},\n    "ph": "X", "cat": "{category}",\n'
            f'    "cname": "thread_state_runnable",\n    "args": {{\n      "start_time": "{next(times)}",\n'
            f'      "end_time": "{next(times)}"{more}\n    }}\n  }},\n  \n'
        )

    events = []
    for *_, node in breadth_first(roots):
        lane = f"{PID}({'C++' if node.category.startswith('Operator') else 'Python'})"
        events.append(event(node.name, node.category, PID, lane, node.start, node.end))
        if node.kernel:
            name, correlation, start, end = node.kernel
            link = f',\n      "correlation id": {correlation}'
            events.append(event("cudaLaunchKernel", "CudaRuntime", PID, lane, node.start + 99, node.end - 99, link))
            events.append(event(name, "Kernel", 0, 7, start, end, link + ',\n      "grid": [64, 2, 1]'))
    return (
        '\n  {\n    "displayTimeUnit": "ms",\n    "schemaVersion": "1.0.2",\n    "span_index": "0",\n'
        '    "deviceProperties": [{"id": 0, "name": "Synthetic GPU", "totalGlobalMem": 1073741824}],\n'
        f'    "traceEvents": [\n  \n{"".join(events)}  {{}}\n  ],\n'
        '  "ExtraInfo": {"Process Cpu Utilization": "0.500000"}\n  }\n'
    )


def write_twins(folder: Path, count: int = 100, operators_per_phase: int = 175) -> tuple[Path, Path]:
    """The defaults give about 90 MB of JSON."""
    roots = steps(count, operators_per_phase)
    text, binary = (folder / f"worker0_time_2023_11_14_22_13_20_000000.paddle_trace.{end}" for end in ("json", "pb"))
    text.write_text(as_json(roots), encoding="ascii")
    binary.write_bytes(as_protobuf(roots))
    return text, binary
