"""Reads the JSON of PyTorch's profiler. Other readers of its dialects share these steps."""

import re
from functools import partial
from typing import Any

import numpy as np

from stepscope.formats.autograd import forward_operators
from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.formats.device_properties import describe_devices
from stepscope.formats.draft import as_epoch_ns
from stepscope.formats.pytorch import PYTORCH, labels, merged, options, probing, rocm, unrecorded_device
from stepscope.formats.slices import latest
from stepscope.knowledge import pytorch_names
from stepscope.knowledge.python_frames import LOADER_WORKER_KEY, SAMPLE_CATEGORY
from stepscope.model.arguments import as_integer
from stepscope.model.arrays import UNKNOWN, Ids, is_any, present, take
from stepscope.model.cores import on_spare_cores, side_by_side
from stepscope.model.kinds import Family, Kind, Role
from stepscope.model.message import say
from stepscope.model.trace import Capture, Device, Links, Memory, Trace

_KIND_OF_CATEGORY = {
    "cpu_op": Kind.OP,
    "Operator": Kind.OP,
    "user_annotation": Kind.ANNOTATION,
    "python_function": Kind.PYTHON,
    "Runtime": Kind.RUNTIME,
    "kernel": Kind.KERNEL,
    "Kernel": Kind.KERNEL,
    "mtia_ccp_events": Kind.KERNEL,
    "gpu_memcpy": Kind.COPY,
    "Memcpy": Kind.COPY,
    "gpu_memset": Kind.MEMSET,
    "Memset": Kind.MEMSET,
    "cuda_sync": Kind.SYNC,
}
_ROLE_OF_NAME = {
    Kind.OP: pytorch_names.role_of_operator,
    Kind.ANNOTATION: pytorch_names.role_of_annotation,
    Kind.RUNTIME: pytorch_names.role_of_call,
    Kind.PYTHON: pytorch_names.role_of_frame,
}
_DEVICE_ECHOES = ("gpu_user_annotation", "cuda_profiler_range")
_LEGACY_HOST, _LEGACY_DEVICE = "CPU functions", "CUDA functions"
_VERSION_FIELDS = ("torch", "python", "cuda_runtime", "cuda_driver", "cupti", "hip_runtime", "hip_driver", "roctracer")

probe = probing.probe


def claims(draft: JsonDraft) -> bool:
    categories = draft.names.take(present(draft.events.category, len(draft.names)))
    return (
        any(_kind_of_category(category) != Kind.OTHER for category in categories)
        or any(track.process == _LEGACY_HOST or "PyTorch Profiler" in track.thread for track in draft.tracks)
        or (not categories and draft.field("schemaVersion", int) is not None)
    )


def read(draft: JsonDraft) -> list[tuple[Trace, Links]]:
    draft.join_pairs()
    draft.turn_into_instants("[memory]")
    return [_read_part(part) for part in merged.split(draft)] or [_read_process(draft)]


def _read_part(part: merged.Part) -> tuple[Trace, Links]:
    """A merged file has the header of only one of its ranks."""
    trace, links = _read_process(part.draft)
    capture = trace.capture
    capture.rank, capture.rank_source, capture.host = part.rank, None if part.rank is None else "events", None
    capture.process = part.name
    if part.rank is None:
        _rank_from_collectives(part.draft, capture)
    return trace, links


def _read_process(draft: JsonDraft) -> tuple[Trace, Links]:
    classify(draft)
    _find_devices(draft)
    labels.apply(draft)
    draft.scratch.release_pages()
    draft.memory, capture = side_by_side(lambda: memory_of(draft), lambda: capture_of(draft), rows=len(draft.events))
    draft.scratch.release_pages()
    links = links_of(draft)
    draft.scratch.release_pages()
    options.note_device_activity(draft, capture)
    devices = devices_of(draft)
    if rocm.is_rocm(draft):
        devices = rocm.renumber(draft, devices, capture)
    devices = unrecorded_device.find(draft, capture, devices)
    return draft.finish(capture, devices, base_time_of(draft)), links


