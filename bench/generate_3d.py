"""Writes a synthetic job in three dimensions, laid out as Megatron does it, with one slow rank.

    python bench/generate_3d.py FOLDER RANKS

Tensor parallelism varies fastest, then data, then pipeline. The schedule is 1F1B. By default a rank runs over 10,000
kernels a step; `SMALL` is for tests.
"""

import json
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from generate import ALL_REDUCE, BACKWARD_THREAD, ELEMENTWISE, MAIN_THREAD, PID, closing, opening, ranks_text

_SEND_RECEIVE = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"
_ADAM = "void at::native::(anonymous namespace)::multi_tensor_apply_kernel<FusedAdamMathFunctor>()"
_WORK = (  # operator, kernel, and its length beside the mean
    ("aten::mm", "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_cublas", 2.0),
    ("aten::add", ELEMENTWISE.format("CUDAFunctor_add"), 0.2),
    ("aten::mm", "sm90_xmma_gemm_bf16bf16_bf16f32_f32_nt_n_tilesize256x128x64_cublas", 1.5),
    ("aten::gelu", ELEMENTWISE.format("GeluCUDAKernelImpl"), 0.3),
)
_DESCRIPTIONS = {
    "tensor": "TENSOR_MODEL_PARALLEL_GROUP",
    "data": "DATA_PARALLEL_GROUP",
    "pipeline": "PIPELINE_MODEL_PARALLEL_GROUP",
}
_COMPUTE_STREAM, _CALL_NS, _BLOCK_NS = 7, 12_000, 2_000_000


@dataclass(frozen=True)
class Layout:
    data: int
    tensor: int = 8
    pipeline: int = 4
    microbatches: int = 16
    layers: int = 8  # of a stage; each is two blocks, forward and backward
    kernels: int = 19  # of a block, before its all-reduce
    steps: int = 4
    slowdown: float = 1.4  # of the slow rank's kernels
    long_stage: int | None = None  # all of this stage's ranks are slow instead

    @property
    def ranks(self) -> int:
        return self.data * self.tensor * self.pipeline

    @property
    def slow_rank(self) -> int:
        return self.ranks * 5 // 7

    def group(self, dimension: str, rank: int) -> tuple[str, list[int]]:
        """Its name and its ranks."""
        axis = ("pipeline", "data", "tensor").index(dimension)
        grid = np.arange(self.ranks).reshape(self.pipeline, self.data, self.tensor)
        groups = np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis])
        index = int((groups == rank).any(axis=1).argmax())
        return str(1 + axis * self.ranks + index), groups[index].tolist()


SMALL = Layout(data=2, tensor=2, pipeline=2, microbatches=4, layers=1, kernels=2)


