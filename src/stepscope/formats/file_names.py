"""What the names that producers give their files say about worker, rank and time."""

import os
import re
from dataclasses import dataclass
from datetime import UTC, datetime

from stepscope.sources.source import Source

_PACKAGING = r"(\.(gz|gzip|zst|zstd|tmp))*$"
_PATTERNS = (
    r"(?P<worker>.+)_time_(?P<stamp>.+)\.paddle_trace\.(json|pb)",
    r"(?P<worker>rank-\d+)\.(?P<stamp>[A-Z][a-z]{2}(_\d\d){4})\.\d+\.pt\.trace\.json",
    r"(?P<stamp>\d{10,19})-(?P<worker>rank-\d+)(\.\d+)?\.pt\.trace\.json",  # vLLM
    r"(?P<worker>.+)\.(?P<stamp>\d+)\.pt\.trace\.json",
    r"(?P<stamp>.*?)-?(?P<worker>TP-\d+(-[A-Z]P-\d+)*)(?P<stage>-[A-Z]+)?\.trace\.json",  # SGLang
    r"(?P<worker>.+?)(\.(pt|trace|xplane|paddle_trace|json|pb|hltv|csv|xlsx|sqlite))*",
)
# Producers that give each recording folders of its own. Each pattern is the end of a path, after the folder of the run,
# and has the groups `worker` and `stamp`.
_XPROF_FOLDER = r"(train/)?plugins/profile/(?P<stamp>[^/]+)/"
_ASCEND_SIDECARS = r"profiler_(info(_\d+)?|metadata)\.json"
_LAYOUTS = (
    _XPROF_FOLDER + r"(?P<worker>[^/]+)\.(xplane\.pb|(?<!\.pt\.)trace\.json)",
    r"(?P<worker>[^/]+?)(_(?P<stamp>\d{14,20}))?(_ascend_(pt|ms))?/ASCEND_PROFILER_OUTPUT/trace_view\.json",
)
# What such producers put beside a trace: summaries of it, and copies for other viewers.
_COMPANIONS = (
    _XPROF_FOLDER + r"([^/]+(?<!\.xplane)\.pb|[^/]*(memory_profile|perfetto_trace)\.json)",
    r"ASCEND_PROFILER_OUTPUT/(communication\w*\.json|[^/]+\.(csv|db|done))",
    r"[^/]+_ascend_(pt|ms)/(PROF_[^/]+|FRAMEWORK|logs)/.+",
    _ASCEND_SIDECARS,
)
_TRACE = r"trace_view\.json|.*(\.trace\.json|\.xplane\.pb|\.paddle_trace\.(json|pb)|\.hltv)"
_UNSUPPORTED = {
    r".*\.(pftrace|perfetto-trace)": "a Perfetto protobuf trace",
}
_DATA = r".*\.(json|pb|sqlite|db|raw|nsys-rep|qdrep)"
_NEVER_TRACES = (
    r".*\.(py[cio]?|[cho]|cu|[ch]pp|so|md|rst|html|css|js|sh|ya?ml|toml|png|jpe?g|svg|pdf|wav|mp[34]|np[yz]|pth?|ckpt"
    r"|safetensors|pdparams|pdopt|onnx|parquet|stepscope-cache|stepscope-partial)|.*\.tfevents\..*|\._.*"
)


@dataclass(frozen=True)
class FileName:
    worker: str
    stamp: str = ""  # orders a worker's recordings
    seconds: float | None = None  # the stamp as a date, if it is one
    rank: int | None = None
    folders: int = 0  # how many of the folders above the file are its producer's, and so no part of the run's name


def bare(name: str) -> str:
    """Without the endings of compression, and of Kineto's file in progress."""
    return re.sub(_PACKAGING, "", name, count=1) or name


def _ending(patterns: tuple[str, ...], path: str) -> re.Match[str] | None:
    return next(filter(None, (re.search(rf"(?<![^/])(?:{pattern})\Z", bare(path)) for pattern in patterns)), None)


def parse(path: str) -> FileName:
    """`path` is absolute, or else just a name."""
    name, layout = bare(path.rpartition("/")[2]), _ending(_LAYOUTS, path)
    parts = (layout or next(filter(None, (re.fullmatch(each, name, re.DOTALL) for each in _PATTERNS)))).groupdict()
    worker, stamp = parts["worker"], parts.get("stamp") or ""
    rank = re.search(r"(?<![a-z])(?<!local[_-])rank[-_]?(\d{1,9})(?!\d)", worker.lower()) or re.fullmatch(
        r"TP-(\d{1,9})", worker
    )
    folders = layout[0].count("/") if layout else 0
    return FileName(
        worker, stamp + (parts.get("stage") or ""), _seconds(stamp), int(rank[1]) if rank else None, folders
    )


def _seconds(stamp: str) -> float | None:
    if re.fullmatch(r"[12]\d{9}(\.\d+|\d{3}|\d{6}|\d{9})?", stamp):
        return float(f"{stamp[:10]}.{stamp[10:].lstrip('.')}0")
    if packed := re.fullmatch(r"(20\d\d)(\d\d)(\d\d)(\d\d)(\d\d)(\d\d)(\d{3})?", stamp):
        stamp = "-".join(packed.groups("0")) + "000"
    try:
        year, month, day, hour, minute, second, *rest = map(int, re.split(r"[-_:]", stamp))
        return datetime(year, month, day, hour, minute, second, rest[0] if rest else 0, UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def promises_trace(name: str) -> bool:
    return bool(re.fullmatch(_TRACE, bare(name), re.DOTALL))


def might_be_mistaken_for_trace(name: str) -> bool:
    return bool(re.fullmatch(_DATA, bare(name), re.DOTALL))


def is_never_trace(name: str) -> bool:
    """Spares opening every source file and checkpoint under a directory."""
    return bool(re.fullmatch(_NEVER_TRACES, name, re.DOTALL))


def is_companion(path: str) -> bool:
    return _ending(_COMPANIONS, path) is not None


def sidecars_of(source: Source) -> list[Source]:
    """The small files that say what a trace does not, such as its rank. They are part of what is cached."""
    if bare(source.path.rpartition("/")[2]) != "trace_view.json":
        return []
    path = source.path if source.is_remote else os.path.abspath(source.path)
    is_in_place = path.rpartition("/")[0].endswith("/ASCEND_PROFILER_OUTPUT")
    return source.neighbours(_ASCEND_SIDECARS, int(is_in_place))


def sidecar_stamps(source: Source) -> str:
    return "".join(f" {each.identity} {each.stamp}" for each in sidecars_of(source))


def unsupported_format(name: str) -> str | None:
    return next((what for pattern, what in _UNSUPPORTED.items() if re.fullmatch(pattern, bare(name))), None)
