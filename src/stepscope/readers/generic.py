"""Any Chrome trace whose producer is unknown: slices on tracks, with no claim about what they are."""

import numpy as np

from stepscope.model.arrays import UNKNOWN
from stepscope.model.trace import Capture, Links, Trace
from stepscope.readers.chrome.document import Document


def read(document: Document) -> tuple[Trace, Links]:
    document.join_pairs()
    trace = document.finish(Capture("chrome", "Chrome trace"), [])
    return trace, Links(np.full(len(trace.events), UNKNOWN))
