"""Every pair: a job, and a change that is both predicted and really made."""

from functools import partial

from .distributed_jobs import data_parallel, host_data_parallel, pipeline
from .single_jobs import (
    blocking_copy,
    both,
    device_sync,
    event_sync,
    graphs,
    host_work,
    item,
    lagging_sync,
    loop,
    middle_of_queue,
    no_wait,
    output_thread,
    poll,
    spin,
    spin_on,
    stream_sync,
    sync_on,
    two_streams,
    unrelated_thread,
)
from .spec import Job, Pair

PAIRS: dict[str, Pair] = {}


def add(kind: str, name: str, script, whatif: dict, **options) -> None:
    """Options that `Job` has go to it, and the rest to the script."""
    settings = {key: options.pop(key) for key in list(options) if key in Job.__dataclass_fields__}
    PAIRS[name] = Pair(name, kind, Job(partial(script, **options), **settings), whatif)


def scale(pattern: str, factor: float) -> dict:
    return {"scale": {pattern: factor}}


def matmul(factor: float) -> dict:
    return scale("family:matmul", factor)


HALVED = matmul(0.5)
NO_SYNCS, NO_LOADING, NO_STRAGGLERS = ({"without": [each]} for each in ("syncs", "data-loading", "stragglers"))
FAST_EMBEDDING = scale("*indexSelect*", 0.25)
DISPATCH = "deep_ep::intranode_dispatch"
CUDA_MEMCPY = blocking_copy("cudaMemcpy")
HIP_MEMCPY = blocking_copy("hipMemcpyWithStream", "Memcpy DtoH (Device -> Host)")
EVENT_POLL, STREAM_POLL = poll("cudaEventQuery"), poll("cudaStreamQuery")
SHORT_ROUNDS = {"rounds": 3, "count": 2}
# fmt: off

add("sync", "item-matmul-halved", loop, HALVED)
add("sync", "item-removed", loop, NO_SYNCS, **SHORT_ROUNDS, prepare_ms=6, frames=True)
add("sync", "stream-sync-matmul-slower", loop, matmul(1.5), wait=stream_sync, jitter=0, sync_records=True)
add("sync", "device-sync-prepare-faster", loop, scale("prepare_inputs", 0.25), wait=device_sync, prepare_ms=20)
add("sync", "device-sync-removed", loop, NO_SYNCS, wait=device_sync, prepare_ms=35, jitter=0.03)
add("sync", "event-sync-gelu-slower", loop, scale("*Gelu*", 3), wait=event_sync, jitter=0.2)
add("sync", "event-sync-previous-step", lagging_sync, HALVED)
add("sync", "event-sync-previous-step-to-host-bound", lagging_sync, matmul(0.25), prepare_ms=20, sync_records=True)
add("sync", "event-sync-middle-of-queue", middle_of_queue, HALVED, wait=sync_on)

add("copy", "memcpy-matmul-halved", loop, HALVED, wait=CUDA_MEMCPY)
add("copy", "memcpy-removed", loop, NO_SYNCS, wait=CUDA_MEMCPY, **SHORT_ROUNDS, prepare_ms=7)
add("copy", "hip-memcpy-matmul-halved", loop, HALVED, wait=HIP_MEMCPY, **SHORT_ROUNDS, jitter=0)
add("copy", "pageable-copy-matmul-slower", loop, matmul(1.6), wait=blocking_copy("cudaMemcpyAsync"), jitter=0.15)
add("copy", "pageable-upload-faster", loop, scale("Memcpy HtoD*", 0.25),
    wait=blocking_copy("cudaMemcpyAsync", "Memcpy HtoD (Pageable -> Device)", 14), count=4)

add("thread", "future-with-frames", output_thread, HALVED, frames=True)
add("thread", "future-without-frames", output_thread, HALVED)
add("thread", "lock-matmul-slower", output_thread, matmul(1.5), handoff="lock", frames=True, jitter=0)
add("thread", "queue-then-output-work", output_thread, HALVED, handoff="queue", output_ms=6, frames=True)
add("thread", "queue-without-frames", output_thread, matmul(0.3), handoff="queue", jitter=0.2, sync_records=True)
add("thread", "async-scheduling-with-frames", output_thread, HALVED, lag=1, graph=True, frames=True, prepare_ms=10)
add("thread", "async-scheduling-without-frames", output_thread, HALVED, lag=1, sync_first=True)
add("thread", "async-scheduling-to-host-bound", output_thread, matmul(0.25), lag=1, prepare_ms=20, frames=True)
add("thread", "async-scheduling-earlier-work-cut", output_thread, HALVED, lag=1, graph=True, earlier_work=False)

