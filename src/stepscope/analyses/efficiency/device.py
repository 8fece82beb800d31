"""One device's work in the typical steps, against its peaks."""

from dataclasses import replace

import numpy as np

from stepscope.analyses.activity import DEVICE_PARTS, device_layers, host_work_layers
from stepscope.analyses.efficiency import calls as modelled
from stepscope.analyses.efficiency.calls import Label, Limits
from stepscope.analyses.efficiency.configured import configured
from stepscope.analyses.efficiency.passes import Sizes, passes_of
from stepscope.derive.costs import Uncosted, costs_of
from stepscope.derive.layers import find_layers
from stepscope.derive.nesting import nearest, outermost
from stepscope.derive.recomputation import recomputed_flops
from stepscope.knowledge.operator_costs import costed_family
from stepscope.model.answer import Row
from stepscope.model.arrays import Array, Codes, Floats, Ids, Mask, Times, follow, ids, is_any
from stepscope.model.intervals import Intervals, partition
from stepscope.model.kinds import MATRIX_FAMILIES, Family, Kind
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace

ENOUGH = 0.75  # of the matrix kernels' time must have FLOPs, for any figure that rests on them
_MOST_CALLS = 200


class DeviceWork:
    """One device in the typical steps; or the host, whose operators then stand for kernels."""

    def __init__(self, subject: Subject, device: int | None, is_typical: Mask, limits: Limits, sizes: Sizes) -> None:
        trace, events, costs = subject.trace, subject.trace.events, costs_of(subject)
        self.subject, self.limits, self.count = subject, limits, int(is_typical.sum())
        self.sizes = sizes
        self.windows = trace.steps.start[is_typical], trace.steps.end[is_typical]
        self.total = max(int((self.windows[1] - self.windows[0]).sum()), 1)
        recomputed = recomputed_flops(trace, costs)
        if device is None:
            self.layers = host_work_layers(trace)
            self.spenders, self.calls = modelled.on_host(trace, costs, recomputed, is_typical, limits)
            self.busy = int(self.layers[0].within(*self.windows).sum())
            not_run = costs.refused[0][costs.refused[1] == Uncosted.NOT_RUN]
            self.uncosted_matrix = _uncosted_on_host(trace, np.r_[costs.event, not_run], is_typical)
            family = events.family[self.spenders]
            if sizes.model_config and not trace.capture.has_shapes:
                self.spenders, family = _outer_operators(subject, is_typical)
                self.calls, self.uncosted_matrix = replace(self.calls, of_event=ids(len(family))), 0
        else:
            work = trace.work_by_device[device]
            self.layers = device_layers(trace, work)
            self.spenders = modelled.computing(trace, work[follow(is_typical, events.step[work], False)])
            self.calls = modelled.on_device(trace, costs, recomputed, self.spenders, limits)
            self.busy, self.uncosted_matrix = int(events.duration[self.spenders].sum()), 0
            family = events.family[self.spenders]
        self.duration: Times = events.duration[self.spenders]
        passes = passes_of(subject, self.spenders, is_typical, sizes)
        self.configured = configured(subject, self.spenders, family, self.calls, limits, sizes, passes)
        if self.configured.calls:
            self.calls = self.calls.overridden(self.configured.calls)
        self.time = self.calls.time(self.duration)
        # A kernel that no rule knows may be a product too.
        is_unknown = (self.calls.of_event < 0) & (family == int(Family.OTHER))
        self.is_matrix = is_any(family, *MATRIX_FAMILIES) | self.of_spenders(self.calls.flops > 0) | is_unknown

    def of_spenders(self, is_chosen: Mask) -> Mask:
        return follow(is_chosen, self.calls.of_event, False)

    def matrix_share(self, is_counted: Mask, among: Mask | bool = True) -> float | None:
        """The part of the matrix kernels' time that is in those calls. `among` chooses some kernels."""
        is_matrix = self.is_matrix & among
        whole = int(self.duration[is_matrix].sum()) + self.uncosted_matrix
        return int(self.duration[is_matrix & self.of_spenders(is_counted)].sum()) / whole if whole else None

    def has_enough(self, is_counted: Mask, among: Mask | bool = True) -> bool:
        return (self.matrix_share(is_counted, among) or 0) >= ENOUGH

    def figures(self) -> Row:
        calls, is_rated = self.calls, self.calls.arithmetic > 0
        share = self.matrix_share(calls.flops > 0)
        row: Row = {"modelled_share": min(int(self.time.sum()) / self.busy, 1) if self.busy else None}
        if self.busy:
            is_estimate = np.array([each.is_estimate for each in calls.labels], bool)[calls.label]
            row["estimated_share"] = min(int(self.time[is_estimate].sum()) / self.busy, 1)
        if (share or 0) >= ENOUGH:
            row["flops_per_step"], row["recomputed_flops"] = self.mean(calls.flops), self.mean(calls.recomputed)
            row["tflops"] = float(calls.flops.sum()) / self.total / 1000
        if self.has_enough(is_rated):
            flops, needed = calls.flops[is_rated], calls.arithmetic[is_rated]
            row["peak_tflops"] = float(flops.sum() / needed.sum()) / 1000
            row["hfu"] = float(needed.sum()) / self.total
            row["mfu"] = float((needed * (1 - calls.recomputed[is_rated] / flops)).sum()) / self.total
        if (row["modelled_share"] or 0) >= ENOUGH:
            row["moved_bytes"] = self.mean(calls.moved)
            row["bandwidth_share"] = _known(calls.moved.sum() / self.limits.bytes_per_ns / self.total)
        if self.configured.lacks_recomputation:
            row |= dict.fromkeys(("flops_per_step", "recomputed_flops", "tflops", "hfu"))
        return row | {"matrix_share": share}

    def mean(self, amounts: Array) -> int:
        return min(round(float(amounts.sum()) / self.count), 2**63 - 1)

    @property
    def floor(self) -> Floats:
        """No call's floor is above its time, which caches can make shorter than memory allows."""
        return np.minimum(self.calls.floor, self.time)

    def parts(self) -> Row:
        events, has_floor = self.subject.trace.events, ~np.isnan(self.calls.floor)
        share = self.matrix_share(has_floor)
        has_floor &= share is None or share >= ENOUGH
        costed = (self.of_spenders(has_floor), self.calls.of_event >= 0)
        inner: list[Intervals] = [events.covered(self.spenders[each]) & self.layers[0] for each in costed]
        totals = [part.sum() for part in partition([*inner, *self.layers], *self.windows)]
        # Rounding the running sum keeps the parts adding up to the step.
        means = np.diff(np.round(np.cumsum(totals) / self.count).astype(np.int64), prepend=0).tolist()
        names = ("no_floor", "unmodelled", *DEVICE_PARTS[1:])
        row = {f"{name}_ns": time for name, time in zip(names, means[1:], strict=True)} | {"step_ns": sum(means)}
        if has_floor.any():
            row["floor_ns"] = min(self.mean(self.floor[has_floor]), means[0])
            row["slow_kernels_ns"] = means[0] - row["floor_ns"]
        return row

    def furthest(self) -> list[Row]:
        """What each kind of call adds up to in a step, for those furthest from their floors."""
        calls = self.calls
        amounts = {"time": self.time, "floor": self.floor, "flops": calls.flops, "moved": calls.moved}
        amounts |= {"arithmetic": calls.arithmetic, "memory": calls.moved / self.limits.bytes_per_ns}
        firsts: dict[Label, int] = {}
        same = np.array([firsts.setdefault(each, index) for index, each in enumerate(calls.labels)], int)[calls.label]
        sums = {key: np.bincount(same, each, len(calls.labels)) / self.count for key, each in amounts.items()}
        order = np.argsort(np.nan_to_num(sums["floor"]) - sums["time"], kind="stable")
        return [
            {"label": calls.labels[index], **{key: float(each[index]) for key, each in sums.items()}}
            for index in order[sums["time"][order] > 0][:_MOST_CALLS].tolist()
        ]


