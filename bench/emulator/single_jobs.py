"""Scripts for one rank. Durations are in milliseconds."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from . import clock
from .device import COMPUTE, SIDE
from .host import TO_PINNED, Host
from .kernels import ADAM, ATTENTION, GELU, GEMM, LOGITS, NOTIFY
from .runtime import Event

LOCK_WAIT = "threading.py(323): wait", "<built-in method acquire of _thread.lock object at 0x7f3a5c0b6100>"
SPIN_MS = 0.03  # a spin sleeps this long between looks, to leave the core to others

Wait = Callable[[Host], None]


def layers(host: Host, count: int = 6, gemm_ms: float = 4, host_ms: float = 0.1) -> None:
    with host.trace.frame("model.py(58): forward"):
        for _ in range(count):
            host.run(GEMM, gemm_ms, host_ms=host_ms)
            host.run(GELU, gemm_ms / 4, host_ms=host_ms)


# Ways to end a batch of launches. Most wait for the device.


def no_wait(host: Host) -> None:
    pass


def item(host: Host) -> None:
    host.item()


def stream_sync(host: Host) -> None:
    if host.syncs:
        host.cuda.stream_synchronize()


def device_sync(host: Host) -> None:
    if host.syncs:
        host.cuda.device_synchronize()


def event_sync(host: Host) -> None:
    event = host.cuda.record_event()
    if host.syncs:
        host.cuda.event_synchronize(event)


def blocking_copy(call: str, name: str = "Memcpy DtoH (Device -> Pageable)", ms: float = 1) -> Wait:
    return lambda host: host.copy(call, name, ms)


def poll(call: str, sleep_ms: float = SPIN_MS) -> Wait:
    def wait(host: Host) -> None:
        event = host.cuda.record_event() if call == "cudaEventQuery" else host.cuda.tail(COMPUTE)
        with host.trace.frame("engine.py(131): collect"):
            while not host.cuda.query(call, event):
                with host.trace.frame(*(["<built-in function sleep>"] if sleep_ms > SPIN_MS else [])):
                    clock.sleep_ms(sleep_ms)

    return wait


def spin_until(host: Host, event: Event, operator: str | None) -> None:
    with host.scope(operator) if operator else host.trace.frame("buffer.py(212): dispatch"):
        while not host.cuda.is_complete(event):
            clock.sleep_ms(SPIN_MS)


def spin(operator: str | None) -> Wait:
    return lambda host: spin_until(host, host.run(NOTIFY, 0.2), operator)


def host_work(ms: float, name: str | None = None) -> Wait:
    """A decoy: where a wait could stand, the host really works."""

    def work(host: Host) -> None:
        with host.scope(name) if name else host.trace.frame("metrics.py(17): update"):
            host.work(ms)

    return work


def both(first: Wait, second: Wait) -> Wait:
    return lambda host: (first(host), second(host))


def loop(
    host: Host,
    wait: Wait = item,
    rounds: int = 1,
    count: int = 6,
    gemm_ms: float = 4,
    host_ms: float = 0.1,
    prepare_ms: float = 4,
    loader_ms: float = 0,
) -> None:
    """Load a batch; then, `rounds` times, prepare on the host, launch `count` layers and wait."""
    for _ in host.steps():
        if loader_ms:
            host.load_batch(loader_ms)
            host.copy("cudaMemcpyAsync", "Memcpy HtoD (Pinned -> Device)", 0.5, blocking=False)
        for _ in range(rounds):
            host.work_in("prepare_inputs", prepare_ms)
            layers(host, count, gemm_ms, host_ms)
            wait(host)


def lagging_sync(host: Host, prepare_ms: float = 12) -> None:
    """Wait for the previous step's work, so that one step is always queued."""
    previous = None
    for _ in host.steps():
        host.work_in("prepare_inputs", prepare_ms)
        layers(host)
        current = host.cuda.record_event()
        if previous:
            host.cuda.event_synchronize(previous)
        previous = current


def middle_of_queue(host: Host, wait: Callable[[Host, Event], None], after_ms: float = 18) -> None:
    """Wait for a kernel that has others queued behind it, then work on the host beside those."""
    for _ in host.steps():
        host.work_in("prepare_inputs", 2)
        layers(host, 4)
        host.run(NOTIFY, 0.2)
        flagged = host.cuda.record_event() if wait is sync_on else host.cuda.tail(COMPUTE)
        for _ in range(3):
            host.run(ATTENTION, 4)
        wait(host, flagged)
        host.work_in("plan_experts", after_ms)
        host.run(ADAM, 2)
        host.item()


