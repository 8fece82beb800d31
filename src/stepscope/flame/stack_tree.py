"""Call stacks as a tree, with device work under its launch: what flame graphs and folded stacks are made from."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stepscope import _native
from stepscope.derive.forest import Forest
from stepscope.derive.samples import is_sample
from stepscope.model.arrays import UNKNOWN, Ids, Integers, Mask, follow, split_by, sum_by
from stepscope.model.kinds import FIRST_WORK_KIND, Kind, Role
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace

NO_LAUNCH = "(no launch)"
DEEPER = "(deeper)"


@dataclass(frozen=True)
class StackTree:
    """A tree of events, or of distinct stacks. `label` indexes the frames' texts, and `value` is self time."""

    parent: Ids
    depth: Integers
    label: Integers
    value: Integers


class FrameLabels:
    """Gives a number to each frame's text, which `spell` makes from an event's name. Traces can share one."""

    def __init__(self, spell: Callable[[str], str]) -> None:
        self._spell = spell
        self._numbers = {NO_LAUNCH: 0}

    @property
    def texts(self) -> list[str]:
        return list(self._numbers)

    def of_events(self, trace: Trace) -> Ids:
        label = trace.names.classify(trace.events.name, self.number, np.int64)
        # With its number, each step would make a tower of its own.
        markers = trace.events.of_kind(Kind.STEP)
        label[markers] = trace.names.classify(
            trace.events.name[markers], lambda name: self.number(re.sub(r"#\d+$", "", name)), np.int64
        )
        return label

    def number(self, name: str) -> int:
        return self._numbers.setdefault(self._spell(name), len(self._numbers))


def events_of_side(subject: Subject, side: str) -> Mask:
    """A mask of the chosen steps' events whose time is `host` or `device` time."""
    trace, events = subject.trace, subject.trace.events
    is_work = events.kind >= int(FIRST_WORK_KIND)
    on_host = (trace.track_device < 0)[events.track] & (events.role != int(Role.PROFILER)) & ~is_work
    on_host &= ~is_sample(events)
    counts = np.zeros(len(events), bool)
    counts[subject.chosen(np.flatnonzero(is_work if side == "device" else on_host))] = True
    return counts


def tree_of_events(trace: Trace, counts: Mask, labels: FrameLabels, *, with_frames: bool = True) -> StackTree:
    """One node per event, and a last one for the work that has neither launch nor operator."""
    events, count = trace.events, len(trace.events)
    parent, depth, value = (
        np.append(events.parent, [-1]),
        np.append(events.depth, [0]),
        np.append(events.self_time, [0]),
    )
    if with_frames:
        _nest_python_frames(trace, parent, depth, value)
    work = events.work
    origin = events.origin(work)
    parent[work] = np.where(origin >= 0, origin, count)
    depth[work], value[work] = depth[parent[work]] + 1, events.duration[work]
    if (depth != follow(depth, parent) + 1).any():
        depth = _depths(parent)
    value = np.where(np.append(counts, False), np.maximum(value, 0), 0)
    return StackTree(parent, depth, np.append(labels.of_events(trace), [0]), value)


def _depths(parent: Ids) -> Integers:
    """Recomputes each node's depth. Nodes in or under a cycle become roots, in `parent` too."""
    depth, above = (parent >= 0).astype(np.int64), parent.copy()
    for _ in range(len(parent).bit_length()):
        depth, above = depth + follow(depth, above, 0), follow(above, above)
    parent[above >= 0], depth[above >= 0] = -1, 0
    return depth


def flattened(tree: StackTree, trace: Trace, labels: FrameLabels, deepest: int) -> StackTree:
    """Collapses what lies below the depth `deepest` into one node. Device work keeps its name."""
    is_deep = tree.depth > deepest
    if not is_deep.any():
        return tree
    anchor = np.where(is_deep, -1, np.arange(len(is_deep))).astype(np.int32)
    _native.inherit(np.argsort(tree.depth, kind="stable").astype(np.int32), tree.parent.astype(np.int32), anchor)
    label = np.where(is_deep, labels.number(DEEPER), tree.label)
    label[trace.events.work] = tree.label[trace.events.work]
    return StackTree(np.where(is_deep, anchor, tree.parent), tree.depth.clip(max=deepest + 1), label, tree.value)


def _nest_python_frames(trace: Trace, parent: Ids, depth: Integers, value: Integers) -> None:
    """Merges the tree of Python frames into that of other events, by time. Changes the three columns in place."""
    events = trace.events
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
    # An event of unknown length cannot be nested by time. It stays under its parent, whose depth may have changed.
    loose = np.flatnonzero(is_framed[events.track] & (events.duration < 0) & (events.parent >= 0))
    for level in _levels(events.depth[loose]):
        depth[loose[level]] = depth[parent[loose[level]]] + 1


def _levels(depth: Integers) -> list[Integers]:
    order = np.argsort(depth, kind="stable")
    return split_by(order, depth[order])


def merged(tree: StackTree) -> tuple[StackTree, Integers]:
    """One node per distinct stack, in order of depth; and the stack of each of the tree's nodes."""
    labels = int(tree.label.max(initial=0)) + 1
    stack, keys, known = np.full(len(tree.depth), -1), [], 0
    for rows in _levels(tree.depth):
        distinct, number = np.unique(follow(stack, tree.parent[rows]) * labels + tree.label[rows], return_inverse=True)
        stack[rows] = known + number
        known += len(distinct)
        keys.append(distinct)
    parent, label = np.divmod(np.concatenate(keys), labels)
    depth = np.repeat(np.arange(len(keys)), [len(each) for each in keys])
    return StackTree(parent, depth, label, sum_by(stack, tree.value, known)), stack
