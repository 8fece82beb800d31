"""The Synapse profiler's timeline: Chrome trace JSON in which a process is an engine family and a thread an engine."""

import re

import numpy as np

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.formats.gaudi import SYNAPSE, lanes, names, work
from stepscope.model.format import Probe
from stepscope.model.kinds import Kind
from stepscope.model.trace import Capture, Links, Trace
from stepscope.sources.content import Content

_FORMAT = "gaudi-timeline"
_PROCESS = r"\*{1,3} ?(Host|MME|TPC|[EPK]?DMA|NIC)\b"
_HOST_CATEGORY = "Host API"


def probe(content: Content) -> Probe | None:
    signs = rf'"name"\s*:\s*"{_PROCESS}|"cat"\s*:\s*"{_HOST_CATEGORY}"'
    return Probe(_FORMAT) if re.search(signs.encode(), content.head) else None


def claims(draft: JsonDraft) -> bool:
    has_process = any(re.match(_PROCESS, track.process_name or "") for track in draft.tracks)
    return has_process or bool(draft.in_category(_HOST_CATEGORY).any())


def read(draft: JsonDraft, format: str = _FORMAT) -> list[tuple[Trace, Links]]:
    engines = _engines(draft)
    lanes.join_pairs(draft, np.array([engine is not None for engine in engines], bool))
    events, tracks = draft.events, draft.tracks
    engines += [None] * (len(tracks) - len(engines))
    is_host = draft.on_tracks(lambda track: _is_host(track.process_name))
    is_host |= draft.in_category(_HOST_CATEGORY)
    events.kind[is_host] = Kind.RUNTIME
    rows = np.flatnonzero(np.array([engine is not None for engine in engines], bool)[events.track] & ~is_host)
    lanes.put_on_engines(draft, rows, lanes.cards_of(draft, rows), engines)
    capture = Capture(format, SYNAPSE.name, is_in_time_order=False)
    links = work.interpret(draft, capture)
    return [(draft.finish(capture, work.describe_cards(draft)), links)]


def _is_host(process_name: str | None) -> bool:
    return bool(re.match(r"\**\s*Host\b", process_name or ""))


def _engines(draft: JsonDraft) -> list[str | None]:
    """Each track's engine family or None, from the name of its process, else of its thread or hardware event."""
    hardware = lanes.argument_per_track(draft, names.HARDWARE_EVENT)
    return [
        None if _is_host(track.process_name) else names.engine_in(track.process_name, track.name, event)
        for track, event in zip(draft.tracks, hardware, strict=True)
    ]