add("poll", "event-poll-tight", loop, HALVED, wait=EVENT_POLL)
add("poll", "event-poll-with-sleeps", loop, HALVED, wait=poll("cudaEventQuery", 1), frames=True)
add("poll", "stream-poll-tight-matmul-slower", loop, matmul(1.5), wait=STREAM_POLL, **SHORT_ROUNDS, jitter=0)
add("poll", "stream-poll-with-sleeps", loop, matmul(0.4), wait=poll("cudaStreamQuery", 2), count=8, jitter=0.15)

add("spin", "spin-in-operator", loop, HALVED, wait=spin(DISPATCH), **SHORT_ROUNDS, prepare_ms=1.5)
add("spin", "spin-in-operator-no-jitter", loop, HALVED, wait=spin(DISPATCH), jitter=0)
add("spin", "spin-in-python", loop, HALVED, wait=spin(None), jitter=0.15)
add("spin", "spin-in-python-matmul-slower", loop, matmul(1.7), wait=spin(None), frames=True, jitter=0.04)
add("spin", "spin-then-host-work", loop, HALVED, wait=both(spin(None), host_work(5)), jitter=0.2)
add("spin", "spin-middle-of-queue-in-operator", middle_of_queue, HALVED, wait=spin_on(DISPATCH))
add("spin", "spin-middle-of-queue-in-python", middle_of_queue, matmul(0.25), wait=spin_on(None), jitter=0.15)

add("queue", "full-queue", loop, HALVED, wait=no_wait, count=8, queue_depth=12)
add("queue", "full-queue-to-host-bound", loop, matmul(0.25), wait=no_wait, count=8, host_ms=1.4, queue_depth=8)
add("queue", "full-queue-of-1024", loop, HALVED, wait=no_wait, count=64, gemm_ms=0.8, host_ms=0, prepare_ms=1,
    warm_steps=14)

add("streams", "side-stream-becomes-the-limit", two_streams, matmul(0.3))
add("streams", "side-stream-slower", two_streams, scale("*flash_fwd*", 2.5), sync_records=True)
add("streams", "side-stream-faster", two_streams, scale("*flash_fwd*", 0.3), side_ms=16, jitter=0)

add("graph", "graphs-matmul-halved", graphs, HALVED)
add("graph", "graphs-to-host-bound", graphs, matmul(0.25), wait=item, between_ms=12, jitter=0.15)
add("graph", "graphs-polled", graphs, HALVED, wait=EVENT_POLL, frames=True)

# The host works for about as long as the device beside it, so faster kernels buy nothing.
add("decoy", "work-in-python-beside-kernels", loop, HALVED, wait=both(host_work(29), item))
add("decoy", "work-in-operator-beside-kernels", loop, HALVED, wait=host_work(29, "aten::sort"), jitter=0.15)
add("decoy", "work-beside-kernels-no-jitter", loop, HALVED, wait=host_work(28.3), jitter=0, frames=True)
add("decoy", "work-beside-a-waiting-thread", unrelated_thread, HALVED)
add("decoy", "work-beside-kernels-made-shorter", loop, scale("detokenize", 0.5), wait=host_work(44, "detokenize"))
add("decoy", "work-with-one-query", loop, HALVED, wait=both(host_work(30), EVENT_POLL), jitter=0.04)

add("bound", "host-bound-matmul-halved", loop, HALVED, wait=no_wait, count=10, gemm_ms=1, host_ms=1.5)
add("bound", "host-bound-operator-halved", loop, scale("aten::mm", 0.5), count=10, gemm_ms=1, host_ms=2, jitter=0)
add("bound", "host-bound-to-device-bound", loop, matmul(4), count=10, gemm_ms=1, host_ms=1.2)
add("bound", "device-bound-never-syncs", loop, HALVED, wait=no_wait, sync_first=True)
add("bound", "device-bound-never-syncs-with-backlog", loop, HALVED, wait=no_wait, prepare_ms=12)
add("bound", "device-bound-host-faster", loop, scale("aten::*", 0.5), host_ms=1, prepare_ms=1)
add("bound", "device-bound-to-host-bound", loop, matmul(0.2), host_ms=1.6, jitter=0.15)

