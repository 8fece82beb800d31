"""The iterations of `generate()`, or of a loop like it, from its operators alone.

Each pass looks its tokens up, runs the model and picks the next ones. A classifier does the same, so it takes more to
tell: shapes that continue the pass before, or the check by which Transformers stops.
"""

from typing import Any

import numpy as np

from stepscope.derive.nesting import outermost
from stepscope.knowledge.serving_marks import Batch, padded_batch
from stepscope.model.arrays import Ids, Mask, follow
from stepscope.model.trace import Trace

_MOST_PICKS = 3  # with more in one pass, the look-ups between them were compiled away
_Size = tuple[int, int]  # rows, and tokens in each


def generate_iterations(trace: Trace) -> tuple[Ids, list[Batch]]:
    """The first look-up of each pass, and its batch. Empty unless the loop generates."""
    events = trace.events
    nothing: tuple[Ids, list[Batch]] = np.zeros(0, np.int64), []
    if not len(lookups := _calls(trace, "aten::embedding")):
        return nothing
    track = np.bincount(events.track[lookups]).argmax()

    def calls(*names: str) -> Ids:
        rows = _calls(trace, *names)
        return outermost(events, rows[events.track[rows] == track])

    lookups, picks = calls("aten::embedding"), events.start[calls("aten::argmax", "aten::multinomial", "aten::topk")]
    rows = lookups[np.diff(np.searchsorted(picks, events.start[lookups]), prepend=-1) > 0]
    if len(rows) < 2:
        return nothing
    start = events.start[rows]

    def last_in_pass(*names: str) -> Any:
        """Its time, or the start of a pass that has none."""
        times = events.start[calls(*names)]
        return np.maximum(follow(times, np.searchsorted(times, np.append(start[1:], [2**63 - 1])) - 1), start)

    choices = np.searchsorted(start, events.start[calls("aten::argmax", "aten::multinomial")], "right")
    if np.bincount(choices, minlength=2)[1:].max() > _MOST_PICKS:
        return nothing
    picked = last_in_pass("aten::argmax", "aten::multinomial", "aten::topk")
    checked = last_in_pass("aten::bitwise_not")
    checks = (checked > picked) & (last_in_pass("aten::__and__") > picked) & (last_in_pass("aten::cat") > picked)
    # Before each call's first pass, Transformers marks every row as unfinished with a tensor of ones.
    ones = events.start[calls("aten::ones")]
    begins: Mask = np.searchsorted(ones, start) > np.searchsorted(ones, np.append([-(2**63)], checked[:-1]))
    is_transformers = checks[:-1].mean() > 0.5
    sizes: list[_Size | None] = trace.arguments.described(trace.cells(rows, "shapes"), _size_of_indices)
    continues = [_continues(before, size) for before, size in zip([None, *sizes], sizes, strict=False)]
    if not is_transformers:
        begins[:] = False
        if not any(sizes[i] != sizes[i - 1] for i in np.flatnonzero(continues)) or np.mean(continues[1:]) <= 0.5:
            return nothing
    attention = calls("aten::scaled_dot_product_attention")
    first = np.searchsorted(events.start[attention], start)
    attended = [*trace.arguments.described(trace.cells(attention, "shapes"), _length_of_keys), None]
    batches: list[Batch] = []
    for index, size in enumerate(sizes):
        is_decode = not begins[index] and (size is None or size[1] == 1 or continues[index])
        kv_length = attended[first[index]]
        # A prompt that came as embeddings has no look-up, so the first pass in sight already has a cache.
        is_decode |= bool(size and size[1] == 1 and (kv_length or 0) > 1)
        if size and not kv_length:
            earlier = batches[-1].kv_length if batches else None
            kv_length = size[1] if not is_decode or size[1] > 1 else earlier and earlier + 1
        mode = "decode" if is_decode else "prefill"
        batches.append(padded_batch(mode, size and size[0], size and size[0] * size[1], kv_length))
    return rows, batches


def _calls(trace: Trace, *names: str) -> Ids:
    known = [found for name in names if (found := trace.names.find(name)) >= 0]
    return trace.events.placed(np.flatnonzero(np.isin(trace.events.name, known))) if known else np.zeros(0, np.int64)


def _continues(before: _Size | None, size: _Size | None) -> bool:
    """With a cache a pass feeds one token of each row, and without it one more than the last did."""
    return before is not None and size is not None and before[0] == size[0] and size[1] in (1, before[1] + 1)


def _second_shape(shapes: Any, dimensions: int) -> list[int] | None:
    shape = shapes[1] if isinstance(shapes, list) and len(shapes) > 1 else None
    is_valid = isinstance(shape, list) and len(shape) == dimensions
    return shape if is_valid and all(type(each) is int and 0 < each < 2**31 for each in shape or ()) else None


def _size_of_indices(shapes: Any) -> _Size | None:
    return (shape[0], shape[1]) if (shape := _second_shape(shapes, 2)) else None


def _length_of_keys(shapes: Any) -> int | None:
    return shape[2] if (shape := _second_shape(shapes, 4)) else None
