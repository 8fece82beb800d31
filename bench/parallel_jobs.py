"""Records real parallel jobs on the CPU and Gloo, into OUT/RECORDER/SCHEME.

Sleeps inside custom operators stand in for heavy compute, so that four ranks can share two cores. A block's forward
takes --forward-ms for 4 samples, and its backward twice that.

    python bench/parallel_jobs.py /tmp/par ddp 1f1b --recorders plain ours --long-stage 3
"""

import argparse
import datetime
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import stepscope

WIDTH, TOKENS, SAMPLES = 64, 8, 4
RECORDERS = ("plain", "shapes", "ours")  # torch's profiler without and with shapes, and stepscope's
SCHEDULES = {
    "gpipe": (pipelining.ScheduleGPipe, 1),
    "1f1b": (pipelining.Schedule1F1B, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
    "1f1b_dp": (pipelining.Schedule1F1B, 1),
}
SCHEMES = ("ddp", "fsdp2", "hsdp", "tp", "fsdp2_tp", *SCHEDULES, "a2a", "a2a_skewed")

Step = Callable[[], object]


def _sleep(values: torch.Tensor, seconds: float) -> torch.Tensor:
    time.sleep(seconds)
    return values.clone()


compute = torch.library.custom_op("bench::compute", _sleep, mutates_args=())
compute_backward = torch.library.custom_op("bench::compute_backward", _sleep, mutates_args=())
compute.register_autograd(
    lambda ctx, gradient: (compute_backward(gradient, 2 * ctx.seconds), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "seconds", inputs[1]),
)


class Block(nn.Module):
    """`replica` seeds the lengths of uneven sequences, so that every stage sees the same ones."""

    def __init__(self, options: argparse.Namespace, share: float = 1.0, replica: int = 0) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        slowdown = options.factor if dist.get_rank() == options.slow_rank else 1
        self.seconds_per_sample = options.forward_ms / 1e3 / SAMPLES * share * slowdown
        self.lengths = random.Random(replica) if options.uneven else None

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        length = self.lengths.choice((0.4, 0.6, 1.0, 2.0)) if self.lengths else 1.0
        work = compute(self.up(values), self.seconds_per_sample * len(values) * length)
        return values + self.down(work)


def _mesh(options: argparse.Namespace, *names: str) -> DeviceMesh:
    shape = (options.ranks,) if len(names) == 1 else (2, options.ranks // 2)
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def _sharded(network: nn.Sequential, mesh: DeviceMesh) -> nn.Module:
    for block in network:
        fully_shard(block, mesh=mesh)
    return fully_shard(network, mesh=mesh)


def _split(network: nn.Sequential, mesh: DeviceMesh) -> nn.Sequential:
    for block in network:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return network


def layered(scheme: str, options: argparse.Namespace) -> Step:
    """Two blocks, under data or tensor parallelism or both."""
    replica = {"tp": 0, "fsdp2_tp": dist.get_rank() // max(options.ranks // 2, 1)}.get(scheme, dist.get_rank())
    blocks = nn.Sequential(Block(options, replica=replica), Block(options, replica=replica))
    network: nn.Module
    if scheme == "ddp":
        network = nn.parallel.DistributedDataParallel(blocks, bucket_cap_mb=0.1)
    elif scheme == "fsdp2":
        network = _sharded(blocks, _mesh(options, "dp_shard"))
    elif scheme == "hsdp":
        network = _sharded(blocks, _mesh(options, "dp_replicate", "dp_shard"))
    elif scheme == "tp":
        network = _split(blocks, _mesh(options, "tp"))
    else:
        mesh = _mesh(options, "dp", "tp")
        network = _sharded(_split(blocks, mesh["tp"]), mesh["dp"])
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-6)
    batch = torch.randn(SAMPLES, TOKENS, WIDTH)

    def step() -> None:
        network(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def pipeline(scheme: str, options: argparse.Namespace) -> Step:
    """One block per rank, in chunks if interleaved. With DP there are two stages, each under FSDP2."""
    schedule, chunks = SCHEDULES[scheme]
    mesh = _mesh(options, "pp", "dp") if scheme == "1f1b_dp" else _mesh(options, "pp")
    group = mesh["pp"].get_group()
    place, count = group.rank(), group.size()
    replica = mesh["dp"].get_local_rank() if mesh.ndim > 1 else 0
    stages = []
    for index in range(place, count * chunks, count):
        share = options.factor if index == options.long_stage else 1.0
        block = nn.Sequential(Block(options, share / chunks, replica))
        module = _sharded(block, mesh["dp"]) if mesh.ndim > 1 else block
        stages.append(pipelining.PipelineStage(module, index, count * chunks, torch.device("cpu"), group=group))
    runner = schedule(stages if chunks > 1 else stages[0], options.microbatches, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD([each for stage in stages for each in stage.submod.parameters()], lr=1e-6)
    batch = torch.randn(options.batch, TOKENS, WIDTH)

    def step() -> None:
        runner.step(*[batch] * (place == 0), target=batch if place == count - 1 else None)
        optimizer.step()
        optimizer.zero_grad()

    return step


def experts(scheme: str, options: argparse.Namespace) -> Step:
    """One expert per rank. If skewed, the last receives --factor times the rows of each other one."""
    group, ranks = _mesh(options, "ep").get_group(), options.ranks
    sent = [TOKENS] * (ranks - 1) + [round(TOKENS * (options.factor if scheme == "a2a_skewed" else 1))]
    received = [sent[group.rank()]] * ranks
    router, expert = nn.Linear(WIDTH, WIDTH), Block(options, SAMPLES / (TOKENS * ranks))
    optimizer = torch.optim.SGD([*router.parameters(), *expert.parameters()], lr=1e-6)
    batch = torch.randn(sum(sent), WIDTH)

    def step() -> None:
        rows = wait_tensor(all_to_all_single_autograd(router(batch), received, sent, group))
        all_to_all_single_autograd(expert(rows), sent, received, group).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _profiler(recorder: str, folder: Path, steps: int):
    cycle = {"wait": 0, "warmup": 1, "active": steps, "repeat": 1}
    if recorder == "ours":
        return stepscope.profile(folder, **cycle, worker_name=f"rank{dist.get_rank()}")
    return torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU],
        record_shapes=recorder == "shapes",
        schedule=torch.profiler.schedule(**cycle),
        on_trace_ready=lambda done: done.export_chrome_trace(str(folder / f"rank{dist.get_rank()}.json")),
    )


def _run_rank(rank: int, store: str, scheme: str, options: argparse.Namespace) -> None:
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, options.ranks, rank)
    torch.manual_seed(0)
    step = (pipeline if scheme in SCHEDULES else experts if scheme.startswith("a2a") else layered)(scheme, options)
    step()
    for recorder in options.recorders:
        folder = options.out / recorder / f"{scheme}{options.suffix}"
        folder.mkdir(parents=True, exist_ok=True)
        with _profiler(recorder, folder, options.steps) as profiler:
            dist.barrier()  # profilers take unequal times to start
            for _ in range(options.steps + 1):
                step()
                profiler.step()
        dist.barrier()
    os._exit(0)  # Gloo's teardown may wait for ranks that have gone


def fork_ranks(count: int, run_rank: Callable[..., None], *arguments: object) -> bool:
    """Calls `run_rank(rank, store, *arguments)` in a fork for each rank. Returns whether all of them succeeded."""
    with tempfile.TemporaryDirectory() as scratch:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, f"{scratch}/store", *arguments)) for rank in range(count)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    return not any(process.exitcode for process in ranks)


