"""torch.profiler on an HPU: the bridge's merged dialect, and its Kineto one."""

import re

import numpy as np

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.formats.gaudi import TORCH, lanes, names, work
from stepscope.formats.pytorch import kineto
from stepscope.model.arrays import UNKNOWN, Array, is_any
from stepscope.model.format import Probe
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Device, Links, Trace, Track
from stepscope.sources.content import Content

_BRIDGE_PROCESSES = ("Synapse Logger", "Bridge Logs")


def probe(content: Content) -> Probe | None:
    if not re.search(rb'"hpu_op"|"/device:HPU:', content.head):
        return None
    return kineto.probe(content) or Probe("pytorch")


def claims(document: JsonDraft) -> bool:
    def uses(column: Array, text: str) -> bool:
        return (found := document.names.find(text)) >= 0 and bool((column == found).any())

    return (
        any(_is_synapse(track) or track.process_name in _BRIDGE_PROCESSES for track in document.tracks)
        or any(_is_hpu_process(document, track) for track in document.tracks)
        or uses(document.events.category, "hpu_op")
        or (uses(document.arguments.member_key, names.HARDWARE_EVENT) and kineto.claims(document))
        or any(re.search(r"(?i)gaudi|^HL-?\d", device.name or "") for device in kineto.devices_of(document))
    )


def read(document: JsonDraft) -> list[tuple[Trace, Links]]:
    engines, is_lane = _find_lanes(document)
    lanes.join_pairs(document, is_lane)
    if (are_memory := document.events.name == document.names.find("[memory]")).any():
        document.turn_into_instants(are_memory)
    kineto.classify(document)
    rows = _engine_events(document, is_lane)
    _classify_host(document)

    # The bridge calls its one card device 0, whichever it is. Only a file of several needs their own numbers.
    cards = lanes.cards_of(document, rows)
    numbers = np.unique(cards).tolist()
    lanes.put_on_engines(document, rows, cards if len(numbers) > 1 else np.zeros_like(cards), engines)
    document.memory = kineto.memory_of(document)
    capture = kineto.capture_of(document)
    capture.producer, capture.is_in_time_order = TORCH.name, False
    links = work.interpret(document, capture, kineto.links_of(document))
    return [(document.finish(capture, _devices(document, numbers), kineto.base_time_of(document)), links)]


def _is_synapse(track: Track) -> bool:
    return (track.name or "").startswith("Synapse/")


def _is_hpu_process(document: JsonDraft, track: Track) -> bool:
    return "/device:HPU" in f"{track.process_name} {document.process_labels.get(track.process)}"


def _find_lanes(document: JsonDraft) -> tuple[list[str | None], Array]:
    """Each track's engine family, and whether it is an engine's. Neither a category nor a process id tells."""
    events, texts = document.events, document.names

    def tracks_of(chosen: Array) -> Array:
        return np.bincount(events.track[chosen], minlength=len(document.tracks)) > 0

    has_kernels = tracks_of(is_any(events.category, texts.find("kernel"), texts.find("Kernel")))
    host_categories = ("cpu_op", "Operator", "python_function", "privateuse1_runtime", "Trace")
    has_calls = tracks_of(is_any(events.category, *map(texts.find, host_categories)))
    has_calls |= tracks_of(texts.classify(events.name, names.is_host_call, bool))
    hardware = lanes.argument_per_track(document, names.HARDWARE_EVENT)

    engines, is_lane = [], np.zeros(len(document.tracks), bool)
    for index, track in enumerate(document.tracks):
        in_device = track.process == "0" or _is_hpu_process(document, track)
        by_name = None if _is_synapse(track) else names.engine_in(track.name or "")
        engine = by_name or names.engine_in(hardware[index] or "") or names.engine_of_thread_number(track.thread)
        looks_like_one = has_kernels[index] or (engine is not None and in_device)
        is_lane[index] = hardware[index] is not None or (
            looks_like_one and not (_is_synapse(track) or has_calls[index])
        )
        engines.append(engine)
    return engines, is_lane


def _engine_events(document: JsonDraft, is_lane: Array) -> Array:
    """All that is on the lanes, but for a host thread's events where its number clashes with an engine's."""
    events = document.events
    rows = np.flatnonzero(np.pad(is_lane, (0, len(document.tracks) - len(is_lane)))[events.track])
    is_echo = events.category[rows] == document.names.find("gpu_user_annotation")
    is_host = (events.kind[rows] < int(Kind.RUNTIME)) & (events.kind[rows] != int(Kind.OTHER))
    is_host |= document.names.classify(events.name[rows], names.is_host_call, bool)
    is_host &= document.arguments.cells_of(events, rows, names.HARDWARE_EVENT) == UNKNOWN
    kept: Array = rows[~is_host & ~is_echo]
    return kept


def _classify_host(document: JsonDraft) -> None:
    """As if everything were the host's: a call named `memcpy...` has the category of a device's copy."""
    events = document.events
    events.kind[(events.kind > int(Kind.RUNTIME)) | (events.category == document.names.find("hpu_op"))] = Kind.RUNTIME
    rows = np.flatnonzero(is_any(events.kind, int(Kind.OP), int(Kind.ANNOTATION), int(Kind.OTHER)))
    role = document.names.classify(events.name[rows], names.role_of_bridge_function)
    events.role[rows[role != Role.NONE]] = role[role != Role.NONE]


def _devices(document: JsonDraft, cards: list[int]) -> list[Device]:
    """The bridge appends its entry to `deviceProperties`, with no id."""
    described = [Device(None), *kineto.devices_of(document)][-1]
    name = described.name or "Intel Gaudi"
    if len(cards) > 1:
        return [Device(card, name, described.memory_bytes, {"card": card}) for card in cards]
    is_stated = any(lanes.argument_per_track(document, "Device"))
    return [Device(0, name, described.memory_bytes, {"card": cards[0]} if cards and is_stated else {})]
