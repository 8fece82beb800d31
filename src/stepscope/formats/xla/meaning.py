"""Interprets an XLA profile, read from either protobuf or JSON."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stepscope.formats.draft import as_epoch_ns
from stepscope.formats.editing import Editor
from stepscope.formats.inferred_waits import add_thread_waits
from stepscope.formats.slices import outermost
from stepscope.formats.xla import JAX, TENSORFLOW, XLA, cpu, devices, host, launches
from stepscope.model.arguments import as_integer
from stepscope.model.arrays import UNKNOWN, Ids
from stepscope.model.format import Producer, bare_name
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import say
from stepscope.model.texts import Texts
from stepscope.model.trace import Capture, Caveat, Device, Links, Trace

FORMAT = "xla"
_ARGUMENT_KEYS = {
    **{key: [key] for key in ("grid", "block", "registers", "shared_memory", "occupancy_percent", "bytes")},
    "correlation": ["correlation_id"],
    "flops": ["model_flops", "flops"],
    "moved_bytes": ["raw_bytes_accessed", "bytes_accessed"],
    "result": ["shape_with_layout"],
}


@dataclass(frozen=True)
class XplaneMetadata:
    """What the protobuf records and the JSON does not."""

    stats: dict[str, dict[str, Any]] = field(default_factory=dict)  # by plane
    host: str | None = None
    complaints: list[str] = field(default_factory=list)


def twin_key(path: str) -> str:
    return re.sub(r"\.(xplane\.pb|trace\.json)$", "", bare_name(path))


def interpret(editor: Editor, profile: XplaneMetadata) -> tuple[Trace, Links]:
    draft = editor.draft
    work = devices.find_work(editor)
    threads = np.flatnonzero(draft.on_tracks(devices.is_host))
    producer = _producer(editor, threads, work)
    host.classify(editor, threads, len(work.rows) > 0)
    draft.memory = host.memory_of(editor, threads)
    launch, correlation = launches.launches_of(editor, threads, work)
    caveats = list(_caveats(editor, profile, work, add_thread_waits(editor, work.rows, launch)))
    _mark_device_steps(editor, is_launched=bool((launch >= 0).any()))
    operators = devices.add_operators(editor, work, launch)

    events = editor.events
    is_kernel = events.kind[work.rows] == int(Kind.KERNEL)
    family = np.array([each.family for each in work.meanings], np.uint8)[work.meaning]
    links = Links(
        np.pad(correlation, (0, len(events) - len(correlation)), constant_values=UNKNOWN),
        operators=operators,
        launches=(work.rows, launch),
        families=(work.rows[is_kernel], family[is_kernel]),
        step_numbers=draft.step_numbers(r"(?<!\d)(\d{1,18})$"),
    )
    stats = {key: value for each in profile.stats.values() for key, value in each.items()}
    capture = Capture(
        FORMAT,
        producer.name,
        host=profile.host,
        versions={key.removesuffix("_version"): str(value) for key, value in stats.items() if key.endswith("_version")},
        has_shapes=len(editor.having(work.rows, "shape_with_layout")) > 0,
        missing_device_time=None if len(work.rows) else _why_device_time_is_missing(editor, profile, threads),
        argument_keys=dict(_ARGUMENT_KEYS),
        is_in_time_order=False,  # but by plane and line
        recorded_roles=[int(Role.COMPILATION)] if producer is JAX else [],
        caveats=caveats,
    )
    if profile.stats:
        draft.header = Texts.of([f'"planes": {json.dumps(profile.stats)}'])
    began = as_epoch_ns(stats.get("profile_start_time"))
    return draft.finish(capture, _devices(editor, profile, work), began), links


def _producer(editor: Editor, threads: Ids, work: devices.DeviceWork) -> Producer:
    if len(editor.named(threads, lambda name: re.fullmatch(host.PROGRAM, name))):
        return JAX
    if len(editor.named(threads, lambda name: re.match("Eager(Local)?Execute|ExecutorState::|SessionRun|TFE_", name))):
        return TENSORFLOW
    return JAX if any(each.operator.startswith(("jit(", "pjit(", "pmap(")) for each in work.meanings) else XLA


def _mark_device_steps(editor: Editor, *, is_launched: bool) -> None:
    """Uses the device's "Steps" track if the host marks none, unless their lengths show that they are mere programs."""
    events = editor.events
    if not is_launched:
        events.role[devices.rows_named(editor, "XLA Modules")] = Role.PROGRAM
    rows = outermost(events, devices.rows_named(editor, "Steps"))
    if len(rows) and not len(events.of_kind(Kind.STEP)):
        rows = rows[events.track[rows] == np.bincount(events.track[rows]).argmax()]
        short, long = np.percentile(events.duration[rows], (25, 90))
        if len(rows) > 1 and 5 * short >= long:
            events.kind[rows] = Kind.STEP


