"""Writes a synthetic CUDA training trace in the layout of Kineto's own writer.

    python bench/generate.py OUT.json [--events 1200000] [--seed 0] [--rank 0]

No GPU is involved: names and arguments imitate a transformer, and times come from a seeded model of a host that
launches into two streams. The default is about 300 MB.
"""

import argparse
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PID, MAIN_THREAD, BACKWARD_THREAD = 48211, 48211, 48377
COMPUTE_STREAM, COLLECTIVE_STREAM = 7, 20
LAYERS = 24
ELEMENTWISE = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::{0}<c10::BFloat16>, "
    "std::array<char*, 3ul> >(int, at::native::{0}<c10::BFloat16>, std::array<char*, 3ul>)"
)
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


@dataclass(frozen=True)
class Operator:
    path: tuple[str, ...]  # from the outermost operator to the one that launches
    kernel: str | None
    device_ns: int
    dims: tuple[tuple[int, ...], ...]


def layer_operators(layer: int) -> list[Operator]:
    width = 1024 + 128 * (layer % 6)
    hidden, weight = (8, 512, width), (width, width)
    gemm = f"sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x{64 << layer % 3}x64_warpgroupsize1x1x1_cublas"
    linear = Operator(("aten::linear", "aten::addmm"), gemm, 150_000, (hidden, weight, (width,)))
    view = Operator(("aten::transpose", "aten::as_strided"), None, 0, (hidden, (), ()))
    norm = Operator(
        ("aten::layer_norm", "aten::native_layer_norm"),
        "void at::native::(anonymous namespace)::vectorized_layer_norm_kernel<c10::BFloat16, float>(int, float)",
        21_000,
        (hidden, (), (width,), (width,)),
    )
    attention = Operator(
        ("aten::scaled_dot_product_attention", "aten::_flash_attention_forward"),
        "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64, 128, 128, 4>, false>(Flash_fwd_params)",
        240_000,
        ((8, 16, 512, 64),) * 3,
    )
    add = Operator(("aten::add",), ELEMENTWISE.format("CUDAFunctor_add"), 9_000, (hidden, hidden, ()))
    gelu = Operator(("aten::gelu",), ELEMENTWISE.format("GeluCUDAKernelImpl"), 14_000, (hidden, ()))
    return [norm, linear, view, linear, view, linear, view, attention, linear, add, norm, linear, gelu, linear, add]


def microseconds(ns: int) -> str:
    return f"{ns // 1000}.{ns % 1000:03d}"


def slice_text(category: str, name: str, pid: int, tid: int, start: int, duration: int, args: str) -> str:
    return (
        f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", "pid": {pid}, "tid": {tid},\n'
        f'    "ts": {microseconds(start)}, "dur": {microseconds(duration)},\n'
        f'    "args": {{\n      {args}\n    }}\n  }},\n'
    )


def flow_text(phase: str, category: str, flow: int, pid: int, tid: int, time: int) -> str:
    binding = ', "bp": "e"' if phase == "f" else ""
    return (
        f'  {{\n    "ph": "{phase}", "id": {flow}, "pid": {pid}, "tid": {tid}, "ts": {microseconds(time)},\n'
        f'    "cat": "{category}", "name": "{category}"{binding}\n  }},\n'
    )


