"""Which files are Nsight Systems', from their names and first bytes."""

import re

from stepscope.model.format import bare_name

SQLITE = b"SQLite format 3\0"

_REPORT = b"NVIDIA Tegra Profiler Report"
_REPORT_ENDING = r"\.(nsys-rep|qdrep)\Z"


def is_report(path: str, head: bytes = b"") -> bool:
    return head.startswith(_REPORT) or (
        bool(re.search(_REPORT_ENDING, bare_name(path))) and not head.startswith(SQLITE)
    )


def export_of(report: str) -> str:
    """The path that `nsys export` and `nsys profile --export sqlite` give a report's export."""
    return re.sub(_REPORT_ENDING, "", bare_name(report)) + ".sqlite"


def may_hold_environment(path: str, head: bytes) -> bool:
    """Whether it may be a report or an export. Every SQLite file counts, since a damaged export looks like any."""
    is_named = re.search(r"\.(qdstrm|sqlite(-wal|-journal)?)\Z", bare_name(path))
    return head.startswith(SQLITE) or is_report(path, head) or bool(is_named)