def _outer_operators(subject: Subject, is_typical: Mask) -> tuple[Ids, Codes]:
    """The operators that `layers` gives blocks to, and the family of the first matrix operator in each."""
    trace, events = subject.trace, subject.trace.events
    rows = find_layers(trace).rows
    rows = rows[follow(is_typical, events.step[rows], False)]
    inner, family = outermost(events, _matrix_operators(trace))[::-1], np.zeros(len(events) + 1, np.uint8)
    family[nearest(events, rows)[inner]] = trace.names.classify_by_words(events.name[inner], costed_family)
    return rows, family[rows]


def _matrix_operators(trace: Trace) -> Ids:
    rows = trace.events.timed(trace.events.of_kind(Kind.OP))
    kept: Ids = rows[is_any(trace.names.classify_by_words(trace.events.name[rows], costed_family), *MATRIX_FAMILIES)]
    return kept


def _uncosted_on_host(trace: Trace, costed: Ids, is_typical: Mask) -> int:
    """The time of matrix operators that neither are in a costed call, nor hold one."""
    events, rows = trace.events, _matrix_operators(trace)
    rows = outermost(events, rows[follow(is_typical, events.step[rows], False)])
    rows = np.setdiff1d(rows[nearest(events, costed)[rows] < 0], nearest(events, rows)[costed])
    return int(events.duration[rows].sum())


def _known(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