def sync_on(host: Host, event: Event) -> None:
    host.cuda.event_synchronize(event)


def spin_on(operator: str | None) -> Callable[[Host, Event], None]:
    return lambda host, event: spin_until(host, event, operator)


def output_thread(
    host: Host, handoff: str = "future", lag: int = 0, prepare_ms: float = 4, output_ms: float = 0, graph: bool = False
) -> None:
    """Another thread sits in cudaEventSynchronize, and this one waits for it. With `lag`, for an earlier step's."""

    def get_output(event: Event, work_ms: float, deliver: Callable[[], None]) -> None:
        with host.trace.frame("concurrent/futures/thread.py(53): run", "runner.py(244): get_output"):
            with host.trace.frame("torch/cuda/streams.py(231): synchronize"):
                host.cuda.event_synchronize(event)
            with host.trace.frame("runner.py(260): parse_output"):
                clock.sleep_ms(work_ms)
            deliver()

    pending = []
    with ThreadPoolExecutor(1) as pool:
        for _ in host.steps():
            host.work_in("prepare_inputs", prepare_ms)
            (replay_graph if graph else layers)(host)
            host.run(LOGITS, 3)
            host.cuda.stream_wait_event(SIDE, host.cuda.record_event())
            host.copy("cudaMemcpyAsync", TO_PINNED, 0.02, blocking=False, stream=SIDE)
            deliver, *receiver = _handoff(handoff)
            pool.submit(get_output, host.cuda.record_event(SIDE), host.vary(output_ms, "output"), deliver)
            pending.append(receiver)
            if len(pending) > lag:
                receive, frames = pending.pop(0)
                with host.trace.frame(*frames):
                    receive()
                host.work_in("update_from_output", 1)


def _handoff(kind: str) -> tuple[Callable, Callable, tuple[str, ...]]:
    """How one thread delivers, how the other receives, and the frames in which it blocks."""
    if kind == "future":
        future = Future()
        return lambda: future.set_result(None), future.result, ("concurrent/futures/_base.py(428): result", *LOCK_WAIT)
    if kind == "queue":
        outputs = queue.Queue()
        return lambda: outputs.put(None), outputs.get, ("queue.py(171): get", *LOCK_WAIT)
    lock = threading.Lock()
    lock.acquire()
    return lock.release, lock.acquire, LOCK_WAIT[1:]


def unrelated_thread(host: Host, work_ms: float = 29) -> None:
    """A decoy: another thread waits for the device while this one really works, for about as long."""
    with ThreadPoolExecutor(1) as pool:
        for _ in host.steps():
            host.work_in("prepare_inputs", 4)
            layers(host)
            pool.submit(host.cuda.event_synchronize, host.cuda.record_event())
            host_work(work_ms)(host)


def replay_graph(host: Host, count: int = 6, gemm_ms: float = 4) -> None:
    kernels = [(GEMM, gemm_ms), (GELU, gemm_ms / 4)] * count
    with host.trace.frame("torch/cuda/graphs.py(139): replay"):
        host.cuda.launch_graph([(kernel.name, host.kernel_ms(kernel, ms)) for kernel, ms in kernels])


def graphs(host: Host, wait: Wait = stream_sync, between_ms: float = 3) -> None:
    for _ in host.steps():
        for _ in range(2):
            host.work_in("prepare_inputs", between_ms)
            replay_graph(host, 4)
        wait(host)


def two_streams(host: Host, side_ms: float = 6) -> None:
    """Three times, fork attention to a side stream beside two matmuls, and join."""
    cuda = host.cuda
    for _ in host.steps():
        host.work_in("prepare_inputs", 2)
        for _ in range(3):
            host.run(GELU, 1)
            cuda.stream_wait_event(SIDE, cuda.record_event())
            host.run(ATTENTION, side_ms, SIDE)
            joined = cuda.record_event(SIDE)
            host.run(GEMM, 5)
            host.run(GEMM, 5)
            cuda.stream_wait_event(COMPUTE, joined)
        host.run(ADAM, 2)
        host.item()
