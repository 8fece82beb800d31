"""What one trace's typical step consists of: a small summary that can be averaged over traces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from stepscope.analyses.activity import DEVICE_PARTS, device_layers, host_layers
from stepscope.analyses.checks import check_table
from stepscope.analyses.diff.stalls import Stall, stall_of
from stepscope.analyses.diff.tally import Tally, Vocabulary
from stepscope.analyses.idle import compute as idle
from stepscope.analyses.memory import compute as memory
from stepscope.analyses.modules import compute as modules
from stepscope.analyses.operator_totals import is_own_call
from stepscope.derive.iterations import batches_of
from stepscope.derive.layers import Layers, layers_of
from stepscope.derive.nesting import nearest
from stepscope.derive.threads import driving_tracks
from stepscope.derive.timed_steps import timed_steps, unprofiled_steps_of
from stepscope.knowledge.generated_names import stable_names
from stepscope.model.answer import Row
from stepscope.model.arrays import (
    UNKNOWN,
    Ids,
    Integers,
    Mask,
    Times,
    distinct,
    follow,
    group_numbers,
    is_any,
    numbers_in_order,
    present,
    runs_of,
    sum_by,
)
from stepscope.model.identity import Identity
from stepscope.model.intervals import Intervals, partition
from stepscope.model.kinds import Block, Family, Kind, Role
from stepscope.model.message import term
from stepscope.model.subject import Subject
from stepscope.model.texts import Texts
from stepscope.model.trace import Trace


@dataclass(frozen=True)
class StepView:
    """The step as a device saw it, or as the host did."""

    parts: dict[str, float]  # the times of DEVICE_PARTS, which add up to the step
    work: Tally  # by its class (an index in DEVICE_PARTS), its operator, that one's shapes, and its own name
    idle: Tally  # by cause
    operators: Tally  # self time
    modules: Tally  # self time
    blocks: Tally  # of a layered model

    def renamed(self, ids: Ids) -> "StepView":
        """With `ids[text]` for each text."""
        part, *texts = self.work.keys
        work = replace(self.work, keys=(part, *(ids[each] for each in texts)))
        return StepView(self.parts, work, *(each.renamed(ids) for each in self.tallies[1:]))

    @property
    def tallies(self) -> tuple[Tally, ...]:
        return self.work, self.idle, self.operators, self.modules, self.blocks


@dataclass(frozen=True)
class Profile:
    identity: Identity
    steps: dict[int, int]  # the typical steps' lengths, by number
    method: str
    is_complete: bool
    host: StepView
    device: StepView | None
    kernels: Tally
    texts: Texts  # that those three refer to
    peaks: list[Row]  # of the `peaks` table
    facts: dict[str, list[Any]]
    unprofiled: dict[int, int]  # as `steps`; empty if too few were timed
    queued_share: float  # of the step, spent waiting for a core; NaN if unknown
    set_aside: list[tuple[int, str, int]]  # each such step's number, reason and length
    stall: Stall | None
    modes: dict[int, str]  # of a server's iterations, by the keys of `steps`
    batches: list[tuple[str, int | None, int | None]]  # the mode, requests and tokens of each of those


def profile_of(chosen: Subject, only: Mapping[int, list[int]] | None = None) -> Profile | None:
    """`only` narrows it to some of the `steps` of an earlier profile, by trace id."""
    trace, steps, typical = chosen.trace, chosen.trace.steps, chosen.typical_steps
    # Numbers can repeat, in a file that holds several recordings.
    keys = steps.number[typical] if len(distinct(steps.number[typical])) == len(typical) else typical
    if only is not None:
        is_kept = np.isin(keys, only.get(chosen.trace_id, []))
        typical, keys = typical[is_kept], keys[is_kept]
    if not len(typical):
        return None
    subject = replace(chosen, step_ranges=runs_of(distinct(steps.number[typical])))
    tallies = _Tallies(trace, steps.start[typical], steps.end[typical])
    by_module = modules.per_trace(subject)["modules"].rows()
    kernels = trace.events.timed(trace.events.of_kind(Kind.KERNEL))
    unprofiled = unprofiled_steps_of(chosen)
    usual = unprofiled.without_lone_stall if unprofiled else timed_steps(trace).profiled[typical]
    batches, used = batches_of(trace), set(chosen.typical_steps.tolist())
    modes = (batches.get(row, (None,))[0] for row in typical.tolist())
    aside = {row: why for row, why in chosen.set_aside.items() if row not in used}
    blocks = tallies.by_block(layers_of(chosen))
    host = _host_view(trace, tallies, tallies.by_module(by_module, "host"))
    device = _device_view(subject, tallies, tallies.by_module(by_module, "device"))
    by_kernel = tallies.by_name(kernels, trace.events.name[kernels], trace.events.duration[kernels], on_devices=True)
    return Profile(
        chosen.identity,
        dict(zip(keys.tolist(), (steps.end - steps.start)[typical].tolist(), strict=True)),
        steps.method,
        not steps.partial[typical].any(),
        host if device else replace(host, blocks=blocks),
        device and replace(device, blocks=blocks),
        by_kernel,
        tallies.vocabulary.texts,
        memory.per_trace(chosen, limit=1)["peaks"].rows(),
        _facts(chosen),
        dict(zip(map(int, usual.number), map(int, usual.length), strict=True)) if unprofiled else {},
        usual.queued_share,
        [(int(steps.number[row]), why, int(steps.end[row] - steps.start[row])) for row, why in aside.items()],
        stall_of(trace, typical),
        {key: mode for key, mode in zip(keys.tolist(), modes, strict=True) if mode},
        [
            (each.mode, each.requests, each.tokens)
            for row in typical.tolist()
            if (each := batches.get(row)) and each.mode
        ],
    )


@dataclass(frozen=True)
class _Tallies:
    """Sums over the typical steps. Several devices count as their mean, as several workers do."""

    trace: Trace
    start: Times
    end: Times
    vocabulary: Vocabulary = field(default_factory=Vocabulary)

    def _divisor(self, on_devices: bool) -> int:
        return len(self.start) * (max(len(self.trace.work_by_device), 1) if on_devices else 1)

    def _stable(self, names: Ids) -> tuple[Ids, Ids]:
        """Numbers the stable forms of these names. Returns each one's number, and each number's text."""
        used, known = present(names, len(self.trace.names)), self._text_of_name
        self._learn(used[known[used] < 0], known)
        number = np.zeros(len(known), np.int64)
        number[used], firsts = numbers_in_order(known[used])
        return number[names], known[used[firsts]]

    @cached_property
    def _text_of_name(self) -> Ids:
        """-1 until it is needed. All but frames' names are likely to be, and are quicker to look up together."""
        events, known = self.trace.events, np.full(len(self.trace.names), -1)
        self._learn(present(events.name[events.kind != int(Kind.PYTHON)], len(known)), known)
        return known

    def _learn(self, names: Ids, known: Ids) -> None:
        if len(names):
            pool, place = stable_names(self.trace.names, names)
            known[names] = self.vocabulary.add(pool)[place]

    def step_of(self, rows: Ids) -> Ids:
        start = self.trace.events.start[rows]
        step: Ids = np.searchsorted(self.start, start, "right") - 1
        step[start >= self.end[step]] = -1
        return step

    def by_name(
        self, rows: Ids, names: Ids, times: Times, calls: Mask | None = None, *, on_devices: bool = False
    ) -> Tally:
        is_kept = self.step_of(rows) >= 0
        name, texts = self._stable(names[is_kept])
        counted = None if calls is None else calls[is_kept]
        return self._by_label(rows[is_kept], name, texts, times[is_kept], counted, on_devices)

    def by_block(self, found: Layers) -> Tally:
        if not found.depth:
            return self.labelled([], [])
        rows = found.rows[self.step_of(found.rows) >= 0]
        labels = self.vocabulary.add_labels([str(each.label) for each in Block])
        block, times = found.block[rows].astype(np.int64), self.trace.events.duration[rows]
        return self._by_label(rows, block, labels, times, None, not found.is_on_host)

    def by_module(self, rows: list[Row], side: str) -> Tally:
        known = {row["path"]: row for row in rows if row[f"{side}_self_ns"] is not None}
        times = [row[f"{side}_self_ns"] + (row[f"backward_{side}_self_ns"] or 0) for row in known.values()]
        calls, steps = np.array([row["calls"] for row in known.values()]), len(self.start)
        return Tally.of((self.vocabulary.add_labels([*known]),), calls / steps, np.array(times) / steps)

    def labelled(self, labels: Sequence[str], times: Sequence[float]) -> Tally:
        return Tally.of((self.vocabulary.add_labels(labels),), np.zeros(len(times)), times).summed()

    def _by_label(self, rows: Ids, name: Ids, texts: Ids, times: Times, calls: Mask | None, on_devices: bool) -> Tally:
        count, divisor = len(self.start), self._divisor(on_devices)
        cell, firsts = group_numbers(name, self.step_of(rows))
        per_step = sum_by(cell, times.clip(0), len(firsts)) * (count / divisor)
        mean = np.bincount(name[firsts], per_step, len(texts)) / count
        spread = (np.bincount(name[firsts], per_step**2, len(texts)) / count - mean**2).clip(0) / max(count - 1, 1)
        called = np.bincount(name, calls, len(texts)) / divisor
        return Tally((texts,), called, mean, spread)

    def work(self, rows: Ids, part: Integers, operator: Ids, times: Times, *, on_devices: bool) -> Tally:
        """`times` are already cut to the steps."""
        trace, events, divisor = self.trace, self.trace.events, self._divisor(on_devices)
        is_inside = self.step_of(rows) >= 0
        kept = is_inside | (times > 0)
        rows, part, operator, times, is_inside = rows[kept], part[kept], operator[kept], times[kept], is_inside[kept]
        name, names = self._stable(events.name[rows])
        owner, owners = self._stable(follow(events.name, operator, 0))
        shapes = np.where(operator >= 0, trace.cells(operator, "shapes"), UNKNOWN)
        group, firsts = group_numbers(part, owner, shapes, name)
        calls, total = (sum_by(group, values, len(firsts)) / divisor for values in (is_inside, times))
        cells, shape = np.unique(shapes[firsts], return_inverse=True)
        written = self.vocabulary.add_labels([text or "" for text in trace.arguments.described(cells, repr)])
        keys = part[firsts], owners[owner[firsts]], written[shape], names[name[firsts]]
        return Tally.of(keys, calls, total).summed()

    def split(self, names: Sequence[str], layers: list[Intervals]) -> dict[str, float]:
        parts = partition(layers, self.start, self.end)
        return {name: float(part.mean()) for name, part in zip(names, parts, strict=True)}


