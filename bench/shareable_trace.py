"""Saves what torch's profiler recorded, without the names of the machine and its folders."""

import gzip
import json
from pathlib import Path

from torch.profiler import profile


def save_shareable(profiler: profile, path: Path) -> dict:
    """Writes `path` with `.gz` added, and returns the trace."""
    profiler.export_chrome_trace(str(path))
    trace = json.loads(path.read_text())
    path.unlink()
    for private in ("host_name", "traceName"):
        trace.pop(private, None)
    path.with_suffix(".json.gz").write_bytes(gzip.compress(json.dumps(trace, separators=(",", ":")).encode(), mtime=0))
    return trace
