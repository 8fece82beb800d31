"""Records real NCCL jobs before and after a change, with all ranks on one CUDA device.

NCCL refuses two ranks on a device unless each claims a host of its own, and then talks over loopback. Ranks take turns
on the device, so their work is a timed wait on the host.
"""

import argparse
import datetime
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from cuda_recording import record, save_facts, save_trace
from torch.profiler import record_function

STEPS, MICROBATCHES, STAGE_MS = 6, 3, 15


def work(name: str, milliseconds: float) -> None:
    with record_function(name):
        time.sleep(milliseconds / 1e3)


def pipeline(slow_ms: float, *, batched: bool = False, size: int = 1024, chains: int = 1) -> Callable[[], None]:
    """Microbatches go down each chain of ranks, whose first stage is slow, and then one message comes back up."""
    rank, world = dist.get_rank(), dist.get_world_size()
    groups = [dist.new_group(range(first, world, chains)) for first in range(chains)] if chains > 1 else [None]
    values, group = torch.ones(size, device="cuda"), groups[rank % chains]
    above, below = rank - chains, rank + chains

    def exchange(operation: Callable, peer: int) -> None:
        if 0 <= peer < world:
            batch = [dist.P2POp(operation, values, peer, group)]
            for request in dist.batch_isend_irecv(batch) if batched else [operation(values, peer, group)]:
                request.wait()
            torch.cuda.synchronize()

    def step() -> None:
        for _ in range(MICROBATCHES):
            exchange(dist.irecv, above)
            work(*(("first_stage", slow_ms) if above < 0 else ("later_stage", STAGE_MS)))
            exchange(dist.isend, below)
        exchange(dist.irecv, below)
        exchange(dist.isend, above)

    return step


def straggler(slow_ms: float, *, backend: str = "nccl") -> Callable[[], None]:
    values, group = torch.ones(1024, device="cuda"), dist.new_group(backend=backend)

    def step() -> None:
        work("common", 2 * STAGE_MS)
        if dist.get_rank() == 1 and slow_ms:
            work("augment", slow_ms)
        dist.all_reduce(values, group=group)
        values[0].item()

    return step


class Pair(NamedTuple):
    name: str
    ranks: int
    job: Callable[[float], Callable[[], None]]
    slow_ms: dict[str, float]
    whatif: dict


HALVED = {"before": 60, "after": 30}, {"scale": {"first_stage": 0.5}}
FIXED = {"before": 40, "after": 0}, {"without": ["stragglers"]}
PAIRS = [
    Pair("nccl-pipeline", 2, pipeline, *HALVED),
    Pair("nccl-pipeline-large", 2, partial(pipeline, size=4 << 20), *HALVED),
    Pair("nccl-straggler", 2, straggler, *FIXED),
    Pair("gloo-straggler-on-cuda", 2, partial(straggler, backend="gloo"), *FIXED),
    Pair("nccl-pipeline-batched", 3, partial(pipeline, batched=True), *HALVED),
    Pair("nccl-pipeline-subgroups", 4, partial(pipeline, chains=2), *HALVED),
]


def run_rank(rank: int, ranks: int, folder: Path, scratch: Path) -> None:
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    timeout = datetime.timedelta(seconds=40)
    dist.init_process_group("nccl", f"file://{scratch}/store", timeout, world_size=ranks, rank=rank)
    dist.all_reduce(torch.ones(1, device="cuda"))
    for pair in (pair for pair in PAIRS if pair.ranks == ranks):
        runs = {
            side: record(pair.job(ms), STEPS, scratch=scratch / f"{rank}.json") for side, ms in pair.slow_ms.items()
        }
        save_trace(folder / pair.name, runs["before"][0], rank)
        if rank == 0:
            save_facts(folder / pair.name, "cuda-ranks", pair.whatif, {side: run[1] for side, run in runs.items()})
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for ranks in sorted({pair.ranks for pair in PAIRS}):
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.spawn(run_rank, (ranks, folder, Path(scratch)), nprocs=ranks)