def record(scheme: str, options: argparse.Namespace) -> bool:
    """Runs the scheme in fresh processes, so that it has only its own groups. Forking spares them the imports."""
    return fork_ranks(options.ranks, _run_rank, scheme, options)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("schemes", nargs="*", default=SCHEMES, help=f"of {', '.join(SCHEMES)}; all by default")
    parser.add_argument("--recorders", nargs="+", choices=RECORDERS, default=RECORDERS)
    parser.add_argument("--suffix", default="", help="added to each folder's name")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--forward-ms", type=float, default=40)
    parser.add_argument("--batch", type=int, default=16, help="samples in a pipeline's step")
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--long-stage", type=int, help="this stage takes --factor times as long")
    parser.add_argument("--slow-rank", type=int, help="this rank takes --factor times as long")
    parser.add_argument("--factor", type=float, default=2)
    parser.add_argument("--uneven", action="store_true", help="sequence lengths differ by microbatch and replica")
    options = parser.parse_args(arguments)
    if unknown := set(options.schemes) - set(SCHEMES):
        parser.error(f"unknown schemes: {', '.join(sorted(unknown))}")
    return options


def main(arguments: list[str] | None = None) -> int:
    import torch._dynamo
    import torch._inductor.config  # noqa: F401  the profiler imports these in every rank otherwise

    options, failures = parse(arguments), 0
    for scheme in options.schemes:
        start, succeeded = time.monotonic(), record(scheme, options)
        failures += not succeeded
        print(f"{scheme}: {'recorded' if succeeded else 'failed'} in {time.monotonic() - start:.0f} s", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
