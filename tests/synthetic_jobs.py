"""Synthetic GPU jobs. A small simulator runs a program, so the true effect of a change is that of running it again."""

import random
from dataclasses import dataclass, replace
from itertools import pairwise

from support import annotation, kernel, launch, marker, op, write

HALF_GEMM = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_tn"
FLOAT_GEMM = "ampere_sgemm_128x64_nn"
_LATENCY, _GAP = 6, 1
_A100 = [{"id": 0, "name": "NVIDIA A100-SXM4-40GB", "computeMajor": 8, "computeMinor": 0, "numSms": 108}]


@dataclass(frozen=True)
class Program:
    """Times are microseconds. As it stands, it is healthy: the host runs ahead, and the device is never idle."""

    seed: int
    ranks: int = 1
    steps: int = 6
    layers: int = 40
    gemm: str = HALF_GEMM
    kernel_us: float = 300
    dispatch_us: float = 25
    load_us: float = 100
    host_work_us: float = 0
    sync_every: int = 0  # layers
    upload_us: float = 0
    reduce_us: float = 150
    slow_rank: int | None = None
    slow_kernels: float = 1
    slow_rows: float = 1
    slow_load_us: float = 0
    clock_offsets: tuple[int, ...] = (0,) * 8

    def but(self, **changes):
        return replace(self, **changes)


class _Rank:
    def __init__(self, program, rank):
        self.program, self.rank, self.events, self.step_ends = program, rank, [], []
        self.host = self.device = self.calls = 0
        self.is_slow = rank == program.slow_rank

    def jitter(self, length, *place):
        """It depends on the place alone, so two programs that differ elsewhere share it."""
        return round(length * random.Random(f"{self.program.seed} {self.rank} {place}").uniform(0.97, 1.03))

    def call(self, name, length, call="cudaLaunchKernel", **args):
        self.calls += 1
        self.events += [op(name, self.host, length, **args), launch(self.calls, self.host + length - 5, 4, call)]
        self.host += length + 2
        return max(self.host - 3 + _LATENCY, self.device + _GAP)

    def run(self, name, start, length, **more):
        self.events.append(kernel(name, start, length, self.calls, **more))
        self.device = start + length

    def blocking_copy(self, operator, direction, length):
        self.calls += 1
        self.run(
            f"Memcpy {direction}", max(self.host + 2 + _LATENCY, self.device + _GAP), length, category="gpu_memcpy"
        )
        waited = self.device + 4 - self.host
        self.events += [
            op(operator, self.host, waited + 4),
            launch(self.calls, self.host + 2, waited, "cudaMemcpyAsync"),
        ]
        self.host += waited + 6

    def compute(self, step):
        program = self.program
        load = self.jitter(program.load_us + self.is_slow * program.slow_load_us, step)
        if load:
            self.events.append(
                annotation("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", self.host, load)
            )
        self.host += load + 2
        if work := self.jitter(program.host_work_us, step, "work"):
            self.events.append(annotation("augment", self.host, work))
            self.host += work + 2
        if program.upload_us:
            self.blocking_copy("aten::to", "HtoD (Pageable -> Device)", self.jitter(program.upload_us, step, "up"))
        rows = round(1024 * (program.slow_rows if self.is_slow else 1))
        factor = program.slow_kernels * program.slow_rows if self.is_slow else 1
        for layer in range(program.layers):
            length = self.jitter(program.dispatch_us, step, layer)
            start = self.call("aten::mm", length, Input_Dims=[[rows, 512], [512, 512]])
            self.run(program.gemm, start, self.jitter(program.kernel_us * factor, step, layer, "kernel"))
            if program.sync_every and layer % program.sync_every == 0:
                self.blocking_copy("aten::item", "DtoH (Device -> Pageable)", 2)


def _run(program):
    ranks = [_Rank(program, rank) for rank in range(program.ranks)]
    for step in range(program.steps):
        began = [rank.host for rank in ranks]
        for rank in ranks:
            rank.compute(step)
        if len(ranks) > 1:
            starts = [rank.call("c10d::allreduce_", 20) for rank in ranks]
            end = max(starts) + ranks[0].jitter(program.reduce_us, step, "reduce")
            for rank, start in zip(ranks, starts, strict=True):
                rank.run("ncclDevKernel_AllReduce_Sum_f32_RING_LL", start, end - start)
        for rank, start in zip(ranks, began, strict=True):
            rank.events.append(marker(step + 1, start, rank.host - start))
            rank.step_ends.append(max(rank.host, rank.device))
    return ranks


def true_steps_ns(program, first=2):
    """The lengths of rank 0's steps."""
    ends = [0, *_run(program)[0].step_ends][first - 1 :]
    return [1000 * (end - start) for start, end in pairwise(ends)]


def save(program, folder):
    for rank in _run(program):
        events = [each | {"ts": each["ts"] + program.clock_offsets[rank.rank]} for each in rank.events]
        distributed = {"backend": "nccl", "rank": rank.rank, "world_size": program.ranks}
        header = {"distributedInfo": distributed} if program.ranks > 1 else {}
        write(folder / f"rank{rank.rank}.json", events, deviceProperties=_A100, record_shapes=1, **header)
    return folder


def healthy(seed):
    chance = random.Random(seed)
    return Program(
        seed,
        ranks=chance.choice([1, 2, 4]),
        layers=chance.randint(30, 50),
        kernel_us=chance.uniform(200, 500),
        dispatch_us=chance.uniform(15, 35),
    )


def planted(code, seed):
    program, severity = healthy(seed), random.Random(-seed).uniform(1, 2)
    step = program.layers * program.kernel_us
    several = max(program.ranks, 2)
    faults = {
        "input-pipeline": {"load_us": 1.3 * step * severity},
        "host-bound": {"host_work_us": 1.3 * step * severity},
        "host-sync": {"sync_every": 1, "kernel_us": 100, "dispatch_us": 40 * severity},
        "launch-bound": {"kernel_us": 10 / severity, "layers": 150},
        "blocking-copy": {"upload_us": 0.3 * step * severity},
        "low-precision": {"gemm": FLOAT_GEMM},
        "exposed-communication": {"ranks": several, "reduce_us": 0.4 * step * severity},
        "straggler": {"ranks": several, "slow_rank": seed % several, "slow_kernels": 1 + 0.3 * severity},
    }
    return program.but(**faults[code])