def _kind_of_category(category: str) -> Kind:
    if re.fullmatch(r"(cuda|hip|xpu|mtia|musa|mlu|privateuse1)_(runtime|driver)", category):
        return Kind.RUNTIME
    return _KIND_OF_CATEGORY.get(category, Kind.OTHER)


def classify(draft: JsonDraft) -> None:
    """Gives every event its kind, and host events their role."""
    events, names = draft.events, draft.names
    events.kind = names.classify(events.category, _kind_of_category)
    if legacy := [index for index, track in enumerate(draft.tracks) if track.process == _LEGACY_HOST]:
        events.kind[np.isin(events.track, legacy)] = Kind.OP

    mtia = np.flatnonzero(draft.in_category("mtia_ccp_events"))
    events.kind[mtia] = names.classify(events.name[mtia], pytorch_names.kind_on_mtia)
    named = np.flatnonzero(is_any(events.kind, int(Kind.OP), int(Kind.ANNOTATION)))
    by_name = names.classify_by_words(events.name[named], pytorch_names.kind_on_host)
    events.kind[named] = np.minimum(events.kind[named], by_name)

    def assign_roles(kind: Kind) -> None:
        rows = events.of_kind(kind)
        events.role[rows] = names.classify_by_words(events.name[rows], _ROLE_OF_NAME[kind])

    on_spare_cores(assign_roles, [*_ROLE_OF_NAME], len(events))
    events.role[draft.in_category("Trace", "overhead")] = Role.PROFILER
    if len(samples := np.flatnonzero(draft.in_category(SAMPLE_CATEGORY))):
        of_worker = draft.arguments.cells_of(events, samples, LOADER_WORKER_KEY) != UNKNOWN
        events.role[samples] = np.where(of_worker, Role.WORKER_SAMPLE, Role.SAMPLE)


def _find_devices(draft: JsonDraft) -> None:
    events, tracks = draft.events, draft.tracks
    on_device = (events.kind >= int(Kind.SYNC)) | draft.in_category(*_DEVICE_ECHOES)

    # Some versions repeat annotations on a stream under the host's category, and MTIA puts runtime waits there.
    is_stream = np.array([track.process == _LEGACY_DEVICE for track in tracks], bool)
    is_stream[present(events.track[events.work], len(tracks))] = True
    is_stream[present(events.track[is_any(events.kind, int(Kind.OP), int(Kind.RUNTIME))], len(tracks))] = False
    echoes = take(is_stream, events.track) & ~on_device
    calls = np.flatnonzero(draft.in_category("mtia_runtime"))
    labelled = np.array([draft.process_labels.get(track.process, "").startswith("MTIA") for track in tracks], bool)
    echoes[calls[labelled[events.track[calls]]]] = True
    events.kind[echoes], events.role[echoes] = Kind.OTHER, Role.NONE

    rows = np.flatnonzero(on_device | echoes)
    device = draft.arguments.integers(events, rows, "device")
    # An event that names no device is on that of its process's other events, since merging tools renumber processes.
    stated = np.full(len(tracks), -1)
    stated[events.track[rows[device >= 0]]] = device[device >= 0]
    of_process = {track.process: number for track, number in zip(tracks, stated.tolist(), strict=True) if number >= 0}
    process = np.array([of_process.get(track.process, _number(track.process)) for track in tracks], np.int64)
    draft.put_on_devices(rows, np.where(device >= 0, device, process[events.track[rows]]))
    collectives = events.work[draft.arguments.cells_of(events, events.work, "Collective name") != UNKNOWN]
    events.family[collectives] = Family.COMMUNICATION


def _number(text: str) -> int:
    match = re.search(r"\d{1,18}", text)
    return int(match[0]) if match else 0


def memory_of(draft: JsonDraft) -> Memory:
    marks = draft.marks
    rows = np.flatnonzero(marks.name == draft.names.find("[memory]"))
    column = partial(draft.arguments.integers, marks, rows)
    return Memory(
        track=marks.track[rows],
        start=marks.start[rows],
        device=np.where(column("Device Type") == 0, -1, column("Device Id")),
        address=column("Addr"),
        size=column("Bytes"),
        allocated=column("Total Allocated"),
        reserved=column("Total Reserved"),
        is_reservation=np.zeros(len(rows), bool),
    )


