"""Every view from the cache, beside a cold `summary`, on the generated trace."""

import tempfile
from functools import partial
from pathlib import Path

from generate import write_trace
from measure import STEPSCOPE, WORK, interleaved, measure, report

from stepscope.engine.registry import ANALYSES

if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        write_trace(trace := Path(name) / "worker.pt.trace.json")
        measure([STEPSCOPE, "summary", trace], cache=(cache := Path(name) / "cache"))
        cases = {"cold summary": partial(measure, [STEPSCOPE, "summary", trace])}
        cases |= {view: partial(measure, [STEPSCOPE, view, trace], cache=cache) for view in ANALYSES}
        report(interleaved(cases, rounds=3), "cold summary")
