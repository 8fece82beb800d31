"""torch_npu's `trace_view.json`: PyTorch's operators, with msprof's timeline of CANN and the device appended."""

import re

import numpy as np

from stepscope.formats.ascend import MSPROF, TORCH, TRACE_NAME, launches, names, sidecars, tasks
from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.formats.editing import Editor
from stepscope.formats.inferred_waits import add_process_waits
from stepscope.formats.pytorch import kineto
from stepscope.model.arguments import as_integer
from stepscope.model.arrays import UNKNOWN, Ids, present
from stepscope.model.format import Probe, bare_name
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import say
from stepscope.model.trace import Capture, Caveat, Device, Links, Trace
from stepscope.sources.content import Content

_SIGNS = (
    rb'"Ascend Hardware"|"async_(npu|task_queue)"|"AscendCL@|"HostToDevice\d'
    rb'|"ts"\s*:\s*"[\d.]+",\s*"dur"\s*:\s*[\d.]+,\s*"cat"\s*:\s*"cpu_op"'
)
_ARGUMENT_KEYS = {
    "stream": ["Physic Stream Id", "Stream Id"],
    "bytes": ["size(B)"],
    "engine": [tasks.ENGINE_KEY],
    "operation": [tasks.TYPE_KEY],
    "ticket": [launches.TICKET_KEY],
}
_LEVEL_1 = say(
    "Record with experimental_config=torch_npu.profiler._ExperimentalConfig("
    "profiler_level=torch_npu.profiler.ProfilerLevel.Level1)."
)


def probe(content: Content) -> Probe | None:
    return Probe("ascend", sidecars.read(content.source).rank) if _shows_signs(content) else None


def _shows_signs(content: Content) -> bool:
    is_named = bare_name(content.path.rpartition("/")[2]) == TRACE_NAME
    return bool(re.search(_SIGNS, content.head)) or (is_named and b'"cpu_op"' in content.head)


def claims(draft: JsonDraft) -> bool:
    processes = {track.process_name for track in draft.tracks}
    if processes & {*names.TASK_PROCESSES, *names.CALL_PROCESSES}:
        return True
    if draft.in_category("enqueue").any() and kineto.claims(draft):
        return True
    # Operators come first, so a cut file may hold nothing else.
    return not len(draft.header) and _shows_signs(draft.content)


def read(draft: JsonDraft) -> list[tuple[Trace, Links]]:
    facts = sidecars.read(draft.content.source)
    draft.join_pairs()
    kineto.classify(draft)
    device_of = _devices_of_tracks(draft)
    cann_calls = _join_threads(draft, device_of)
    editor = Editor(draft)
    launches.classify_calls(editor, cann_calls)
    editor.rewrite_argument("Input Dims", lambda text: [_shape(part) for part in text.split(";")])
    editor.rewrite_argument("Input type", lambda text: [part.strip() for part in text.split(";")])

    task_rows, families = tasks.interpret(editor, facts)
    links = kineto.links_of(draft)
    links.families = families
    work, launch = launches.link(editor, cann_calls, task_rows, links)
    rows = np.flatnonzero(device_of[draft.events.track] >= 0)
    devices = _devices(draft, device_of)
    draft.put_on_devices(rows, device_of[draft.events.track[rows]])

    capture = _capture(draft, facts)
    if len(work) and not len(cann_calls):
        count = add_process_waits(editor, work, launch)
        links.correlation = np.append(links.correlation, np.full(count, UNKNOWN))
        message = say(
            "No CANN calls were recorded, as at level 0. The host's waits for the device are inferred from when it "
            "fell silent, and short ones are missed."
        )
        capture.caveats.append(Caveat("inferred-waits", "note", message, _LEVEL_1))
    return [(draft.finish(capture, devices), links)]


def _shape(text: str) -> list[int]:
    sizes = [as_integer(size) for size in text.split(",")]
    return [] if None in sizes else [size or 0 for size in sizes]


