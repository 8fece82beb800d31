"""Any Chrome trace whose producer is unknown: slices on tracks, with no claim about what they are."""

import re

import numpy as np

from stepscope.formats.chrome import GENERIC
from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.model.arrays import UNKNOWN
from stepscope.model.format import GENERIC_FORMAT, Probe
from stepscope.model.trace import Capture, Links, Trace
from stepscope.sources.content import Content


def probe(content: Content) -> Probe | None:
    is_trace = re.search(rb'"traceEvents"\s*:\s*\[|"ph"\s*:\s*"."', content.head)
    return Probe(GENERIC_FORMAT) if is_trace else None


def claims(draft: JsonDraft) -> bool:
    return True


def read(draft: JsonDraft) -> list[tuple[Trace, Links]]:
    draft.join_pairs()
    trace = draft.finish(Capture(GENERIC_FORMAT, GENERIC.name), [])
    return [(trace, Links(np.full(len(trace.events), UNKNOWN)))]