class Job:
    """A host clock and two stream clocks. Host and device records are kept apart, as Kineto writes them apart."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.now = 4_203_669_603_000_000
        self.stream_free = dict.fromkeys((COMPUTE_STREAM, COLLECTIVE_STREAM), self.now)
        self.external_id = self.correlation = self.sequence = 0
        self.host: list[str] = []
        self.device: list[str] = []

    def spend(self, ns: int) -> None:
        self.now += int(ns * self.random.uniform(0.7, 1.5))

    def scope(self, category: str, name: str, thread: int, args: str = "") -> Iterator[None]:
        self.external_id += 1
        number, start, slot = self.external_id, self.now, len(self.host)
        self.host.append("")
        self.spend(2_500)
        yield
        self.spend(1_500)
        args = f'"External id": {number},"Record function id": 0, {args}"Ev Idx": {number - 1}'
        self.host[slot] = slice_text(category, name, PID, thread, start, self.now - start, args)
        self.spend(600)

    def launch(self, kernel: str, device_ns: int, thread: int, stream: int = COMPUTE_STREAM) -> None:
        self.correlation += self.random.randint(1, 9)
        ids = f'"External id": {self.external_id}'
        called = self.now
        self.spend(5_000)
        start = max(self.now + 2_000, self.stream_free[stream] + 1_000)
        if stream == COLLECTIVE_STREAM:
            start = max(start, self.stream_free[COMPUTE_STREAM] + 1_000)
        duration = int(device_ns * self.random.uniform(0.97, 1.05))
        self.stream_free[stream] = start + duration
        blocks = device_ns // 100
        geometry = (
            f'{ids}, "queued": 0, "device": 0, "context": 1, "stream": {stream}, "correlation": {self.correlation}, '
            f'"registers per thread": {32 + blocks % 96}, "shared memory": {blocks % 7 * 1024}, '
            f'"blocks per SM": {blocks / 132:.6f}, "warps per SM": {blocks / 33:.6f}, "grid": [{blocks}, 1, 1], '
            f'"block": [128, 1, 1], "est. achieved occupancy %": {min(100, blocks // 20)}'
        )
        call = f'{ids}, "cbid": 211, "correlation": {self.correlation}'
        self.device += [
            slice_text("kernel", kernel, 0, stream, start, duration, geometry),
            flow_text("f", "ac2g", self.correlation, 0, stream, start),
            slice_text("cuda_runtime", "cudaLaunchKernel", PID, thread, called, self.now - called, call),
            flow_text("s", "ac2g", self.correlation, PID, thread, called),
        ]

    def operator(self, operator: Operator, thread: int, level: int = 0, link: str = "") -> None:
        if level == len(operator.path):
            if operator.kernel:
                self.launch(operator.kernel, operator.device_ns, thread)
            return
        types = ["c10::BFloat16" if dims else "Scalar" for dims in operator.dims]
        shapes = f'"Input type": {json.dumps(types)}, "Input Dims": {json.dumps(operator.dims)}, ' if level else ""
        for _ in self.scope("cpu_op", operator.path[level], thread, link + shapes):
            self.operator(operator, thread, level + 1)

    def step(self, number: int) -> None:
        forward: list[tuple[int, Operator]] = []
        for _ in self.scope("user_annotation", f"ProfilerStep#{number}", MAIN_THREAD):
            loader = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
            for _ in self.scope("user_annotation", loader, MAIN_THREAD):
                self.spend(900_000)
            for layer in range(LAYERS):
                for operator in layer_operators(layer):
                    self.sequence += 1
                    forward.append((self.sequence, operator))
                    self.host.append(flow_text("s", "fwdbwd", self.sequence, PID, MAIN_THREAD, self.now))
                    link = f'"Sequence number": {self.sequence}, "Fwd thread id": 0, '
                    self.operator(operator, MAIN_THREAD, link=link)
            for sequence, operator in reversed(forward):
                self.backward(sequence, operator)
            for _ in self.scope("user_annotation", "Optimizer.step#AdamW.step", MAIN_THREAD):
                self.stream_free[COMPUTE_STREAM] = max(self.stream_free.values())
                kernel = "void at::native::(anonymous namespace)::multi_tensor_apply_kernel<FusedAdamMathFunctor>()"
                self.operator(Operator(("aten::_fused_adamw_",), kernel, 1_900_000, ()), MAIN_THREAD)
            self.synchronize()

    def synchronize(self) -> None:
        called, self.now = self.now, max(self.now, *self.stream_free.values()) + 4_000
        self.correlation += 1
        call = f'"cbid": 165, "correlation": {self.correlation}'
        self.device.append(
            slice_text("cuda_runtime", "cudaDeviceSynchronize", PID, MAIN_THREAD, called, self.now - called, call)
        )

    def backward(self, sequence: int, forward: Operator) -> None:
        node = forward.path[-1].removeprefix("aten::").title().replace("_", "") + "Backward0"
        link = f'"Sequence number": {sequence}, "Fwd thread id": 1, '
        for _ in self.scope("cpu_op", f"autograd::engine::evaluate_function: {node}", BACKWARD_THREAD, link):
            self.host.append(flow_text("f", "fwdbwd", sequence, PID, BACKWARD_THREAD, self.now))
            gradient = Operator((node, forward.path[-1]), forward.kernel, 2 * forward.device_ns, forward.dims)
            self.operator(gradient, BACKWARD_THREAD, link=link)
            if sequence % 45 == 1:
                for _ in self.scope("user_annotation", "nccl:all_reduce", BACKWARD_THREAD):
                    self.launch(ALL_REDUCE, 1_400_000, BACKWARD_THREAD, COLLECTIVE_STREAM)


def opening(rank: int = 0, world_size: int = 8) -> str:
    device = {"id": 0, "name": "Synthetic GPU", "totalGlobalMem": 80 << 30, "computeMajor": 9, "numSms": 132}
    return (
        f'\n{{\n  "schemaVersion": 1,\n  "deviceProperties": [{json.dumps(device)}],\n'
        f'  "distributedInfo": {{"backend": "nccl", "rank": {rank}, "world_size": {world_size}}},\n'
        '  "record_shapes": 1,\n  "baseTimeNanoseconds": 1735632360000000000,\n  "traceEvents": [\n'
    )


def ranks_text(members: list[int]) -> str:
    """A group's ranks, cut as PyTorch cuts a long list."""
    return str(members) if len(members) <= 30 else f"{str(members[:29])[:-1]}, ..., {members[-1]}]"


def closing(time: int) -> str:
    return (
        '  {\n    "name": "Record Window End", "ph": "i", "s": "g",\n'
        f'    "pid": "", "tid": "", "ts": {microseconds(time)}\n  }}\n  ],\n'
        '  "traceName": "synthetic",\n  "displayTimeUnit": "ms"\n}\n'
    )


def write_trace(path: Path, events: int = 1_200_000, seed: int = 0, rank: int = 0, world_size: int = 8) -> int:
    """Writes whole steps until there are at least `events` events, and returns how many there are."""
    written = 0
    with path.open("w", encoding="ascii") as file:
        file.write(opening(rank, world_size))
        # The same job is run twice, so that neither run of records has to be held in memory.
        for side in ("host", "device"):
            job, made, number = Job(seed), 0, 0
            while made < events:
                job.step(number := number + 1)
                made += len(job.host) + len(job.device)
                file.writelines(getattr(job, side))
                job.host, job.device = [], []
            written = made
        file.write(closing(job.now))
    return written + 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--events", type=int, default=1_200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rank", type=int, default=0)
    options = parser.parse_args()
    count = write_trace(options.output, options.events, options.seed, options.rank)
    print(f"{options.output}: {count:,} events, {options.output.stat().st_size / 1e6:,.0f} MB")
