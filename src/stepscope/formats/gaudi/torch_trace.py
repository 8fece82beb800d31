"""torch.profiler on an HPU: the bridge's merged dialect, and its Kineto one."""

import re

import numpy as np

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.formats.gaudi import TORCH, lanes, names, work
from stepscope.formats.pytorch import kineto
from stepscope.model.arrays import UNKNOWN, Ids, Mask, is_any
from stepscope.model.format import Probe
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Device, Links, Trace, Track
from stepscope.sources.content import Content

_BRIDGE_PROCESSES = ("Synapse Logger", "Bridge Logs")


def probe(content: Content) -> Probe | None:
    if not re.search(rb'"hpu_op"|"/device:HPU:', content.head):
        return None
    return kineto.probe(content) or Probe("pytorch")


def claims(draft: JsonDraft) -> bool:
    return (
        any(_is_synapse(track) or track.process_name in _BRIDGE_PROCESSES for track in draft.tracks)
        or any(_is_hpu_process(draft, track) for track in draft.tracks)
        or bool(draft.in_category("hpu_op").any())
        or (draft.has_argument(names.HARDWARE_EVENT) and kineto.claims(draft))
        or any(re.search(r"(?i)gaudi|^HL-?\d", device.name or "") for device in kineto.devices_of(draft))
    )


def read(draft: JsonDraft) -> list[tuple[Trace, Links]]:
    engines, is_lane = _find_lanes(draft)
    lanes.join_pairs(draft, is_lane)
    draft.turn_into_instants("[memory]")
    kineto.classify(draft)
    rows = _engine_events(draft, is_lane)
    _classify_host(draft)

    # The bridge calls its one card device 0, whichever it is. Only a file of several needs their own numbers.
    cards = lanes.cards_of(draft, rows)
    numbers = np.unique(cards).tolist()
    lanes.put_on_engines(draft, rows, cards if len(numbers) > 1 else np.zeros_like(cards), engines)
    draft.memory = kineto.memory_of(draft)
    capture = kineto.capture_of(draft)
    capture.producer, capture.is_in_time_order = TORCH.name, False
    of_pytorch = kineto.links_of(draft)
    links = work.interpret(draft, capture)
    links.forward, links.step_numbers = of_pytorch.forward, of_pytorch.step_numbers
    return [(draft.finish(capture, _devices(draft, numbers), kineto.base_time_of(draft)), links)]


def _is_synapse(track: Track) -> bool:
    return (track.name or "").startswith("Synapse/")


def _is_hpu_process(draft: JsonDraft, track: Track) -> bool:
    return "/device:HPU" in f"{track.process_name} {draft.process_labels.get(track.process)}"


def _find_lanes(draft: JsonDraft) -> tuple[list[str | None], Mask]:
    """Each track's engine family, and whether it is an engine's. Neither a category nor a process id tells."""
    events, texts = draft.events, draft.names

    def tracks_of(chosen: Mask) -> Mask:
        return np.bincount(events.track[chosen], minlength=len(draft.tracks)) > 0

    has_kernels = tracks_of(draft.in_category("kernel", "Kernel"))
    host_categories = ("cpu_op", "Operator", "python_function", "privateuse1_runtime", "Trace")
    has_calls = tracks_of(draft.in_category(*host_categories))
    has_calls |= tracks_of(texts.classify(events.name, names.is_host_call, bool))
    hardware = lanes.argument_per_track(draft, names.HARDWARE_EVENT)

    engines, is_lane = [], np.zeros(len(draft.tracks), bool)
    for index, track in enumerate(draft.tracks):
        in_device = track.process == "0" or _is_hpu_process(draft, track)
        engine = names.engine_in(None if _is_synapse(track) else track.name, hardware[index])
        engine = engine or names.engine_of_thread_number(track.thread)
        is_host = _is_synapse(track) or has_calls[index]
        looks_like_engine = has_kernels[index] or (engine is not None and in_device)
        is_lane[index] = hardware[index] is not None or (looks_like_engine and not is_host)
        engines.append(engine)
    return engines, is_lane


def _engine_events(draft: JsonDraft, is_lane: Mask) -> Ids:
    """The events on engines' tracks, except those of a host thread whose id clashes with an engine's."""
    events = draft.events
    rows = np.flatnonzero(np.pad(is_lane, (0, len(draft.tracks) - len(is_lane)))[events.track])
    is_echo = events.category[rows] == draft.names.find("gpu_user_annotation")
    is_host = (events.kind[rows] < int(Kind.RUNTIME)) & (events.kind[rows] != int(Kind.OTHER))
    is_host |= draft.names.classify(events.name[rows], names.is_host_call, bool)
    is_host &= draft.arguments.cells_of(events, rows, names.HARDWARE_EVENT) == UNKNOWN
    kept: Ids = rows[~is_host & ~is_echo]
    return kept


def _classify_host(draft: JsonDraft) -> None:
    """Gives events host kinds, since a call named `memcpy...` has a copy's category. Engines are classified later."""
    events = draft.events
    events.kind[(events.kind > int(Kind.RUNTIME)) | (draft.in_category("hpu_op"))] = Kind.RUNTIME
    rows = np.flatnonzero(is_any(events.kind, int(Kind.OP), int(Kind.ANNOTATION), int(Kind.OTHER)))
    role = draft.names.classify(events.name[rows], names.role_of_bridge_function)
    events.role[rows[role != Role.NONE]] = role[role != Role.NONE]


def _devices(draft: JsonDraft, cards: list[int]) -> list[Device]:
    """A device per card, described by the entry that the bridge appends to `deviceProperties` without an id."""
    described = [Device(None), *kineto.devices_of(draft)][-1]
    name = described.name or "Intel Gaudi"
    if len(cards) > 1:
        return [Device(card, name, described.memory_bytes, {"card": card}) for card in cards]
    is_stated = any(lanes.argument_per_track(draft, "Device"))
    return [Device(0, name, described.memory_bytes, {"card": cards[0]} if cards and is_stated else {})]
