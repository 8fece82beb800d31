"""The schedules of pipelines: the order in which each rank computes, and how long that takes."""

from dataclasses import dataclass, replace

import numpy as np

from stepscope.knowledge.stage_names import Pass
from stepscope.model.arrays import UNKNOWN, Floats, Integers
from stepscope.replay.longest_paths import longest_paths

GPIPE, ONE_F_ONE_B, INTERLEAVED, LOOPED, FORWARD_ONLY = "gpipe", "1f1b", "interleaved-1f1b", "looped", "forward-only"
ZERO_BUBBLE = "zero-bubble"  # it is recognised, and not simulated


@dataclass(frozen=True)
class Schedule:
    kind: str
    size: int  # ranks
    chunks: int
    microbatches: int

    @classmethod
    def possible(cls, size: int, chunks: int, microbatches: int) -> list["Schedule"]:
        kinds = (GPIPE, ONE_F_ONE_B) if chunks == 1 else (INTERLEAVED, LOOPED)
        schedules = (cls(kind, size, chunks, microbatches) for kind in (*kinds, FORWARD_ONLY))
        return [each for each in schedules if each.can_run]

    @property
    def can_run(self) -> bool:
        """torch takes an interleaved schedule's microbatches in rounds of equal size."""
        return self.kind != INTERLEAVED or self.microbatches % self._rounds == 0

    def with_at_least(self, microbatches: int) -> "Schedule":
        wanted = replace(self, microbatches=microbatches)
        return wanted if wanted.can_run else replace(self, microbatches=-(-microbatches // self.size) * self.size)

    @property
    def computations(self) -> int:
        return 2 * self.size * self.chunks * self.microbatches

    @property
    def _rounds(self) -> int:
        return max(self.microbatches // self.size, 1) if self.kind == INTERLEAVED else 1

    @property
    def bubble_share(self) -> float:
        """With equal stages and messages that take no time."""
        return (self.size - 1) / (self.chunks * self.microbatches + self.size - 1)

    def order(self, position: int) -> tuple[Integers, Integers, Integers]:
        """The pass, the rank's own chunk and the microbatch of each of a rank's computations."""
        count, per_round = self.chunks * self.microbatches, self.microbatches // self._rounds
        behind = self.size - 1 - position
        warm_up = {ONE_F_ONE_B: behind, INTERLEAVED: (self.chunks - 1) * per_round + 2 * behind}.get(self.kind, count)
        turn = np.arange(count)
        chunk = turn // per_round % self.chunks
        microbatch = turn // (per_round * self.chunks) * per_round + turn % per_round
        if self.kind == FORWARD_ONLY:
            return np.full(count, Pass.FORWARD), chunk, microbatch
        order = np.argsort(np.append(turn, turn + warm_up), kind="stable")
        return order // count, np.append(chunk, self.chunks - 1 - chunk)[order], np.tile(microbatch, 2)[order]

    def span(self, lengths: Floats, latency: float) -> float:
        """From the first computation to the end of the last. `lengths` is by position, pass and chunk."""
        orders = np.array([self.order(position) for position in range(self.size)])
        direction, chunk, microbatch = orders.transpose(1, 0, 2)
        position, node = np.arange(self.size)[:, None], np.arange(direction.size).reshape(direction.shape)
        length = lengths[position, direction, chunk].ravel().round().astype(np.int64)
        # A microbatch goes forward through every stage, and then backward.
        stage, stages = chunk * self.size + position, self.size * self.chunks
        hop = np.where(direction == Pass.FORWARD, stage, 2 * stages - 1 - stage)
        routes = np.lexsort((hop.ravel(), microbatch.ravel())).reshape(self.microbatches, -1)
        source, target = (np.append(node[:, each], routes[:, each]) for each in (slice(-1), slice(1, None)))
        is_message = source // node.shape[1] != target // node.shape[1]
        weight = length[source] + round(latency) * is_message
        start, zero = np.full(node.size, UNKNOWN), np.zeros(node.size, np.int64)
        longest_paths(source.astype(np.int32), target.astype(np.int32), weight, zero, start)
        return float((start + length).max())