def devices_of(draft: JsonDraft) -> list[Device]:
    return describe_devices(draft.field("deviceProperties", list) or draft.field("computeProperties", list) or [])


def base_time_of(draft: JsonDraft) -> int | None:
    return as_epoch_ns(draft.field("baseTimeNanoseconds", object))


def capture_of(draft: JsonDraft) -> Capture:
    events, names = draft.events, draft.names
    distributed: dict[str, Any] = draft.field("distributedInfo", dict) or {}
    rank = as_integer(distributed.get("rank"))
    versions = {name: draft.field(f"{name}_version", object) for name in _VERSION_FIELDS}
    versions |= {"nccl": distributed.get("nccl_version"), "backend": distributed.get("backend")}
    capture = Capture(
        "pytorch",
        PYTORCH.name,
        rank=rank if rank is not None and rank >= 0 else None,
        world_size=as_integer(distributed.get("world_size")),
        host=draft.field("host_name", str),
        versions={name: str(version) for name, version in versions.items() if version is not None},
        has_shapes=draft.has_argument("Input Dims", "Input dims"),
        has_stacks=draft.has_argument("Call stack"),
        counts_earlier_host_memory=False,
        lost_names=int(np.count_nonzero(events.name == names.find("unknown"))),
        missing_device_time=_why_device_time_is_missing(draft),
        argument_keys=dict(pytorch_names.ARGUMENT_KEYS),
    )
    capture.rank_source = None if capture.rank is None else "header"
    if capture.rank is None:
        _rank_from_collectives(draft, capture)
    options.note_enabled(draft, capture)
    return capture


def _rank_from_collectives(draft: JsonDraft, capture: Capture) -> None:
    """Sets the rank from collectives of the default group. In any other group, "Rank" is not the global rank."""
    events, arguments = draft.events, draft.arguments
    rows = np.flatnonzero(events.name == draft.names.find("record_param_comms"))
    groups = arguments.cells_of(events, rows, "Process Group Description")
    default = rows[groups == arguments.values.find('"default_pg"') * 2 + 1]
    ranks = np.unique(arguments.integers(events, default, "Rank"))
    if len(ranks) == 1 and ranks[0] >= 0:
        capture.rank, capture.rank_source = int(ranks[0]), "collectives"


def _why_device_time_is_missing(draft: JsonDraft) -> str | None:
    events = draft.events
    if len(events.timed(events.work)):
        return None
    if len(events.work):
        return say("no device event has a possible time")
    if draft.in_category("cuda_profiler_range").any():
        return say("the capture collected hardware counters, which replace kernel times")
    if any(track.process == _LEGACY_DEVICE for track in draft.tracks):
        return say("the legacy exporter records the ranges of operators, not kernels")
    launched = is_any(events.role, int(Role.LAUNCH), int(Role.GRAPH_LAUNCH)).any()
    if draft.is_cut and (launched or draft.field("deviceProperties", list) != []):
        return say("the file is cut before its device records, which are written last")
    return say("kernels were launched, but none was recorded") if launched else None


def links_of(draft: JsonDraft) -> Links:
    events, arguments = draft.events, draft.arguments
    operators = events.placed(events.of_kind(Kind.OP))

    def by_ids() -> tuple[Ids, tuple[Ids, Ids]]:
        rows = np.flatnonzero(events.kind >= int(Kind.RUNTIME))
        correlation = draft.scratch.full(len(events), UNKNOWN, np.int64)
        found = arguments.integers(events, rows, "correlation")
        correlation[rows] = np.where(found > 0, found, UNKNOWN)
        external = arguments.integers(events, rows, "External id", "external id")
        # PyTorch 2.0 copied the correlation into the external id, where it names the wrong operator.
        usable = (external > 0) & (external != found)
        rows, external, own = rows[usable], external[usable], arguments.integers(events, operators, "External id")
        return correlation, (rows, latest(events, operators, own, rows, external))

    linked, forward, step_numbers = side_by_side(
        by_ids, lambda: forward_operators(draft, operators), lambda: draft.step_numbers(r"#(\d+)"), rows=len(events)
    )
    return Links(*linked, forward=forward, step_numbers=step_numbers)
