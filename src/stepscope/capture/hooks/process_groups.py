"""The group, peer and sequence number of Gloo's collectives and messages, and the time spent in `Work.wait`.

NCCL's events carry the first three already, and its `wait` holds a stream rather than the host, so it is left alone.
"""

import bisect
import functools
import itertools
import json
import math
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from stepscope.capture.compiled_code import uncompiled
from stepscope.capture.hooks.patching import Hooks, Label, imported
from stepscope.knowledge.collectives import ARGUMENT_KEYS, ROWS_KEYS, SEQUENCE_KEY
from stepscope.knowledge.recorded_labels import WAIT, WORK_KEY

_C10D, _NATIVE = "torch.distributed.distributed_c10d", "torch._C._distributed_c10d"
_GROUP = ARGUMENT_KEYS["group"]
# Gloo's event for each method of a process group, under the names of several releases.
_EVENTS = {
    "gloo:all_reduce": (
        "allreduce",
        "allreduce_coalesced",
        "reduce_scatter",
        "reduce_scatter_single",
        "_reduce_scatter_base",
    ),
    "gloo:all_gather": ("allgather", "allgather_coalesced", "all_gather_single", "_allgather_base"),
    "gloo:all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    **{
        f"gloo:{method}": (method,)
        for method in ("broadcast", "reduce", "gather", "scatter", "barrier", "send", "recv")
    },
    "gloo:recvAnySource": ("recv_anysource",),
}
_PEER_KEYS = {"gloo:send": ARGUMENT_KEYS["destination"], "gloo:recv": ARGUMENT_KEYS["source"], "gloo:recvAnySource": ""}


class _Call(NamedTuple):
    label: Label  # its time is that of the call's start
    end_ns: int


class ProcessGroupHooks(Hooks):
    def __init__(self, is_enabled: Callable[[], bool] | None = None) -> None:
        super().__init__()
        self._is_enabled = uncompiled(self._torch, is_enabled) if is_enabled else self._torch.autograd._profiler_enabled
        self._calls: list[_Call] = []
        # By id. A WeakKeyDictionary would run a callback in the midst of compiled code.
        self._pending: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._numbers = itertools.count()
        self._since_ns = time.time_ns()
        uncompiled(self._torch, _first_tensor)  # an older torch skips no callees, and compiles any that holds a tensor

    def step(self, is_profiled: bool, will_record: bool) -> None:
        if will_record and not self._is_enabled():
            self._since_ns = time.time_ns()
        super().step(is_profiled, will_record)

    def install(self) -> None:
        if not _uses_gloo():
            return
        for name, methods in _EVENTS.items():
            for method in methods:
                self.wrap(imported(_NATIVE, "ProcessGroup"), method, functools.partial(self._noted, name))
        self.wrap(imported(_NATIVE, "Work"), "wait", self._annotated)

    def events(self, base_ns: int) -> list[dict[str, Any]]:
        calls, self._calls = self._calls, []
        since_ns, self._since_ns = self._since_ns, time.time_ns()
        # The flight recorder also sees what is issued from C++: by DDP, functional collectives and compiled code.
        if logged := _flight_records(since_ns) if calls or _uses_gloo() else []:
            _copy_work_numbers(calls, logged)
            calls = [call for call in calls if call.label.name in _PEER_KEYS]
        self._labels += [*logged, *(call.label for call in calls)]
        return super().events(base_ns)

    def _noted(self, name: str, method: Any) -> Any:
        is_enabled, note = self._is_enabled, uncompiled(self._torch, self._note)

        def wrapper(group: Any, *arguments: Any, **keywords: Any) -> Any:
            start_ns = time.time_ns()
            work = method(group, *arguments, **keywords)
            if is_enabled():
                note(name, group, arguments, work, start_ns)
            return work

        return wrapper

    def _note(self, name: str, group: Any, arguments: tuple[Any, ...], work: Any, start_ns: int) -> None:
        with suppress(Exception):
            end_ns, world = time.time_ns(), imported(_C10D, "_world")
            tensor = _first_tensor(arguments)
            device = getattr(getattr(tensor, "device", None), "type", "cpu")
            if f"{device}:gloo" not in world.pg_backend_config[group]:
                return
            known = {_GROUP: group.group_name, WORK_KEY: next(self._numbers)}
            if name in _PEER_KEYS:
                known[ARGUMENT_KEYS["inputs"]] = tensor.numel()
                known[ARGUMENT_KEYS["dtype"]] = str(tensor.dtype).removeprefix("torch.")
            if key := _PEER_KEYS.get(name):
                known[key] = next(rank for rank, place in world.pg_group_ranks[group].items() if place == arguments[1])
            self._calls.append(_Call(Label(name, start_ns, threading.get_native_id(), known), end_ns))
            self._pending[id(work)] = weakref.ref(work), known[WORK_KEY]

    def _annotated(self, method: Any) -> Any:
        autograd, number_of = self._torch.autograd, uncompiled(self._torch, self._number_of)

        def wrapper(work: Any, *arguments: Any, **keywords: Any) -> Any:
            if (number := number_of(work)) is None:
                return method(work, *arguments, **keywords)
            with autograd.profiler.record_function(WAIT):
                self.label(WAIT, {WORK_KEY: number})
                return method(work, *arguments, **keywords)

        return wrapper

    def _number_of(self, work: Any) -> int | None:
        found = self._pending.pop(id(work), None)
        return found[1] if found and found[0]() is work and self._is_enabled() else None