def _devices_of_tracks(draft: JsonDraft) -> Ids:
    """Each track's device, or -1. Recent versions label it; before that it was packed into the process id."""
    tracks, labels = draft.tracks, draft.process_labels
    threads = {as_integer(track.thread) for track in tracks if not labels.get(track.process, "").startswith("NPU")}
    threads |= {as_integer(track.process) for track in tracks}
    hardware = {track.process for track in tracks if track.process_name in names.TASK_PROCESSES}

    def number(process: str) -> int:
        if stated := re.fullmatch(r"NPU (\d{1,4})", labels.get(process, "")):
            return int(stated[1])
        packed = as_integer(process) or 0
        if packed >= 1024 and packed >> 10 in threads:
            return packed & 31
        if len(hardware) == 1 and process not in hardware:
            return number(*hardware)
        return packed % 100 if 0 <= packed < 1024 or len(hardware) > 1 else 0

    known = (*names.TASK_PROCESSES, *names.COLLECTIVE_PROCESSES, names.OVERLAP_PROCESS)
    on_device = [track.process_name in known or labels.get(track.process, "").startswith("NPU") for track in tracks]
    return np.array([number(track.process) if on else -1 for track, on in zip(tracks, on_device, strict=True)], int)


def _join_threads(draft: JsonDraft, device_of: Ids) -> Ids:
    """Moves CANN's calls, which the file lists apart, to the Python threads that made them. Returns those calls."""
    events, marks, tracks = draft.events, draft.marks, draft.tracks
    is_cann = np.array([track.process_name in names.CALL_PROCESSES for track in tracks], bool)
    cann_calls = np.flatnonzero(is_cann[events.track])
    own = draft.in_category("cpu_op", "enqueue", "dequeue")
    homes: dict[str, list[int]] = {}
    for index in present(events.track[own], len(tracks)).tolist():
        homes.setdefault(tracks[index].thread, []).append(index)
    home = np.arange(len(tracks), dtype=events.track.dtype)
    for index, track in enumerate(tracks):
        # At level 0 CANN's process has no name, and holds only the starts of flows.
        if device_of[index] < 0 and (is_cann[index] or track.process_name is None):
            same = homes.get(track.thread, [])
            home[index] = same[0] if len(same) == 1 else index
    events.track, marks.track = home[events.track], home[marks.track]

    collects = draft.on_tracks(lambda track: track.process_name == "Python GC")
    events.kind[collects], events.role[collects] = Kind.ANNOTATION, Role.GARBAGE_COLLECTION
    return cann_calls


def _devices(draft: JsonDraft, device_of: Ids) -> list[Device]:
    marks = draft.marks
    rows = np.flatnonzero(marks.name == draft.names.find("APP/HBM"))
    kibibytes = draft.arguments.as_floats(draft.arguments.cells_of(marks, rows, "KB"))
    usable = (kibibytes > 0) & (kibibytes < 2**40)
    devices = []
    for number in np.unique(device_of[device_of >= 0]).tolist():
        samples = kibibytes[usable & (device_of[marks.track[rows]] == number)]
        devices.append(Device(number, "Ascend NPU", sampled_bytes=int(samples.max() * 1024) if len(samples) else None))
    return devices


def _capture(draft: JsonDraft, facts: sidecars.Sidecars) -> Capture:
    events, capture = draft.events, kineto.capture_of(draft)
    has_operators = bool(draft.in_category("cpu_op").any())
    capture.format, capture.producer = "ascend", (TORCH if has_operators else MSPROF).name
    capture.is_in_time_order = False
    capture.argument_keys |= _ARGUMENT_KEYS
    capture.versions |= facts.versions | ({"profiler_level": facts.level} if facts.level else {})
    capture.world_size = facts.world_size
    capture.rank, capture.rank_source = facts.rank, None if facts.rank is None else "header"
    if len(events.work) and not has_operators and not len(events.of_kind(Kind.RUNTIME)):
        capture.launch_evidence = None
    for name in facts.unreadable:
        message = say("{name} beside the trace cannot be read, so what it says of the job is unknown.", name=name)
        capture.caveats.append(Caveat("unreadable-sidecar", "note", message))
    return capture
