"""The framework that runs a PyTorch job, and the settings that its trace shows. None stands for unknown."""

import re
from enum import Enum, auto
from functools import cached_property

import numpy as np

from stepscope.knowledge.compilations import has_failed_guards
from stepscope.knowledge.loaders import Loader, slowest_loader
from stepscope.knowledge.name_search import NameSearch
from stepscope.knowledge.pytorch_names import is_upload, touches_pageable_memory
from stepscope.knowledge.recorded import recorded_fields
from stepscope.model.arrays import Ids, is_any, present
from stepscope.model.kinds import Family, Kind, Role
from stepscope.model.trace import Trace


class Loop(Enum):
    """Whose training or inference loop it is."""

    TORCH = auto()
    TRAINER = auto()  # Hugging Face's
    LIGHTNING = auto()
    ACCELERATE = auto()


class Server(Enum):
    VLLM = auto()
    SGLANG = auto()
    OTHER = auto()


class Optimizer(Enum):
    FUSED = auto()
    FUSABLE = auto()  # one of PyTorch's that takes fused=True
    OTHER = auto()


_HALF = re.compile(
    r"f16|fp16|half|bfloat|(?<![a-z0-9])h(884|1688|16816|gemm)|nvjet_(sm\d+_)?[th]s|_(hhs|bbs|hb)_", re.I
)
_TF32 = re.compile(r"tf32|tensorop_s1688gemm_\d")