def _devices(editor: Editor, profile: XplaneMetadata, work: devices.DeviceWork) -> list[Device]:
    described = []
    for number in {track.device for track in editor.draft.tracks if track.device is not None}:
        is_cpu = any(track.process == f"{cpu.PLANE}{number}" for track in editor.draft.tracks)
        plane = cpu.PLANE if is_cpu else work.planes[number]
        stats = dict(profile.stats.get(plane, {}))
        kind = f"{stats.get('device_vendor', '')} {plane.partition('/device:')[2].partition(':')[0]}".strip()
        major, minor = (as_integer(stats.get(f"compute_cap_{part}")) for part in ("major", "minor"))
        peaks = (stats.get(f"peak_{what}_per_second") for what in ("teraflops", "hbm_bw_gigabytes"))
        tflops, gbps = (peak if isinstance(peak, float) else None for peak in peaks)
        described.append(
            Device(
                number,
                str(stats.pop("gpu_device_name", None) or stats.pop("device_type_string", None) or kind),
                as_integer(stats.pop("memory_size", None)),
                stats,
                capability=f"{major}.{abs(minor or 0)}" if major else None,
                processors=as_integer(stats.get("core_count")),
                peak_tflops=tflops,
                peak_gbps=gbps,
            )
        )
    return described


def _why_device_time_is_missing(editor: Editor, profile: XplaneMetadata, threads: Ids) -> str | None:
    """The reason, if the host used a device. Planes do not tell: they are written for unused devices too."""
    used = r".*:XLA GPU module|GpuExecutable::.*|tpu::System::Execute.*|DoEnqueue\w*Program|TpuExecuteOp"
    used += r"|PjRtStreamExecutorLoadedExecutable::Execute.*"
    is_used = len(editor.having(threads, "correlation_id")) or len(editor.named(threads, re.compile(used).fullmatch))
    planes = [*profile.stats, *(track.process_name or "" for track in editor.draft.tracks)]
    if not is_used and any(re.search("/device:[GT]PU:", plane) for plane in planes):
        # A program ran, and none of its operators did on the host.
        is_used = len(editor.events.with_role(Role.PROGRAM)) and not len(editor.having(threads, "long_name"))
    return say("the host gave a device work, but none was recorded") if is_used else None


def _caveats(
    editor: Editor, profile: XplaneMetadata, work: devices.DeviceWork, inferred_waits: int
) -> Iterator[Caveat]:
    for text in list(dict.fromkeys(profile.complaints))[:5]:
        yield Caveat("profiler-message", "warning", say("The profiler reports: {text}", text=text[:500]))
    if len(editor.named(devices.rows_named(editor, ".*"), lambda name: name == "Trace Buffers Dropped")):
        message = say("The device's trace buffers overflowed, so it was busier than it looks.")
        yield Caveat("dropped-events", "warning", message, say("Record fewer steps."))
    if inferred_waits:
        message = say("Some waits left no event, and are inferred: a thread was silent until the device had finished.")
        yield Caveat("inferred-waits", "note", message)
    if any(each.is_async_part for each in work.meanings):
        message = say(
            "An asynchronous collective counts only while the device starts it or waits for it, so the part that "
            "compute hid is unknown."
        )
        yield Caveat("asynchronous-collectives", "note", message)
    if any(each.operator == "command_buffer" for each in work.meanings):
        message = say("Kernels that ran from a command buffer do not name their operators.")
        yield Caveat("command-buffers", "note", message, say("Record with XLA_FLAGS=--xla_gpu_enable_command_buffer=."))