def mean_parts(parts: Sequence[dict[str, float]], weights: Sequence[float]) -> dict[str, float]:
    return {name: sum(weight * each[name] for each, weight in zip(parts, weights, strict=True)) for name in parts[0]}


def _device_view(subject: Subject, tallies: _Tallies, by_module: Tally) -> StepView | None:
    trace, events = subject.trace, subject.trace.events
    if not (devices := trace.work_by_device):
        return None
    work, share = np.concatenate(list(devices.values())), 1 / len(devices)
    is_communication = events.family[work] == int(Family.COMMUNICATION)
    part = np.where(is_communication, 1, np.where(events.kind[work] == int(Kind.COPY), 2, 0))
    inside = Intervals.union_of(tallies.start, tallies.end).within(events.start[work], events.end(work))
    splits = [tallies.split(DEVICE_PARTS, device_layers(trace, rows)) for rows in devices.values()]
    causes = idle.per_trace(subject)["idle"].columns
    owned = work[events.operator[work] >= 0]
    return StepView(
        mean_parts(splits, [share] * len(splits)),
        tallies.work(work, part, events.operator[work], inside, on_devices=True),
        tallies.labelled(causes["cause"], [time * share for time in causes["per_step_ns"]]),
        tallies.by_name(owned, events.name[events.operator[owned]], events.duration[owned], on_devices=True),
        by_module,
        tallies.labelled([], []),
    )


