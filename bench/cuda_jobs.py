"""Real jobs on one CUDA device, one for each way in which a host waits or works. Each returns its step function."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch.profiler import record_function
from torch.utils.data import DataLoader, Dataset

Step = Callable[[], object]
WIDTH = 8192


@dataclass(frozen=True)
class Settings:
    """What a change may alter."""

    rows: int = 8192  # of each matrix product, whose time is nearly proportional to it
    host_ms: float = 4
    loader_ms: float = 0
    syncs: bool = True


def host_work(milliseconds: float, name: str = "prepare") -> None:
    with record_function(name):
        busy(milliseconds)


def busy(milliseconds: float) -> None:
    until = time.perf_counter() + milliseconds / 1e3
    while time.perf_counter() < until:
        sum(range(2000))


def products(settings: Settings, count: int = 12) -> Callable[[], torch.Tensor]:
    left = torch.randn(settings.rows, WIDTH, device="cuda", dtype=torch.bfloat16)
    right = torch.randn(WIDTH, WIDTH, device="cuda", dtype=torch.bfloat16)

    def launch() -> torch.Tensor:
        for _ in range(count):
            result = (left @ right)[:64].relu()
        return result

    return launch


def recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event()
    event.record()
    return event


def waiting_with(wait: Callable[[torch.Tensor], object]) -> Callable[[Settings], Step]:
    """A job that works on the host, launches its kernels, and then waits in the given way."""

    def job(settings: Settings) -> Step:
        launch = products(settings)

        def step() -> None:
            host_work(settings.host_ms)
            result = launch()
            if settings.syncs:
                wait(result)

        return step

    return job


def poll(is_done: Callable[[], bool], pause: float) -> None:
    while not is_done():
        if pause:
            time.sleep(pause)
        else:
            busy(0.02)


def upload(settings: Settings) -> Step:
    launch, batch = products(settings), torch.randn(1024, 1024)

    def step() -> None:
        batch.cuda()
        host_work(settings.host_ms)
        launch()

    return step


def through_a_future(lag: int) -> Callable[[Settings], Step]:
    """Another thread waits for the device, `lag` steps behind, and the launching thread waits for that one."""

    def job(settings: Settings) -> Step:
        launch, pool, pending = products(settings), ThreadPoolExecutor(1), deque()

        def step() -> None:
            host_work(settings.host_ms)
            launch()
            pending.append(pool.submit(recorded_event().synchronize))
            if len(pending) > lag:
                pending.popleft().result()

        return step

    return job


def through_a_polling_thread(settings: Settings) -> Step:
    launch, events, done = products(settings), queue.Queue(), threading.Semaphore(0)

    def watch() -> None:
        while True:
            poll(events.get().query, 2e-4)
            done.release()

    threading.Thread(target=watch, daemon=True).start()

    def step() -> None:
        host_work(settings.host_ms)
        launch()
        events.put(recorded_event())
        done.acquire()

    return step


def spinning(products_after: int) -> Callable[[Settings], Step]:
    """The host reads pinned memory until the device has written to it, which leaves no event."""

    def job(settings: Settings) -> Step:
        launch, rest = products(settings), products(settings, max(products_after, 1))
        counter, flag = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.zeros(1, dtype=torch.int32).pin_memory()
        seen = flag.numpy()

        def step() -> None:
            host_work(settings.host_ms)
            launch()
            before = seen[0]
            flag.copy_(counter.add_(1), non_blocking=True)
            if products_after:
                rest()
            while seen[0] == before:
                pass
            counter.add_(0)

        return step

    return job


def working_beside(settings: Settings) -> Step:
    """Unmarked host work runs beside the kernels, and does not depend on them."""
    launch = products(settings)

    def step() -> None:
        result = launch()
        busy(settings.host_ms)
        result[0, 0].item()

    return step


def small_kernels(count: int, with_products: int) -> Callable[[Settings], Step]:
    def job(settings: Settings) -> Step:
        launch, values = products(settings, with_products), torch.zeros(1024, device="cuda")

        def step() -> None:
            launch()
            for _ in range(count):
                values.add_(1)

        return step

    return job


def graph_replay(settings: Settings) -> Step:
    launch, graph = products(settings), torch.cuda.CUDAGraph()
    launch()
    with torch.cuda.graph(graph):
        result = launch()

    def step() -> None:
        host_work(settings.host_ms)
        graph.replay()
        result[0, 0].item()
        return launch  # the graph reads tensors that only this holds

    return step


def copy_stream(settings: Settings) -> Step:
    """Each step's kernels wait for an upload on another stream, which runs beside the previous step's."""
    launch, side, done = products(settings), torch.cuda.Stream(), deque()
    batch = torch.zeros(160 << 20).pin_memory()
    on_device = torch.empty_like(batch, device="cuda")

    def step() -> None:
        with torch.cuda.stream(side):
            on_device.copy_(batch, non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        launch()
        done.append(recorded_event())
        if len(done) > 1:
            done.popleft().synchronize()

    return step


class SlowBatches(Dataset):
    def __init__(self, milliseconds: float) -> None:
        self.milliseconds, self.batch = milliseconds, torch.randint(1000, (16, 1024))

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self.milliseconds / 1e3)
        return self.batch


def training(settings: Settings) -> Step:
    """A small transformer, with a loader, a backward thread, an optimizer and a logged loss."""
    layers = [torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(4)]
    model = torch.nn.Sequential(torch.nn.Embedding(1000, 1024), *layers, torch.nn.Linear(1024, 1000))
    model = model.to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches = iter(DataLoader(SlowBatches(settings.loader_ms), batch_size=None, pin_memory=True))

    def step() -> None:
        tokens = next(batches).to("cuda", non_blocking=True)
        host_work(settings.host_ms)
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if settings.syncs:
            loss.item()

    return step


JOBS = {
    "item": waiting_with(lambda result: result[0, 0].item()),
    "device-sync": waiting_with(lambda _: torch.cuda.synchronize()),
    "event-sync": waiting_with(lambda _: recorded_event().synchronize()),
    "download": waiting_with(lambda result: result.cpu()),
    "event-polling": waiting_with(lambda _: poll(recorded_event().query, 0)),
    "sleepy-polling": waiting_with(lambda _: poll(recorded_event().query, 5e-4)),
    "stream-polling": waiting_with(lambda _: poll(torch.cuda.current_stream().query, 1e-4)),
    "no-wait": waiting_with(lambda _: None),
    "upload": upload,
    "future": through_a_future(0),
    "lagging-future": through_a_future(1),
    "polling-thread": through_a_polling_thread,
    "spin": spinning(0),
    "mid-queue-spin": spinning(2),
    "working-beside": working_beside,
    "full-queue": small_kernels(600, 24),
    "launch-bound": small_kernels(2000, 1),
    "graph": graph_replay,
    "copy-stream": copy_stream,
    "training": training,
}
