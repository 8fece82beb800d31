"""Real torch jobs on the CPU and Gloo. Each sets itself up and returns its step.

Most of their work is sleeps inside custom operators, so that ranks can share cores. Durations are in seconds.
"""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from training import MODELS, loader_of

WIDTH, MICROBATCHES, BACKWARD_S = 64, 4, 0.004

Step = Callable[[], object]


def _sleep(values: torch.Tensor, seconds: float) -> torch.Tensor:
    time.sleep(seconds)
    return values.clone()


def _operator(name: str):
    """One that sleeps. Its gradient sleeps for BACKWARD_S in `bench::backward`."""
    operator = torch.library.custom_op(f"bench::{name}", _sleep, mutates_args=())
    operator.register_fake(lambda values, seconds: torch.empty_like(values))
    operator.register_autograd(lambda context, gradient: (backward(gradient, BACKWARD_S), None))
    return operator


slow, side, backward = map(_operator, ("slow", "side", "backward"))


def train(model: str = "cnn", loader: float = 0, host: float = 0, slow_s: float = 0.04, side_s: float = 0) -> Step:
    """A real training step, under DDP if there are several ranks, with waits added."""
    scale = 0.5 if model == "cnn" else 0.05
    network = MODELS[model][0]()
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-3)
    if dist.is_initialized():
        network = nn.parallel.DistributedDataParallel(network, forward_sync_buffers=False)
    batches = iter(loader_of(model, scale, lambda: time.sleep(loader)))

    def step() -> None:
        inputs, labels = next(batches)
        if host:
            time.sleep(host)
        if slow_s:
            inputs = slow(inputs, slow_s)
        if side_s:
            inputs = side(inputs, side_s)
        nn.functional.cross_entropy(network(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def async_all_reduce(slow_s: float) -> Step:
    """Start an all-reduce, work beside it, and wait."""
    values, gradients = torch.zeros(WIDTH), torch.zeros(100_000)

    def step() -> None:
        if slow_s:
            slow(values, slow_s)
        side(values, 0.01)
        work = dist.all_reduce(gradients, async_op=True)
        side(values, 0.02)
        work.wait()
        backward(values, 0.01)

    return step


def manual_pipeline(slow_s: float, subgroups: tuple[list[int], ...] = ()) -> Step:
    """All microbatches forward and then backward, over blocking sends and receives."""
    rank, group, members = dist.get_rank(), None, list(range(dist.get_world_size()))
    for ranks in subgroups:
        created = dist.new_group(ranks)
        if rank in ranks:
            group, members = created, ranks
    previous, _, following = [None, *members, None][members.index(rank) :][:3]
    values = torch.zeros(8, WIDTH)

    def run(source: int | None, destination: int | None, work: Step) -> None:
        for _ in range(MICROBATCHES):
            if source is not None:
                dist.recv(values, source, group)
            work()
            if destination is not None:
                dist.send(values, destination, group)

    def step() -> None:
        run(previous, following, lambda: slow(values, slow_s) if slow_s else side(values, 0.004))
        run(following, previous, lambda: backward(values, BACKWARD_S))

    return step


class Stage(nn.Module):
    def __init__(self, slow_s: float) -> None:
        super().__init__()
        self.linear, self.slow_s = nn.Linear(WIDTH, WIDTH), slow_s

    def forward(self, values):
        values = self.linear(values)
        return slow(values, self.slow_s) if self.slow_s else side(values, 0.004)


def scheduled_pipeline(schedule: str, slow_s: float) -> Step:
    """One stage per rank, under a schedule of `torch.distributed.pipelining`."""
    from torch.distributed import pipelining  # slow to import, and most jobs do not need it

    rank, ranks = dist.get_rank(), dist.get_world_size()
    stage = pipelining.PipelineStage(Stage(slow_s), rank, ranks, torch.device("cpu"))
    runner = getattr(pipelining, schedule)(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)
    batch = torch.randn(2 * MICROBATCHES, WIDTH)
    if rank == 0:
        return lambda: runner.step(batch)
    return lambda: runner.step(target=batch if rank == ranks - 1 else None)