def _host_view(trace: Trace, tallies: _Tallies, by_module: Tally) -> StepView:
    events = trace.events
    driving = driving_tracks(trace)[events.track]
    own_kind = int(Kind.OP if trace.capture.classifies_events else Kind.OTHER)
    loading, _, computing, communicating = host_layers(trace)
    if own_kind != int(Kind.OP):
        computing = events.covered(np.flatnonzero(events.parent < 0))
    # The operators that a loader calls are its business, so loading counts as time without work.
    computing, communicating = computing - loading, communicating - loading
    parts = tallies.split(DEVICE_PARTS, [computing, communicating, Intervals.none(), Intervals.none()])
    pauses = [events.covered(events.with_role(role)) for role in (Role.GARBAGE_COLLECTION, Role.COMPILATION)]
    causes = tallies.split(
        ("work", "data-loading", "garbage-collection", "compilation", "python"),
        [computing | communicating, loading, *pauses],
    )
    del causes["work"]

    transfers = events.timed(events.with_role(Role.COMMUNICATION)) if not trace.devices else np.zeros(0, int)
    in_transfer = nearest(events, transfers) >= 0
    in_loader = nearest(events, events.with_role(Role.DATA_LOADING)) >= 0
    is_work = is_any(events.kind, own_kind, int(Kind.RUNTIME)) & driving | in_transfer
    rows = events.timed(np.flatnonzero(is_work & ~in_loader))
    times = np.where(tallies.step_of(rows) >= 0, events.self_time[rows].clip(0), 0)
    named = events.timed(
        np.flatnonzero(is_any(events.kind, own_kind, int(Kind.ANNOTATION)) & (trace.track_device < 0)[events.track])
    )
    named = named[events.role[named] != int(Role.PROFILER)]
    compiled = trace.device_operators  # they have calls, but no time on the host
    timeless = tallies.by_name(compiled, events.name[compiled], np.zeros(len(compiled), np.int64), on_devices=True)
    timed = tallies.by_name(named, events.name[named], events.self_time[named], is_own_call(events, named))
    return StepView(
        parts,
        tallies.work(rows, in_transfer[rows].astype(int), rows, times, on_devices=False),
        tallies.labelled([*causes], [*causes.values()]),
        timeless.updated(timed),
        by_module,
        tallies.labelled([], []),
    )


def _facts(subject: Subject) -> dict[str, list[Any]]:
    trace, capture = subject.trace, subject.trace.capture
    options = {
        term("shapes"): capture.has_shapes,
        term("stacks"): capture.has_stacks or len(trace.events.of_kind(Kind.PYTHON)) > 0,
        term("memory"): len(trace.memory.start) > 0,
        term("device"): bool(trace.work_by_device),
    }
    return {
        "format": [capture.format],
        "devices": [device.name for device in trace.devices],
        "options": [name for name, is_on in options.items() if is_on],
        "versions": [f"{name} {version}" for name, version in capture.versions.items()],
        "warnings": [row["check"] for row in check_table(subject).where(level="warning")],
    }
