"""Folded stacks, as flame graph tools read them: `outer;inner nanoseconds`."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute

from stepscope.derive.stacks import without_address
from stepscope.export.text import batches, digits, pick, scalar, write_lines
from stepscope.export.trace_part import TracePart, distinct_labels
from stepscope.flame.stack_tree import FrameLabels, StackTree, events_of_side, flattened, merged, tree_of_events
from stepscope.model.arrays import present
from stepscope.model.arrow import from_numbers, from_texts
from stepscope.model.message import say, term
from stepscope.model.texts import Texts
from stepscope.model.units import counted, duration
from stepscope.sources.compression import Write

_MOST_FRAMES = 1000  # each line repeats its ancestors, so a file grows with the square of the depth


def write(parts: list[TracePart], output: Write, time: str) -> tuple[int, list[str]]:
    """Returns the number of lines, and notes."""
    lines, total, unknown, notes = 0, 0, 0, list[str]()
    for part, label in zip(parts, distinct_labels(parts), strict=True):
        subject, trace, events = part.subject, part.subject.trace, part.subject.trace.events
        counts, labels = part.events & events_of_side(subject, time), FrameLabels(_harmless)
        stacks, _ = merged(flattened(tree_of_events(trace, counts, labels), trace, labels, _MOST_FRAMES - 1))
        lines += _write_stacks(stacks, Texts.of(labels.texts), f"{_harmless(label)};" if len(parts) > 1 else "", output)
        total += int(stacks.value.sum())
        unknown += int(np.count_nonzero(counts & (events.duration < 0)))
        if time == "device" and not len(events.work):
            what, why = say("There is no device work in {trace}", trace=label), trace.capture.missing_device_time
            notes.append(say("{what}: {option}.", what=what, option=why) if why else subject.advised(what, "device"))
    if total:
        notes.append(
            say("The stacks hold {total} of {side} time, in nanoseconds.", total=duration(total), side=term(time))
        )
    if unknown:
        notes.append(say("Left out for an unknown length: {events}.", events=counted(unknown, "event")))
    return lines, notes


def _harmless(name: str) -> str:
    name = without_address(name)
    name = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", name.replace(";", ",")).strip()
    # Tools take a number before the value for a second value.
    return re.sub(r"\s(?=\d+(\.\d*)?$)", "_", name) or "(unnamed)"


def _write_stacks(stacks: StackTree, texts: Texts, prefix: str, output: Write) -> int:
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