class _Stage:
    """The ranks of one pipeline stage, which all run the same program. A time is an array, with one for each."""

    def __init__(self, layout: Layout, index: int, links: dict) -> None:
        self.layout, self.index, self.links = layout, index, links
        width = layout.data * layout.tensor
        self.ranks = index * width + np.arange(width)
        is_slow = self.ranks == layout.slow_rank if layout.long_stage is None else [index == layout.long_stage] * width
        self.speed = np.where(is_slow, layout.slowdown, 1.0)
        self.random = np.random.default_rng(index)
        self.host = self.device = np.zeros(width, np.int64)
        self.thread, self.number, self.sequence = MAIN_THREAD, 0, Counter()
        self.events: list[list] = []  # text before the times, start, end, arguments, dimension or None

    def passes(self) -> Iterator[None]:
        """One step's forward and backward passes. Yields while a message that it needs is not yet sent."""
        count, last = self.layout.microbatches, self.layout.pipeline - 1
        ahead = min(last - self.index, count)
        for way in [1] * ahead + [1, -1] * (count - ahead) + [-1] * ahead:
            if 0 <= self.index - way <= last:
                while not self.links[self.index - way, self.index]:
                    yield
                self._receive(self.index - way)
            for _ in range(2 * self.layout.layers):
                self._forward_block() if way > 0 else self._backward_block()
            if 0 <= self.index + way <= last:
                self._send(self.index + way)

    def end_step(self, number: int, began: np.ndarray) -> None:
        self._all_reduce("data", 2 * _BLOCK_NS, 1 << 27)
        with self._scope("user_annotation", "Optimizer.step#AdamW.step"):
            self._compute("aten::_fused_adamw_", _ADAM, _BLOCK_NS)
        self._call("cudaDeviceSynchronize", until=self.device + 4_000)
        self._add("user_annotation", f"ProfilerStep#{number}", began, self.host)

    def _forward_block(self, scale: int = 1) -> None:
        for place in range(self.layout.kernels):
            operator, kernel, length = _WORK[place % len(_WORK)]
            self._compute(operator, kernel, scale * length * _BLOCK_NS / self.layout.kernels)
        self._all_reduce("tensor", 150_000, 1 << 24)

    def _backward_block(self) -> None:
        self.thread = BACKWARD_THREAD
        with self._scope("cpu_op", "autograd::engine::evaluate_function: MmBackward0"):
            self._forward_block(scale=2)
        self.thread = MAIN_THREAD

    def _compute(self, operator: str, name: str, length: float) -> None:
        kernel = self._launch(operator, name, _COMPUTE_STREAM)
        lengths = length * self.speed * self.random.uniform(0.98, 1.02, len(self.ranks))
        self.device = kernel[2] = kernel[1] + lengths.astype(np.int64)

    def _all_reduce(self, dimension: str, length: int, elements: int) -> None:
        if getattr(self.layout, dimension) == 1:
            return
        self.sequence[dimension] += 1
        args = _message("allreduce", elements) + f', "Seq": {self.sequence[dimension]}'
        with self._scope("cpu_op", "c10d::allreduce_"):
            kernel = self._launch("record_param_comms", ALL_REDUCE, _COMPUTE_STREAM, args, dimension)
        starts = kernel[1].reshape(self.layout.data, self.layout.tensor)
        last = starts.max(axis=int(dimension == "tensor"), keepdims=True)
        self.device = kernel[2] = np.broadcast_to(last + length, starts.shape).ravel()

    def _post(self, operator: str, operation: str, key: str, peer: int, stream: int) -> list:
        args = _message(operation, 1 << 23)
        with self._scope("cpu_op", operator):
            self._call("cudaEventRecord")
            self._call("cudaStreamWaitEvent")
            stream += peer > self.index
            kernel = self._launch("record_param_comms", _SEND_RECEIVE, stream, args, f"pipeline:{key}:{peer}")
            self._call("cudaEventRecord")
        return kernel

    def _send(self, peer: int) -> None:
        self.links[self.index, peer].append(self._post("c10d::send", "send", "Dst Rank", peer, 20))

    def _receive(self, peer: int) -> None:
        """Also times the send, which lasts until it is received."""
        kernel = self._post("c10d::recv_", "recv", "Src Rank", peer, 22)
        sends = self.links[peer, self.index]
        send = sends.popleft()
        send[1] = np.maximum(send[1], self.links.get(("free", peer, self.index), 0) + 1_000)
        self.device = kernel[2] = send[2] = np.maximum(send[1], kernel[1]) + 400_000
        self.links["free", peer, self.index] = self.device
        self._call("cudaStreamWaitEvent")
        self._call("cudaStreamSynchronize", until=self.device + 4_000)

    def _launch(self, operator: str, name: str, stream: int, args: str = "", dimension: str | None = None) -> list:
        """Returns the kernel's event, whose end is yet to be set."""
        self.number += 1
        ids, called = f'"External id": {self.number}, "correlation": {self.number}', self.host
        self.host = called + _CALL_NS + 2_000
        self._add("cpu_op", operator, called, called + _CALL_NS, f'"External id": {self.number}{args}', dimension)
        self._add("cuda_runtime", "cudaLaunchKernel", called + 5_000, called + 9_000, ids)
        start = np.maximum(called + _CALL_NS, self.device + 1_000)
        self._add("kernel", name, start, None, f'{ids}, "device": 0, "stream": {stream}{args}', dimension, (0, stream))
        return self.events[-1]

    def _call(self, name: str, until: np.ndarray | int = 0) -> None:
        self.number += 1
        called, ended = self.host, np.maximum(self.host + 1_500, until)
        self._add("cuda_runtime", name, called, ended, f'"correlation": {self.number}')
        self.host = ended + 500

    @contextmanager
    def _scope(self, category: str, name: str) -> Iterator[None]:
        began, self.host = self.host, self.host + 1_000
        yield
        self._add(category, name, began, self.host)
        self.host = self.host + 500

    def _add(self, category, name, start, end, args="", dimension=None, track=None) -> None:
        pid, tid = track or (PID, self.thread)
        head = f'  {{"ph": "X", "cat": "{category}", "name": "{name}", "pid": {pid}, "tid": {tid}, "ts": '
        self.events.append([head, start, end, args, dimension])


