"""Folded stacks, as flame graph tools read them: `outer;inner nanoseconds`."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute

from stepscope.derive.stacks import without_address
from stepscope.model.arrays import UNKNOWN, Array, follow, present, sum_by
from stepscope.model.arrow import from_numbers, from_texts
from stepscope.model.kinds import FIRST_WORK_KIND, Kind, Role
from stepscope.model.texts import Texts
from stepscope.model.trace import Trace
from stepscope.model.units import counted, duration
from stepscope.render.export.cut import Cut, distinct_labels
from stepscope.render.export.forest import Forest
from stepscope.render.export.text import Write, batches, digits, pick, scalar, write_lines

_NO_LAUNCH = "(no launch)"


@dataclass(frozen=True)
class _Tree:
    """Of events, or of distinct stacks. `label` indexes a list of frames' texts."""

    parent: Array
    depth: Array
    label: Array
    value: Array


def write(cuts: list[Cut], output: Write, time: str) -> tuple[int, list[str]]:
    """Returns the number of lines, and notes."""
    lines, total, unknown, notes = 0, 0, 0, []
    for cut, label in zip(cuts, distinct_labels(cuts), strict=True):
        trace, events = cut.subject.trace, cut.subject.trace.events
        is_work = events.kind >= int(FIRST_WORK_KIND)
        on_host = (trace.track_device < 0)[events.track] & (events.role != int(Role.PROFILER)) & ~is_work
        counts = cut.events & (is_work if time == "device" else on_host)
        tree, texts = _tree_of_events(trace, counts)
        stacks = _merged(tree, len(texts))
        lines += _write_stacks(stacks, Texts.of(texts), f"{_harmless(label)};" if len(cuts) > 1 else "", output)
        total += int(stacks.value.sum())
        unknown += int(np.count_nonzero(counts & (events.duration < 0)))
        if time == "device" and not len(events.work):
            option = trace.capture.options.get("device")
            reason = trace.capture.missing_device_time or option
            notes.append(f"There is no device work in {label}{f': {reason}' if reason else ''}.")
    if total:
        notes.append(f"The stacks hold {duration(total)} of {time} time, in nanoseconds.")
    if unknown:
        notes.append(f"Left out for an unknown length: {counted(unknown, 'event')}.")
    return lines, notes


def _tree_of_events(trace: Trace, counts: Array) -> tuple[_Tree, list[str]]:
    """One node per event, and a last one for the work that has neither launch nor operator."""
    events, count = trace.events, len(trace.events)
    parent, depth, value = np.append(events.parent, -1), np.append(events.depth, 0), np.append(events.self_time, 0)

    # The model nests Python frames apart from the rest. Where a thread has any, the two trees are woven by time.
    is_framed = np.zeros(len(trace.tracks), bool)
    is_framed[events.track[events.of_kind(Kind.PYTHON)]] = True
    rows = events.timed(events.order[(is_framed[events.track] & (events.role != int(Role.PROFILER)))[events.order]])
    start, length = events.start[rows], events.duration[rows]
    forest = Forest.of(events.track[rows], start, length, events.kind[rows])
    # A slice ends where another crosses it, so that no instant is counted twice.
    length = np.where(forest.crossed_at == UNKNOWN, length, forest.crossed_at - start)
    inner = forest.parent >= 0
    parent[rows], depth[rows] = follow(rows, forest.parent), forest.depth
    value[rows] = length - sum_by(forest.parent[inner], length[inner], len(rows))
    # An event of unknown length cannot be woven in. It stays under its parent, whose depth may have changed.
    loose = np.flatnonzero(is_framed[events.track] & (events.duration < 0) & (events.parent >= 0))
    loose = loose[np.argsort(events.depth[loose], kind="stable")]
    for level in np.split(loose, np.flatnonzero(np.diff(events.depth[loose])) + 1):
        depth[level] = depth[parent[level]] + 1

    work = events.work
    origin = np.where(events.launch[work] >= 0, events.launch[work], events.operator[work])
    parent[work] = np.where(origin >= 0, origin, count)
    depth[work], value[work] = depth[parent[work]] + 1, events.duration[work]

    numbers = {_NO_LAUNCH: 0}
    label = trace.names.classify(events.name, lambda name: numbers.setdefault(_harmless(name), len(numbers)), np.int64)
    # With its number, each step would make a tower of its own.
    markers = events.of_kind(Kind.STEP)
    label[markers] = trace.names.classify(
        events.name[markers],
        lambda name: numbers.setdefault(_harmless(re.sub(r"#\d+$", "", name)), len(numbers)),
        np.int64,
    )
    value = np.where(np.append(counts, False), np.maximum(value, 0), 0)
    return _Tree(parent, depth, np.append(label, 0), value), list(numbers)


def _harmless(name: str) -> str:
    name = without_address(name)
    name = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", name.replace(";", ",")).strip()
    # Tools take a number before the value for a second value.
    return re.sub(r"\s(?=\d+(\.\d*)?$)", "_", name) or "(unnamed)"


def _merged(tree: _Tree, labels: int) -> _Tree:
    """One node per distinct stack, found a depth at a time."""
    order = np.argsort(tree.depth, kind="stable")
    stack, keys, known = np.full(len(order), -1), [], 0
    for rows in np.split(order, np.flatnonzero(np.diff(tree.depth[order])) + 1):
        distinct, number = np.unique(follow(stack, tree.parent[rows]) * labels + tree.label[rows], return_inverse=True)
        stack[rows] = known + number
        known += len(distinct)
        keys.append(distinct)
    parent, label = np.divmod(np.concatenate(keys), labels)
    depth = np.repeat(np.arange(len(keys)), [len(each) for each in keys])
    return _Tree(parent, depth, label, sum_by(stack, tree.value, known))


def _write_stacks(stacks: _Tree, texts: Texts, prefix: str, output: Write) -> int:
    every, frames = np.flatnonzero(stacks.value), from_texts(texts)
    width = int(np.diff(texts.offsets)[present(stacks.label, len(texts))].mean()) + 16
    for batch in batches((stacks.depth[every] + 1) * width):
        rows = every[batch]
        offsets = np.concatenate([[0], np.cumsum(stacks.depth[rows] + 1)])
        labels, node, slot = np.empty(offsets[-1], np.int64), rows, offsets[1:] - 1
        while len(node):
            labels[slot] = stacks.label[node]
            node = stacks.parent[node]
            node, slot = node[node >= 0], slot[node >= 0] - 1
        paths = pa.LargeListArray.from_arrays(from_numbers(offsets), pick(frames, labels))
        write_lines(output, prefix, compute.binary_join(paths, scalar(";")), " ", digits(stacks.value[rows]), "\n")
    return len(every)
