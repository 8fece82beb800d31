"""Which files are Nsight Systems', from their names and first bytes."""

import re

from stepscope.model.format import bare_name

SQLITE = b"SQLite format 3\0"

_REPORT = b"NVIDIA Tegra Profiler Report"
_REPORT_ENDING = r"\.(nsys-rep|qdrep)\Z"
_OTHER_DATABASES = (
    (rb"rocpd_", "a rocpd database of rocprofv3; convert it to a Chrome trace first"),
    (rb"STRING_IDS|CANN_API|AscendTask", "an Ascend profiler database; open the trace_view.json of the same run"),
)


def is_report(path: str, head: bytes = b"") -> bool:
    return head.startswith(_REPORT) or (
        bool(re.search(_REPORT_ENDING, bare_name(path))) and not head.startswith(SQLITE)
    )


def export_of(report: str) -> str:
    """The path that `nsys export` and `nsys profile --export sqlite` give a report's export."""
    return re.sub(_REPORT_ENDING, "", bare_name(report)) + ".sqlite"


def name_of_other_database(schema: bytes) -> str | None:
    return next((name for sign, name in _OTHER_DATABASES if re.search(sign, schema)), None)


def may_hold_environment(path: str, head: bytes) -> bool:
    """A damaged export cannot be told from another database, so every one counts."""
    is_named = re.search(r"\.(qdstrm|sqlite(-wal|-journal)?)\Z", bare_name(path))
    return head.startswith(SQLITE) or is_report(path, head) or bool(is_named)