def _message(operation: str, elements: int) -> str:
    fields = {"Collective name": operation, "In msg nelems": elements, "Out msg nelems": elements, "dtype": "BFloat16"}
    return ", " + json.dumps(fields)[1:-1]


def write_job(folder: Path, layout: Layout = SMALL, compressed: bool = False) -> None:
    """One `rankN.pt.trace.json` a rank, or `.json.zst`."""
    links = defaultdict(deque)
    stages = [_Stage(layout, index, links) for index in range(layout.pipeline)]
    for number in range(1, layout.steps + 1):
        began, running = [stage.host for stage in stages], [stage.passes() for stage in stages]
        while running:
            running = [passes for passes in running if next(passes, "ended") is None]
        for stage, start in zip(stages, began, strict=True):
            stage.end_step(number, start)
    folder.mkdir(parents=True, exist_ok=True)
    while stages:
        _write_stage(folder, stages.pop(), compressed)


def _write_stage(folder: Path, stage: _Stage, compressed: bool) -> None:
    heads, starts, ends, args, dimensions = zip(*stage.events, strict=True)
    heads, args, starts, ends = pa.array(heads), pa.array(args), np.stack(starts, axis=1), np.stack(ends, axis=1)
    uses = list(dict.fromkeys(dimensions))
    use = pa.array([uses.index(each) for each in dimensions])
    for place, rank in enumerate(stage.ranks.tolist()):
        zero = 4_203_669_603_000_000 + int(stage.random.integers(0, 2_000_000))  # no two clocks agree
        groups = {each: stage.layout.group(each, rank) for each in _DESCRIPTIONS}
        described = pa.array([_described(groups, *each.split(":")) if each else "" for each in uses]).take(use)
        start, length = _microseconds(zero + starts[place]), _microseconds(ends[place] - starts[place])
        lines = pc.binary_join_element_wise(
            heads, start, ', "dur": ', length, ', "args": {', args, described, "}},\n", ""
        )
        path = folder / f"rank{rank}.pt.trace.json{'.zst' * compressed}"
        with pa.output_stream(path, compression="zstd" if compressed else None) as file:
            file.write(_opening(rank, stage.layout.ranks, groups).encode())
            file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])
            file.write(closing(zero + int(stage.host[place])).encode())


def _microseconds(ns: np.ndarray) -> pa.Array:
    whole, rest = (pa.array(each).cast(pa.string()) for each in divmod(ns, 1000))
    return pc.binary_join_element_wise(whole, pc.ascii_lpad(rest, 3, "0"), ".")


def _described(groups: dict[str, tuple[str, list[int]]], dimension: str, peer_key: str = "", stage: str = "") -> str:
    name, members = groups[dimension]
    fields = {"Group size": len(members), "Process Group Name": name}
    fields |= {"Process Group Description": _DESCRIPTIONS[dimension], "Process Group Ranks": ranks_text(members)}
    fields |= {peer_key: members[int(stage)]} if peer_key else {}  # a rank of the job, and not of the group
    return ", " + json.dumps(fields)[1:-1]


def _opening(rank: int, ranks: int, groups: dict[str, tuple[str, list[int]]]) -> str:
    listed = [{"pg_name": "0", "pg_desc": "default_pg", "pg_size": ranks, "ranks": []}]
    for dimension, (name, members) in groups.items():
        listed.append({"pg_name": name, "pg_desc": _DESCRIPTIONS[dimension], "pg_size": len(members), "ranks": members})
    size = f'"world_size": {ranks}'
    return opening(rank, ranks).replace(size, f'{size}, "pg_count": {len(listed)}, "pg_config": {json.dumps(listed)}')


if __name__ == "__main__":
    write_job(Path(sys.argv[1]), Layout(data=int(sys.argv[2]) // 32), compressed=True)
