"""What to run: a job, and a change to it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Change:
    """The emulator's own reading of `whatif`'s keyword arguments. It acts on the job before anything runs."""

    scale: dict[str, float] = field(default_factory=dict)
    without: tuple[str, ...] | list[str] = ()
    bandwidth: float = 1

    def factor(self, name: str, family: str | None = None) -> float:
        product = 1.0
        for pattern, factor in self.scale.items():
            if pattern == f"family:{family}" or fnmatchcase(name, pattern):
                product *= factor
        return product


@dataclass(frozen=True)
class Job:
    script: Callable  # takes a `Host`, and loops over its `steps()`
    ranks: int = 1
    jitter: float = 0.08  # every duration varies by up to this share, from step to step
    warm_steps: int = 3
    steps: int = 8
    sync_first: bool = False  # drain the device before recording starts
    earlier_work: bool = True  # record kernels that were launched before recording started
    frames: bool = False  # record Python frames
    sync_records: bool = False  # record cuda_sync events
    queue_depth: int = 1024  # a launch blocks while this many commands are pending
    clock_skew_ms: float = 0  # each rank's clock is this far ahead of the previous rank's
    backend: str = "nccl"
    subgroups: tuple[tuple[int, ...], ...] = ()  # if given, each rank communicates only within its own

    def group_of(self, rank: int) -> tuple[str, str, tuple[int, ...]]:
        """The name, description and members of the process group that a rank uses."""
        for number, members in enumerate(self.subgroups, 1):
            if rank in members:
                return str(number), "PIPELINE_MODEL_PARALLEL_GROUP", members
        return "0", "default_pg", tuple(range(self.ranks))


@dataclass(frozen=True)
class Pair:
    name: str  # also the seed
    kind: str  # of wait
    job: Job
    whatif: dict
