"""Files that sit beside traces and are mistaken for them. Each is refused by name."""

import re

_LOOKALIKES = (
    (
        rb'\A\s*\{(?=.*"nodes"\s*:\s*\[)(?=.*"(?:schema|start_ts|rf_id)"\s*:)',
        "a PyTorch execution trace (a graph of operators, with no times); "
        "open the profiler trace that was recorded with it",
    ),
    (
        rb"\A\s*\[\s*\[\s*-?\d+\s*,\s*-?\d+\s*,\s*(?:-?\d+\s*,\s*-?\d+\s*\]|-?\d+\s*,\s*-?\d+\s*,)",
        "a PyTorch memory timeline; open the file from export_chrome_trace, recorded with profile_memory=True",
    ),
    (
        rb"\A\s*\[\s*\[[\d\s,]*\]\s*,\s*\[\s*\[\s*\d",
        "a PyTorch memory timeline; open the file from export_chrome_trace, recorded with profile_memory=True",
    ),
    (rb'\A\s*\{\s*"rocprofiler-sdk-tool"', "rocprofv3's own JSON; convert it to a Chrome trace first"),
    (rb'\A\s*\[\s*\{\s*"id"\s*:\s*\d+\s*,\s*"(?:model_name|timestamps)"', "a Triton Inference Server request trace"),
    (rb"\A\x80[\x02-\x05].{0,64}(?:segments|device_traces)", "a PyTorch memory snapshot; open it in memory_viz"),
)


def name_of_lookalike(head: bytes) -> str | None:
    if b'"traceEvents"' in head:
        return None
    head = head.removeprefix(b"\xef\xbb\xbf")
    return next((name for pattern, name in _LOOKALIKES if re.match(pattern, head, re.DOTALL)), None)
