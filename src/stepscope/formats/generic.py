"""Any Chrome trace whose producer is unknown: slices on tracks, with no claim about what they are."""

import re

import numpy as np

from stepscope.formats.chrome.document import Document
from stepscope.formats.probe import Probe
from stepscope.model.arrays import UNKNOWN
from stepscope.model.trace import Capture, Links, Trace
from stepscope.sources.content import Content


def probe(content: Content) -> Probe | None:
    is_trace = re.search(rb'"traceEvents"\s*:\s*\[|"ph"\s*:\s*"."', content.head)
    return Probe("chrome") if is_trace else None


def claims(document: Document) -> bool:
    return True


def read(document: Document) -> tuple[Trace, Links]:
    document.join_pairs()
    trace = document.finish(Capture("chrome", "Chrome trace"), [])
    return trace, Links(np.full(len(trace.events), UNKNOWN))