def _uses_gloo() -> bool:
    groups = getattr(imported(_C10D, "_world"), "pg_backend_config", {})
    return any("gloo" in backends for backends in list(groups.values()))


def _first_tensor(arguments: Any) -> Any:
    while isinstance(arguments, list | tuple):
        arguments = arguments[0] if arguments else None
    return arguments


def _flight_records(since_ns: int) -> list[Label]:
    """The collectives that torch's flight recorder still holds, by time. Empty where it is missing or turned off."""
    try:
        entries = json.loads(imported(_NATIVE, "_dump_fr_trace_json")()).get("entries", [])
        labels = [
            Label(entry["profiling_name"], entry["time_created_ns"], threading.get_native_id(), _described(entry))
            for entry in entries
            if entry["time_created_ns"] >= since_ns and not entry["is_p2p"]
        ]
    except (TypeError, LookupError, ValueError, RuntimeError):
        return []
    return sorted((label for label in labels if label.name.startswith("gloo:")), key=lambda label: label.time_ns)


def _described(entry: dict[str, Any]) -> dict[str, Any]:
    known = {_GROUP: entry["process_group"][0], SEQUENCE_KEY: entry["collective_seq_id"]}
    if len(set(entry["input_dtypes"])) == 1:
        known[ARGUMENT_KEYS["dtype"]] = entry["input_dtypes"][0]
        known[ARGUMENT_KEYS["inputs"]] = sum(map(math.prod, entry["input_sizes"]))
        known[ARGUMENT_KEYS["outputs"]] = sum(map(math.prod, entry["output_sizes"]))
    shapes = *entry["input_sizes"], *entry["output_sizes"]
    if entry["profiling_name"] == "gloo:all_to_all" and len(shapes) == len(ROWS_KEYS) and all(shapes):
        known |= {key: shape[0] for key, shape in zip(ROWS_KEYS, shapes, strict=True)}
    return known


def _copy_work_numbers(calls: list[_Call], logged: list[Label]) -> None:
    """Gives each call's number to what the flight recorder logged during it."""
    times = [label.time_ns for label in logged]
    for call, end_ns in calls:
        for label in logged[bisect.bisect_left(times, call.time_ns) : bisect.bisect_right(times, end_ns)]:
            if label.arguments[_GROUP] == call.arguments[_GROUP] and call.name not in _PEER_KEYS:
                label.arguments[WORK_KEY] = call.arguments[WORK_KEY]
