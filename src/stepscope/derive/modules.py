"""The tree of a model's modules, and the module that each event works for."""

from dataclasses import dataclass

import numpy as np

from stepscope.derive.nesting import enclosing, nearest, outermost
from stepscope.model.arrays import Ids, Mask, Times, distinct, follow, group_numbers, ids, sum_by
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Events, Trace

_DEEPEST = 100  # calls nested deeper are part of the call around them, which bounds the length of a path


@dataclass(frozen=True)
class Modules:
    """A node is a module's name under its parent's node. Parents come before their children."""

    names: list[str]
    paths: list[str]
    parent: list[int]  # -1 for a root
    of_event: Ids  # a node, or -1; device work has that of its launch
    is_backward: Mask  # per event: it is part of the backward pass, as a recomputed call is
    calls: Ids  # the events that are calls of modules
    holders: Ids  # those and the backward operators: between them they hold all of the modules' host time
    self_time: Times  # of each holder, outside the holders within it


def find_modules(trace: Trace) -> Modules:
    events = trace.events
    calls = events.placed(events.with_role(Role.MODULE))
    is_frame = events.kind[calls] == int(Kind.PYTHON)
    if not len(calls):
        return Modules([], [], [], ids(len(events)), np.zeros(len(events), bool), calls, calls, calls)
    # A model can be marked by frames and by annotations at once. Frames miss nothing.
    calls = calls[is_frame] if is_frame.any() else calls
    in_call = nearest(events, calls)
    if is_frame.any():
        in_call = np.where(events.kind == int(Kind.PYTHON), in_call, follow(in_call, events.frame))

    linked = events.placed(np.flatnonzero(events.forward >= 0))
    backward = distinct(np.append(linked, outermost(events, events.with_role(Role.BACKWARD))))
    in_backward = nearest(events, backward)
    if is_frame.any() and len(backward):
        around = follow(in_backward, enclosing(events, events.track[calls], events.start[calls]))
        in_backward[calls] = np.where(events.end(around) >= events.end(calls), around, -1)
        frames = events.of_kind(Kind.PYTHON)
        in_backward[frames] = follow(in_backward, in_call[frames])

    caller = follow(in_call, events.parent[calls])
    # A checkpointed module runs again inside the backward pass, without the modules that are usually around it.
    reruns = in_backward[calls] >= 0
    caller[reruns & (follow(in_backward, caller) < 0)] = -1
    tree, node = _Tree(), ids(len(events))
    for is_rerun in (False, True):
        tree.grow(trace, calls[reruns == is_rerun], caller[reruns == is_rerun], node, is_rerun)
    too_deep = calls[node[calls] < 0]
    node[too_deep] = node[nearest(events, calls[node[calls] >= 0])[too_deep]]
    node[backward] = follow(node, follow(in_call, events.forward[backward]))

    of_event, is_backward = follow(node, _inner(events, in_call, in_backward)), in_backward >= 0
    work, origin = events.work, events.origin(events.work)
    of_event[work], is_backward[work] = follow(of_event, origin), follow(is_backward, origin, False)

    holders = np.concatenate([calls, backward])
    outer = _inner(
        events,
        np.concatenate([follow(in_call, events.parent[calls]), in_call[backward]]),
        np.concatenate([in_backward[calls], follow(in_backward, events.parent[backward])]),
    )
    inside = sum_by(outer[outer >= 0], events.known_duration(holders[outer >= 0]), len(events))
    self_time = np.maximum(events.known_duration(holders) - inside[holders], 0)
    calls = np.setdiff1d(calls, too_deep, assume_unique=True)
    return Modules(tree.names, tree.paths, tree.parent, of_event, is_backward, calls, holders, self_time)


def _inner(events: Events, call: Ids, backward: Ids) -> Ids:
    """Of a call and a backward operator that hold the same event, the one inside the other. Either may be -1."""
    inner = np.maximum(call, backward)
    both = np.flatnonzero((call >= 0) & (backward >= 0))
    inner[both] = np.where(events.duration[call[both]] <= events.duration[backward[both]], call[both], backward[both])
    return inner


class _Tree:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.paths: list[str] = []
        self.parent: list[int] = []
        self._by_place: dict[tuple[int, str], int] = {}
        self._by_name: dict[str, int] = {}

    def grow(self, trace: Trace, calls: Ids, caller: Ids, node: Ids, is_rerun: bool) -> None:
        """Gives each call its node, one level at a time. Siblings are numbered in the order of their first calls."""
        events = trace.events
        order = np.argsort(events.start[calls], kind="stable")
        calls, caller = calls[order], caller[order]
        for _ in range(_DEEPEST):
            above = follow(node, caller)
            is_ready = (caller < 0) | (above >= 0)
            if not is_ready.any():
                break
            level, above = calls[is_ready], above[is_ready]
            group, firsts = group_numbers(above, events.name[level])
            names, nodes = trace.names.take(events.name[level[firsts]]), ids(len(firsts))
            for index in np.argsort(firsts).tolist():
                # What comes before a colon is the producer's label for a module.
                name = names[index].rpartition(": ")[2]
                nodes[index] = self._node(int(above[firsts[index]]), name, is_rerun)
            node[level] = nodes[group]
            calls, caller = calls[~is_ready], caller[~is_ready]

    def _node(self, parent: int, name: str, is_rerun: bool) -> int:
        if is_rerun and parent < 0 and name in self._by_name:
            return self._by_name[name]
        node = self._by_place.setdefault((parent, name), len(self.names))
        if node == len(self.names):
            self._by_name.setdefault(name, node)
            self.names.append(name)
            self.paths.append(name if parent < 0 else f"{self.paths[parent]}/{name}")
            self.parent.append(parent)
        return node
