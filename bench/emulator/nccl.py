"""NCCL as PyTorch drives it: kernels on streams of their own that start, wait for their peers, and then transfer."""

import collections
from collections.abc import Iterator
from contextlib import contextmanager

from .device import COLLECTIVES, COMPUTE, FROM_NEXT, FROM_PREVIOUS, TO_NEXT, TO_PREVIOUS, Command
from .host import Host
from .runtime import Event

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
SEND_RECV = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"
ELEMENTS_PER_MS = 2_500_000


class Nccl:
    """One process group. Peers are group-local. Each call returns what to pass to `wait`."""

    def __init__(self, host: Host, buffered_sends: bool = False) -> None:
        """A buffered send ends without its receive, as one of a small message does."""
        self._host, self._buffered_sends = host, buffered_sends
        self._name, self._description, self._members = host.job.group_of(host.rank)
        self.rank, self.size = self._members.index(host.rank), len(self._members)
        self._issued = collections.Counter()

    def all_reduce(self, ms: float) -> Event:
        count, args = self._count("all_reduce"), self._args("allreduce", ms)
        arrivals = tuple((("arrived", member), count) for member in self._members)
        command = Command((("arrived", self._host.rank),), arrivals, self._transfer_ms(ms, "all_reduce"))
        with self._operator("c10d::allreduce_", args):
            return self._launch("nccl:all_reduce", ALL_REDUCE, command, COLLECTIVES, args)

    def send(self, peer: int, ms: float) -> Event:
        args = {**self._args("send", ms), "Dst Rank": peer}
        with self._operator("c10d::send", args):
            stream = TO_NEXT if peer > self.rank else TO_PREVIOUS
            return self._launch(f"nccl:send {self.rank}->{peer}", SEND_RECV, self._send(peer, ms), stream, args)

    def recv(self, peer: int, ms: float) -> Event:
        args = {**self._args("recv", ms), "Src Rank": peer}
        with self._operator("c10d::recv_", args):
            stream = FROM_NEXT if peer > self.rank else FROM_PREVIOUS
            return self._launch(f"nccl:recv {self.rank}<-{peer}", SEND_RECV, self._recv(peer, ms), stream, args)

    def wait(self, done: Event) -> None:
        """Holds the compute stream, not the host."""
        with self._host.trace.operator("record_param_comms", self._args("wait", 0)):
            self._host.cuda.stream_wait_event(COMPUTE, done)

    def _send(self, peer: int, ms: float) -> Command:
        link = self._host.rank, self._members[peer]
        ms = self._transfer_ms(ms, f"link {link}")
        if self._buffered_sends:
            return Command(ms=ms, publish=(("sent", *link),))
        return Command((("sent", *link),), ((("receiving", *link), self._count(link)),), ms)

    def _recv(self, peer: int, ms: float) -> Command:
        link = self._members[peer], self._host.rank
        ms = 0.01 if self._buffered_sends else self._transfer_ms(ms, f"link {link}")
        return Command((("receiving", *link),), ((("sent", *link), self._count(link)),), ms)

    def _count(self, what: object) -> int:
        self._issued[what] += 1
        return self._issued[what]

    def _transfer_ms(self, ms: float, what: str) -> float:
        return self._host.vary(ms, what, shared=True) / self._host.change.bandwidth

    @contextmanager
    def _operator(self, name: str, args: dict) -> Iterator[None]:
        with self._host.scope(name), self._host.trace.operator("record_param_comms", args):
            yield

    def _launch(self, annotation: str, kernel: str, command: Command, stream: int, args: dict) -> Event:
        cuda = self._host.cuda
        cuda.stream_wait_event(stream, cuda.record_event(COMPUTE))
        with self._host.trace.annotation(annotation):
            cuda.launch(kernel, command, stream, args)
        return cuda.record_event(stream)

    def _args(self, collective: str, ms: float) -> dict:
        elements = round(ms * ELEMENTS_PER_MS)
        return {
            "Collective name": collective,
            "In msg nelems": elements,
            "Out msg nelems": elements,
            "Group size": self.size,
            "dtype": "Float",
            "In split size": "[]",
            "Out split size": "[]",
            "Process Group Name": self._name,
            "Process Group Description": self._description,
            "Process Group Ranks": str(list(self._members)),
        }
