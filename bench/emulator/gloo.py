"""Gloo as PyTorch drives it: collectives on a background thread, and a `wait` that leaves no event."""

import collections
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from . import clock
from .host import Host

ELEMENTS_PER_MS = 250_000

Work = Callable[[], object]


class Gloo:
    """One process group, with the methods of `Nccl`."""

    def __init__(self, host: Host) -> None:
        self._host, self._counters = host, host.counters
        *_, self._members = host.job.group_of(host.rank)
        self.rank, self.size = self._members.index(host.rank), len(self._members)
        self._background = ThreadPoolExecutor(1)
        self._issued = collections.Counter()

    def all_reduce(self, ms: float) -> Work:
        with self._host.scope("c10d::allreduce_"):
            return self._background.submit(self._reduce, self._transfer_ms(ms, "all_reduce"), _tensor(ms)).result

    def send(self, peer: int, ms: float) -> Work:
        link = self._host.rank, self._members[peer]
        self._issued[link] += 1
        count = self._issued[link]
        finish = self._post("c10d::send", "gloo:send", peer, ms, ("sent", *link))
        return lambda: (self._counters.wait(("received", *link), count), finish())

    def recv(self, peer: int, ms: float) -> Work:
        link = self._members[peer], self._host.rank
        finish = self._post("c10d::recv_", "gloo:recv", peer, ms, ("receiving", *link))
        count, transfer_ms = self._counters.value(("receiving", *link)), self._transfer_ms(ms, f"link {link}")

        def receive() -> None:
            # Bytes move only once both sides have posted. Scripts wait for a receive as soon as they post it.
            self._counters.wait(("sent", *link), count)
            clock.sleep_ms(transfer_ms)
            self._counters.advance(("received", *link))
            finish()

        return receive

    def wait(self, work: Work) -> None:
        with self._host.trace.frame("<built-in method wait of PyCapsule object at 0x7f3a5c1d2e80>"):
            work()

    def _reduce(self, ms: float, args: dict) -> None:
        with self._host.trace.annotation("gloo:all_reduce", args):
            count = self._counters.advance(("arrived", self._host.rank))
            for member in self._members:
                self._counters.wait(("arrived", member), count)
            clock.sleep_ms(ms)

    def _post(self, operator: str, annotation: str, peer: int, ms: float, counter: tuple) -> Work:
        """Return what ends the annotation, which outlasts its operator: it runs until `wait` returns."""
        trace, tensor = self._host.trace, _tensor(ms)
        args = {
            "Concrete Inputs": ["", "", str(peer), "0"],
            "Input type": ["TensorList", "", "Scalar", "Scalar"],
            "Input Dims": [tensor["Input Dims"], [], [], []],
        }
        with trace.operator(operator, args):
            start = clock.now()
            self._counters.advance(counter)
        return lambda: trace.add("user_annotation", annotation, start, clock.now(), tensor)

    def _transfer_ms(self, ms: float, what: str) -> float:
        return self._host.vary(ms, what, shared=True) / self._host.change.bandwidth


def _tensor(ms: float) -> dict:
    return {"Concrete Inputs": [""], "Input type": ["float"], "Input Dims": [[round(ms * ELEMENTS_PER_MS)]]}