class JobSettings:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._events, self._names = trace, trace.events, NameSearch(trace)

    @cached_property
    def loop(self) -> Loop:
        names, recorded = self._names, str(recorded_fields(self._trace).get("loop")).upper()
        if recorded in Loop.__members__ and Loop[recorded] is not Loop.TORCH:
            return Loop[recorded]
        if names.has("\n[pl][") or names.has_frame_in(
            "lightning/pytorch/loops/", "pytorch_lightning/loops/", "pytorch_lightning/trainer/"
        ):
            return Loop.LIGHTNING
        if names.has_frame_in("transformers/trainer.py("):  # it calls accelerate, so it is asked for first
            return Loop.TRAINER
        if names.has_frame_in("accelerate/accelerator.py(", "accelerate/data_loader.py("):
            return Loop.ACCELERATE
        return Loop.TORCH

    @cached_property
    def server(self) -> Server | None:
        """Each borrows the other's layers and kernels, so their loops are asked for before their operators."""
        names, events = self._names, self._events
        iterations = events.with_role(Role.ITERATION)
        if names.has_frame_in("sglang/srt/") or np.isin(names.rows("\nstep["), iterations).any():
            return Server.SGLANG
        if names.has("\nexecute_context_", "\ngpu_model_runner: ") or names.has_frame_in(
            "vllm/v1/", "vllm/engine/", "vllm/worker/"
        ):
            return Server.VLLM
        if names.has("\nsglang::", "\nsgl_kernel::"):
            return Server.SGLANG
        if names.has("\nvllm::unified_", "\n_C_cache_ops::"):
            return Server.VLLM
        return Server.OTHER if len(iterations) or names.has("vllm::", "sglang::", "WithPagedKVCache") else None

    @cached_property
    def trains(self) -> bool | None:
        if is_any(self._events.role, Role.BACKWARD, Role.OPTIMIZER).any():
            return True
        return False if self.server or self._names.has("\naten::") else None

    @cached_property
    def is_our_recording(self) -> bool:
        return b'"stepscope_version"' in self._trace.header.data.tobytes()

    @cached_property
    def has_loader(self) -> bool:
        return bool(len(self._events.with_role(Role.DATA_LOADING)))

    @cached_property
    def loader(self) -> Loader | None:
        """The recorded settings of the loader that takes the most time."""
        return slowest_loader(self._trace)

    @cached_property
    def has_workers(self) -> bool | None:
        """Of the kind of loader that takes the most time: training's may have workers and evaluation's none."""
        if self.loader:
            return self.loader.workers > 0
        several = self._time(self._names.rows("MultiProcessingDataLoaderIter.__"))
        single = self._time(self._names.rows("SingleProcessDataLoaderIter.__"))
        return several > single if several or single else None

    @cached_property
    def workers(self) -> int | None:
        """Each worker gets its indices through a queue, which has a thread of its own in this process."""
        if self.loader:
            return self.loader.workers
        names, events = self._names, self._events
        feeders = events.track[names.rows("): _feed\n")]
        sends = names.rows("): send_bytes\n")
        threads, counts = np.unique(events.track[sends[np.isin(events.track[sends], feeders)]], return_counts=True)
        requests = len(names.rows("): _try_put_index\n"))
        # Every worker must have had its turn, and the queues must carry nothing else.
        is_clear = 0 < len(threads) < counts.sum() and abs(counts.sum() - requests) <= 1 and np.ptp(counts) <= 1
        return len(threads) if is_clear else None

    @cached_property
    def starts_workers(self) -> bool:
        """Whether the loader's workers were started during the recording."""
        if self.loader and self.loader.is_persistent is not None:
            return self.loader.workers > 0 and self.loader.starts_over and not self.loader.is_persistent
        if self._names.has("): _get_iterator\n") and self._names.has("): _Popen\n"):
            return True
        # An epoch ends with a call that gives no batch, so its step has one call more than the others.
        fetches = self._names.rows("MultiProcessingDataLoaderIter.__")
        fetches = fetches[self._events.step[fetches] >= 0]
        step = self._events.step[fetches]
        counts = np.bincount(step)[step]
        return len(step) > 0 and self._time(fetches[counts == counts.min() + 1]) > 0.75 * self._time(fetches)

    @cached_property
    def pins(self) -> bool:
        """Whether anything is seen to pin memory, as a loader with pin_memory=True does."""
        if self.loader and self.loader.pins:
            return True
        return self._names.has("\naten::pin_memory\n", "\naten::_pin_memory\n", "/_utils/pin_memory.py(")

    @cached_property
    def uploads_are_pinned(self) -> bool | None:
        """By the time that they take."""
        copies = self._events.of_kind(Kind.COPY)
        copies = copies[self._trace.names.classify(self._events.name[copies], is_upload, bool)]
        is_pageable = self._trace.names.classify(self._events.name[copies], touches_pageable_memory, bool)
        pinned, pageable = (
            self._time(np.intersect1d(copies, self._names.rows("Pinned"))),
            self._time(copies[is_pageable]),
        )
        return pinned > pageable if pinned or pageable else None

    @cached_property
    def is_compiled(self) -> bool:
        return self._names.has(
            "\nTorch-Compiled Region", "\nTorchDynamo ", "Call CompiledFxGraph", "\ntriton_poi_", "\ntriton_red_"
        )

    @cached_property
    def knows_failed_guards(self) -> bool:
        return has_failed_guards(self._trace)

    @cached_property
    def launches_graphs(self) -> bool:
        return bool(len(self._events.with_role(Role.GRAPH_LAUNCH)))

    @cached_property
    def optimizer(self) -> Optimizer | None:
        """None if no optimizer ran."""
        names = self._names
        if names.has(
            *(f"\naten::_fused_{name}" for name in ("adam", "sgd", "adagrad")),
            *("\nOptimizer.step#Fused", "FusedAdamMathFunctor", "AdamFunctor", "\ntriton_for_fused"),
        ):
            return Optimizer.FUSED
        if names.has(*(f"\nOptimizer.step#{name}.step" for name in ("Adam", "AdamW", "SGD", "Adagrad"))):
            return Optimizer.FUSABLE
        return Optimizer.OTHER if len(self._events.with_role(Role.OPTIMIZER)) else None

    @cached_property
    def uses_adamw(self) -> bool:
        return self._names.has("\nOptimizer.step#AdamW.step")

    @cached_property
    def uses_16_bits(self) -> bool:
        """Whether some matrix work is in 16 bits, as under autocast."""
        return self._has_kernel(_HALF, Family.MATMUL, Family.CONVOLUTION) or self._names.has("\naten::_amp_")

    @cached_property
    def uses_tf32(self) -> bool:
        """For matmuls. Convolutions use it by default."""
        return self._has_kernel(_TF32, Family.MATMUL)

    @cached_property
    def lacks_bfloat16(self) -> bool:
        """Before Ampere there is neither bfloat16 nor TF32."""
        return any(re.match(r"[1-7](\.|$)", device.capability or "") for device in self._trace.devices)

    @cached_property
    def is_sharded(self) -> bool:
        names = self._names
        return names.has("\nFullyShardedDataParallel.", "\nFSDP::") or names.has_frame_in("torch/distributed/fsdp/")

    @cached_property
    def uses_ddp(self) -> bool:
        return self._names.has("\nDistributedDataParallel.forward", "\ntorch::distributed::reducer::")

    @cached_property
    def empties_cache(self) -> bool:
        return self._names.has("): empty_cache\n", "_emptyCache>")

    @cached_property
    def has_expandable_segments(self) -> bool:
        return self._names.has("\ncuMemMap\n", "\ncuMemUnmap\n", "\nhipMemMap\n", "\nhipMemUnmap\n")

    @cached_property
    def saves_in_background(self) -> bool:
        return self._names.has("): async_save\n", "/plugins/io/async_plugin.py(")

    @cached_property
    def overlaps_scheduling(self) -> bool | None:
        """Whether a server prepares the next batch while the device runs this one."""
        if self._names.has("): event_loop_overlap", "/sched/async_scheduler.py(", "): async_output_busy_loop\n"):
            return True
        if self._names.has("): event_loop_normal", "/core/sched/scheduler.py("):
            return False
        return None

    def _time(self, rows: Ids) -> int:
        return int(self._events.known_duration(rows).sum())

    def _has_kernel(self, pattern: re.Pattern[str], *families: Family) -> bool:
        work, names = self._events.work, self._trace.names
        used = present(self._events.name[work[is_any(self._events.family[work], *families)]], len(names))
        return any(pattern.search(name[:4096]) for name in names.take(used))
