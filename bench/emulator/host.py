"""What a job's script calls: steps, operators and host work, with the change and the jitter applied."""

import collections
import random
from collections.abc import Iterator
from contextlib import contextmanager

from . import clock
from .counters import Counters
from .device import COMPUTE, Command, Device
from .kernels import Kernel
from .kineto import Recorder
from .runtime import Event, Runtime
from .spec import Change, Job

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
TO_PINNED = "Memcpy DtoH (Device -> Pinned)"


class Host:
    def __init__(self, job: Job, change: Change, seed: str, rank: int, device: Device, counters: Counters) -> None:
        self.job, self.change, self.rank, self.counters = job, change, rank, counters
        self.trace = Recorder(rank, job.frames)
        self.cuda = Runtime(job, rank, device, counters, self.trace)
        self.syncs = "syncs" not in change.without
        self.step_ends: list[tuple[int, list[Event]]] = []  # the host's time, and all device work queued by then
        self.window = (0, 0)
        self._seed, self._draws, self._host_factor = seed, collections.Counter(), 1.0

    def steps(self) -> Iterator[int]:
        """Warm up, record the steps that follow, and drain the device as the profiler does when it stops."""
        for step in range(self.job.warm_steps + self.job.steps):
            if step == self.job.warm_steps:
                if self.job.sync_first:
                    self.cuda.device_synchronize()
                began = clock.now()
            with self.trace.annotation(f"ProfilerStep#{step}"), self.trace.frame("train.py(41): train_step"):
                yield step
            self.step_ends.append((clock.now(), self.cuda.tails()))
        self.cuda.device_synchronize()
        self.window = began, clock.now()

    def vary(self, ms: float, what: str, shared: bool = False) -> float:
        """Apply jitter. The nth draw for `what` is the same with and without the change, and on all ranks if shared."""
        self._draws[what] += 1
        seed = f"{self._seed} {'' if shared else self.rank} {what} {self._draws[what]}"
        return ms * (1 + self.job.jitter * random.Random(seed).uniform(-1, 1))

    def work(self, ms: float) -> None:
        """Real host work that leaves no event of its own. Call from the main thread."""
        clock.sleep_ms(self.vary(ms, "host") * self._host_factor)

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """An operator if the name has a namespace, or else an annotation. Scaling it scales the host work inside."""
        outer = self._host_factor
        self._host_factor *= self.change.factor(name)
        with self.trace.operator(name) if "::" in name else self.trace.annotation(name):
            yield
        self._host_factor = outer

    def work_in(self, name: str, ms: float) -> None:
        with self.scope(name):
            self.work(ms)

    def load_batch(self, ms: float) -> None:
        with self.scope(LOADER):
            self.work(0 if "data-loading" in self.change.without else ms)

    def straggles(self, rank: int) -> bool:
        return self.rank == rank and "stragglers" not in self.change.without

    def kernel_ms(self, kernel: Kernel, ms: float) -> float:
        return self.vary(ms, kernel.name) * self.change.factor(kernel.name, kernel.family)

    def run(self, kernel: Kernel, ms: float, stream: int = COMPUTE, host_ms: float = 0.05) -> Event:
        """An operator that works for `host_ms` and then launches its kernel."""
        with self.scope(kernel.operator):
            self.work(host_ms)
            return self.cuda.launch(kernel.name, Command(ms=self.kernel_ms(kernel, ms)), stream)

    def item(self) -> None:
        with self.scope("aten::item"), self.scope("aten::_local_scalar_dense"):
            self.cuda.copy("cudaMemcpyAsync", TO_PINNED, 0.005, blocking=False)
            if self.syncs:
                self.cuda.stream_synchronize()

    def copy(self, call: str, name: str, ms: float, blocking: bool = True, stream: int = COMPUTE) -> None:
        with self.scope("aten::to"), self.scope("aten::_to_copy"), self.scope("aten::copy_"):
            ms = self.vary(ms, name) * self.change.factor(name)
            self.cuda.copy(call, name, ms, blocking and self.syncs, stream)