add("loading", "loader-exposed", loop, NO_LOADING, loader_ms=20, frames=True)
add("loading", "loader-partly-hidden", loop, NO_LOADING, wait=no_wait, loader_ms=40, sync_first=True)
add("loading", "loader-hides-faster-matmul", loop, HALVED, wait=no_wait, loader_ms=30, jitter=0.2)
add("loading", "loader-and-matmul", loop, {**NO_LOADING, **HALVED}, wait=CUDA_MEMCPY, loader_ms=15)

add("nccl", "blocking-all-reduce-bandwidth", data_parallel, {"bandwidth": 2}, ranks=2, overlap=False, transfer_ms=8)
add("nccl", "blocking-all-reduce-matmul", data_parallel, HALVED, ranks=4, overlap=False, clock_skew_ms=7)
add("nccl", "overlapped-all-reduce-bandwidth", data_parallel, {"bandwidth": 4}, ranks=2, transfer_ms=11, jitter=0)
add("nccl", "overlapped-all-reduce-slower-link", data_parallel, {"bandwidth": 0.4}, ranks=3, sync_records=True)
add("nccl", "overlapped-all-reduce-exposed", data_parallel, matmul(0.3), ranks=2, transfer_ms=5, clock_skew_ms=-250)
add("nccl", "all-reduce-polled", data_parallel, HALVED, ranks=2, wait=poll("cudaEventQuery", 0.3))

add("straggler", "straggler-on-host", data_parallel, NO_STRAGGLERS, ranks=2, slow_rank=1)
add("straggler", "straggler-loading", data_parallel, NO_STRAGGLERS, ranks=4, slow_rank=2, slow_in="loader",
    clock_skew_ms=30)
add("straggler", "straggler-device", data_parallel, NO_STRAGGLERS, ranks=3, slow_rank=0, slow_in="device",
    overlap=False)
add("straggler", "straggler-loader-removed", data_parallel, NO_LOADING, ranks=2, slow_rank=0, slow_in="loader")
add("straggler", "straggler-is-not-bandwidth", data_parallel, {"bandwidth": 4}, ranks=2, slow_rank=1, transfer_ms=2,
    clock_skew_ms=12)

GLOO = {"backend": "gloo"}
add("gloo", "gloo-bandwidth", host_data_parallel, {"bandwidth": 3}, **GLOO, ranks=2, transfer_ms=12)
add("gloo", "gloo-operator-halved", host_data_parallel, scale("aten::mm", 0.5), **GLOO, ranks=3, transfer_ms=5)
add("gloo", "gloo-straggler", host_data_parallel, NO_STRAGGLERS, **GLOO, ranks=4, slow_rank=3, clock_skew_ms=-9)
add("gloo", "gloo-after-kernels", host_data_parallel, HALVED, **GLOO, ranks=2, on_device=True, frames=True)

add("pipeline", "gpipe-2-first-stage", pipeline, FAST_EMBEDDING, ranks=2, first_ms=8)
add("pipeline", "gpipe-4-first-stage", pipeline, FAST_EMBEDDING, ranks=4, first_ms=8, clock_skew_ms=15)
add("pipeline", "gpipe-2-bandwidth", pipeline, {"bandwidth": 4}, ranks=2, transfer_ms=4, jitter=0)
add("pipeline", "1f1b-2-first-stage", pipeline, FAST_EMBEDDING, ranks=2, schedule="1f1b", first_ms=8,
    buffered_sends=True)
add("pipeline", "1f1b-4-last-stage", pipeline, scale("*s16816gemm*", 0.25), ranks=4, schedule="1f1b", last_ms=7)
add("pipeline", "1f1b-4-matmul-slower", pipeline, matmul(1.5), ranks=4, schedule="1f1b", jitter=0.15,
    sync_records=True, clock_skew_ms=-4)
add("pipeline", "gloo-gpipe-2-first-stage", pipeline, scale("aten::index_select", 0.25), **GLOO, ranks=2, first_ms=8)
add("pipeline", "gloo-1f1b-4-last-stage", pipeline, scale("aten::addmm", 0.25), **GLOO, ranks=4, schedule="1f1b",
    last_ms=7, clock_skew_ms=5)
add("pipeline", "gpipe-in-subgroups", pipeline, FAST_EMBEDDING, ranks=4, subgroups=((0, 2), (1, 3)), first_ms=8)
