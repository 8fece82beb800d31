"""The trace viewer's JSON, written beside the protobuf. It has no wall clock, memory events or device properties."""

import re

import numpy as np

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.formats.editing import Editor
from stepscope.formats.xla import meaning
from stepscope.model.format import Probe
from stepscope.model.message import say
from stepscope.model.trace import Caveat, Links, Trace
from stepscope.sources.content import Content

# XProf's own viewer puts the host's name before a plane's, and a pid after it.
_PLANE = r'(?:[^"\s]{1,200} )?/(?:host:CPU|device:[GT]PU:\d+)(?: \(pid \d+\))?'
_EVENT_CAPS = (1_000_000, 5_000_000)  # by version; the earliest events are kept


def probe(content: Content) -> Probe | None:
    is_profile = re.search(rf'"name"\s*:\s*"{_PLANE}"'.encode(), content.head)
    return Probe(meaning.FORMAT, twin_key=meaning.twin_key(content.path)) if is_profile else None


def claims(draft: JsonDraft) -> bool:
    return any(re.fullmatch(_PLANE, name) for name in {track.process_name or "" for track in draft.tracks})


def read(draft: JsonDraft) -> list[tuple[Trace, Links]]:
    count = len(draft.events)
    draft.join_pairs()
    trace, links = meaning.interpret(Editor(draft), meaning.XplaneMetadata())
    if count in _EVENT_CAPS and not trace.capture.is_cut:
        trace.capture.last_good_ns = int(np.max(trace.events.start))
        message = say(
            "The JSON stops at the profiler's cap of {count:,} events, so the end of the recording is missing.",
            count=count,
        )
        advice = say("Open the .xplane.pb beside it, which has no cap, or raise TF_PROFILER_TRACE_VIEWER_MAX_EVENTS.")
        trace.capture.caveats.append(Caveat("event-cap", "warning", message, advice))
    return [(trace, links)]
