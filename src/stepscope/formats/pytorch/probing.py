"""What the first and last bytes of a PyTorch trace say about its job: rank, world size, device and clock."""

import re
from itertools import islice

from stepscope.model.format import Probe
from stepscope.sources.content import HEAD_BYTES, Content

_SIGNS = (
    rb'"cat"\s*:\s*"(cpu_op|Operator|user_annotation|python_function|[kK]ernel|(cuda|xpu|mtia)_runtime)"'
    rb'|"CPU functions"|"schemaVersion"\s*:\s*1\b'
)
_RANK, _WORLD_SIZE = (
    rb'"distributedInfo"\s*:\s*\{[^{}]*?"%b"\s*:\s*(\d{1,9})' % key for key in (b"rank", b"world_size")
)
_BASE = rb'"baseTimeNanoseconds"\s*:\s*(\d{19})\b'
_DEVICE = rb'"deviceProperties"\s*:\s*\[\s*\{[^{}]*?"name"\s*:\s*"([^"]{1,200})"'
_START = rb'"ts"\s*:\s*(\d{1,17}(?:\.\d{1,9})?)[\s,}]'
_MERGED = rb'"pid"\s*:\s*"(?:\[TP\d|(?i:\[?rank[ _:-]?\d))'
_RANKED_EVENT = rb'"args"\s*:\s*\{[^{}]*"rank"\s*:\s*\d'
_WORK = rb'"cat"\s*:\s*"(cpu_op|Operator|Runtime|[kK]ernel|\w+_runtime)"'
_NEAR_BYTES = 16 << 10
_DATES_FROM_S = 10**9
_BASE_STEP_S = 7_889_238  # Kineto's base time is a multiple of this quarter of a year


def probe(content: Content) -> Probe | None:
    head = content.head
    if not re.search(_SIGNS, head):
        return None
    split = max(head.find(b'"traceEvents"'), 0)
    opening, events = head[: split + _NEAR_BYTES], head[split : split + _NEAR_BYTES]
    # Some versions write the header after the events, where a large compressed file hides it.
    has_rank = re.search(_RANK, opening)
    tail = b"" if has_rank else head if len(head) < HEAD_BYTES else content.tail

    def field(pattern: bytes) -> bytes | None:
        found = re.search(pattern, opening) or re.search(pattern, tail)
        return found[1] if found else None

    rank, world_size, base, device = map(field, (_RANK, _WORLD_SIZE, _BASE, _DEVICE))
    host = field(rb'"host_name"\s*:\s*"([^"]{1,200})"')
    process = re.search(rb'"pid"\s*:\s*([1-9]\d{1,8})\b', events)  # a smaller one may be a device's
    is_merged = bool(re.search(_MERGED, events)) or _events_have_ranks(events)
    began, ended, period = _times(events, tail, base, may_have_base=is_merged or not tail)
    role = None
    if is_merged:
        role = "merged"
    elif re.search(rb'"name"\s*:\s*"capture_\d+_[A-Z]+"', events):  # vLLM's mark around each graph
        role = "graph capture"
    elif rank is None and b'"python_function"' in head and not re.search(_WORK, head + tail):
        role = "front end"
    return Probe(
        "pytorch",
        rank=None if rank is None or is_merged else int(rank),
        has_several_workers=is_merged,
        began_s=began,
        ended_s=ended,
        clock_period_s=period,
        world_size=int(world_size) if world_size else None,
        host=host.decode(errors="replace") if host else None,
        process=int(process[1]) if process else None,
        device=device.decode(errors="replace") if device else None,
        role=role,
    )


def _events_have_ranks(events: bytes) -> bool:
    slices = len(re.findall(rb'"ph"\s*:\s*"X"', events)) if b'"rank"' in events else 0
    return slices > 1 and len(re.findall(_RANKED_EVENT, events)) >= slices - 1  # the last may be cut off


def _times(
    events: bytes, tail: bytes, base: bytes | None, *, may_have_base: bool
) -> tuple[float | None, float | None, int | None]:
    """When the recording began and ended, and the period of the clock if the base that dates it is out of reach."""
    texts = [found[1] for found in islice(re.finditer(_START, events), 20)]
    starts = sorted(filter(None, (float(text) / 1e6 for text in texts)))
    if not starts:
        return None, None, None
    began = starts[len(starts) // 2]  # a damaged time would be the first or the last
    closing = re.search(rb'"Record Window End"[^{}]*?' + _START, tail[-_NEAR_BYTES:])
    ended = max(float(closing[1]) / 1e6, began) if closing else None
    if opening := re.search(rb'"Iteration Start: PyTorch Profiler"[^{}]*?' + _START, tail[-_NEAR_BYTES:]):
        began = min(float(opening[1]) / 1e6 or began, began)
    if began >= _DATES_FROM_S:
        return began, ended, None
    if base:
        return began + int(base) / 1e9, ended and ended + int(base) / 1e9, None
    # Nanoseconds came with the base. Whole microseconds with no date may count from anything.
    if may_have_base and any(b"." in text for text in texts):
        return began, ended, _BASE_STEP_S
    return None, None, None
