"""Scripts for several ranks. Durations are in milliseconds."""

from .gloo import Gloo
from .host import Host
from .kernels import ADAM, EMBEDDING, GEMM, GEMM_BACKWARD, LOGITS
from .nccl import Nccl
from .single_jobs import Wait, item, layers

BUCKETS = 3


def data_parallel(
    host: Host,
    overlap: bool = True,
    transfer_ms: float = 4,
    slow_rank: int = -1,
    slow_in: str = "host",
    wait: Wait = item,
) -> None:
    """Reduce each bucket of gradients on NCCL, beside the rest of backward if `overlap`."""
    group = Nccl(host)
    for _ in host.steps():
        slow = slow_in if host.straggles(slow_rank) else None
        host.load_batch(22 if slow == "loader" else 2)
        if slow == "host":
            host.work_in("log_metrics", 20)
        slowdown = 1.8 if slow == "device" else 1
        layers(host, 2, 4 * slowdown)
        pending = []
        for _ in range(BUCKETS):
            with host.scope("autograd::engine::evaluate_function: MmBackward0"):
                host.run(GEMM_BACKWARD, 6 * slowdown)
                pending.append(group.all_reduce(transfer_ms))
                if not overlap:
                    group.wait(pending.pop())
        for work in pending:
            group.wait(work)
        with host.scope("Optimizer.step#Adam.step"):
            host.run(ADAM, 2)
        wait(host)


def host_data_parallel(host: Host, transfer_ms: float = 4, slow_rank: int = -1, on_device: bool = False) -> None:
    """Reduce each bucket on Gloo's thread while backward goes on. Gradients made on the device are copied out first."""
    group = Gloo(host)
    for _ in host.steps():
        if host.straggles(slow_rank):
            host.work(25)
        host.work_in("aten::linear", 8)
        pending = []
        for _ in range(BUCKETS):
            with host.scope("autograd::engine::evaluate_function: MmBackward0"):
                if on_device:
                    host.run(GEMM_BACKWARD, 7)
                    host.copy("cudaMemcpyAsync", "Memcpy DtoH (Device -> Pageable)", 0.5)
                else:
                    host.work_in("aten::mm", 7)
                pending.append(group.all_reduce(transfer_ms))
        for work in pending:
            group.wait(work)
        with host.scope("Optimizer.step#SGD.step"):
            host.work_in("aten::add_", 3)


def pipeline(
    host: Host,
    schedule: str = "gpipe",
    first_ms: float = 0,
    last_ms: float = 0,
    stage_ms: float = 1.5,
    transfer_ms: float = 0.4,
    buffered_sends: bool = False,
    microbatches: int = 4,
) -> None:
    """The first stage's forward has an extra `first_ms` of embedding, and the last's `last_ms` of logits.

    On NCCL the stages run kernels. On Gloo they work on the host, in operators of the same names.
    """
    on_device = host.job.backend == "nccl"
    group = Nccl(host, buffered_sends) if on_device else Gloo(host)
    compute = host.run if on_device else lambda kernel, ms: host.work_in(kernel.operator, ms)
    stage, stages = group.rank, group.size
    forward = [(EMBEDDING, first_ms * (stage == 0)), (GEMM, stage_ms), (LOGITS, last_ms * (stage == stages - 1))]
    passes = {"F": (forward, stage - 1, stage + 1), "B": ([(GEMM_BACKWARD, 2 * stage_ms)], stage + 1, stage - 1)}
    ahead = microbatches if schedule == "gpipe" else min(stages - 1 - stage, microbatches)
    order = "F" * ahead + "FB" * (microbatches - ahead) + "B" * ahead
    for _ in host.steps():
        sends = []
        for kernels, source, destination in (passes[action] for action in order):
            if 0 <= source < stages:
                group.wait(group.recv(source, transfer_ms))
            for kernel, ms in kernels:
                if ms:
                    compute(kernel, ms)
            if 0 <= destination < stages:
                sends.append(group.send(destination, transfer_ms))
        for work in sends:
            group.wait(work)
        with host.scope("Optimizer.step#Adam.step"):
            compute(ADAM, 1)
        if on_device:
            host.item()
