"""One rank's device work, with the FLOPs and bytes of each piece and the time that a good kernel would take."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from stepscope.derive.costs import Cost, Costs, costs_of_work
from stepscope.knowledge.device_peaks import Peaks, peak_for, peaks_of
from stepscope.knowledge.kernel_names import short_name
from stepscope.knowledge.rule_search import screened
from stepscope.model.arrays import Codes, Floats, Ids, Mask, follow, group_numbers, ids, is_any
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import FIRST_WORK_KIND, Family, Kind, Role
from stepscope.model.message import say
from stepscope.model.subject import Subject
from stepscope.replay.graph import Change
from stepscope.replay.queues import Queues

# The shares of the peaks that library kernels reach on large, regular shapes.
PRODUCT_REACH, OTHER_REACH, BANDWIDTH_REACH = 0.6, 0.4, 0.7
LATENCY_NS = 3000  # no kernel is much shorter, however little it does
_LONGEST_TEXT = 90
_DEEPEST = 200


class Amounts(NamedTuple):
    """Each kernel's part of its call, by time. NaN where it is unknown."""

    flops: Floats
    moved_bytes: Floats


class KernelWork:
    """Every column has a value per row of the replay's queues, and `rows` are those rows."""

    def __init__(self, subject: Subject, queues: Queues, steps: Ids) -> None:
        self._subject, self.trace, self.queue, self.event = subject, subject.trace, queues.queue, queues.event
        self._queues, self._step_count, events = queues, len(steps), subject.trace.events
        self.is_kernel = ~queues.on_host & (events.kind[self.event] == int(Kind.KERNEL))
        self.is_judged = np.isin(events.step[self.event], steps)
        self.duration: Floats = (queues.end - queues.start).astype(float)
        self.family, self.name = events.family[self.event], events.name[self.event]
        self.operator = events.operator[self.event]
        self.is_matrix_work = self.is_kernel & self.of(Family.MATMUL, Family.CONVOLUTION, Family.ATTENTION)
        models = {device.name for device in self.trace.devices}
        self.peaks: Peaks | None = peaks_of(*models) if len(models) == 1 else None

    def of(self, *families: Family) -> Mask:
        return is_any(self.family, *map(int, families))

    def named(self, classifier: Callable[[str], int], among: Mask, signs: Sequence[str] = ()) -> Codes:
        """`classifier` of the names of those kernels, and 0 for the others. `signs` are as `screened` takes them."""
        found = np.zeros(len(among), np.uint8)
        found[among] = self.trace.names.classify_together(self.name[among], partial(screened, classifier, signs))
        return found

    def launched_by(self, is_wanted: Callable[[str], bool]) -> Mask:
        found = self.operator >= 0
        found[found] = self.trace.names.classify_by_words(self.trace.events.name[self.operator[found]], is_wanted, bool)
        return found

    def per_step(self, amounts: Floats, among: Mask) -> float:
        return float(amounts[among & self.is_judged].sum()) / self._step_count

    def saving(self, target: Floats) -> Floats:
        """What each row gains by taking `target`, which is NaN for one that stays as it is."""
        return np.fmax(self.duration - target, 0)

    def change(self, target: Floats) -> Change:
        gains = self.saving(target) > 0
        return Change(work=((gains, target[gains] / self.duration[gains]),))

    @cached_property
    def is_alone(self) -> Mask:
        """A kernel that shares its device with another for long is slow for that reason."""
        start, end = self._queues.start, self._queues.end
        device, alone = self.trace.track_device[self.trace.events.track[self.event]], np.ones(len(start), bool)
        for each in np.unique(device[self.is_kernel]):
            rows = np.flatnonzero(self.is_kernel & (device == each))
            rows = rows[np.argsort(start[rows], kind="stable")]
            busy_until = np.maximum.accumulate(end[rows])[:-1]
            shared = Intervals.union_of(start[rows[1:]], np.clip(busy_until, start[rows[1:]], end[rows[1:]]))
            alone[rows] = shared.within(start[rows], end[rows]) < self.duration[rows] / 4
        return alone

    @cached_property
    def _costed(self) -> tuple[Costs, Ids]:
        work = np.sort(self.event[self.trace.events.kind[self.event] >= int(FIRST_WORK_KIND)])
        costs, call = costs_of_work(self._subject, work), ids(len(self.event))
        call[self.is_kernel] = costs.work_row[np.searchsorted(work, self.event[self.is_kernel])]
        return costs, call

    @cached_property
    def cost(self) -> Ids:
        """Equal for the kernels of calls that are alike; -1 without a cost."""
        costs, call = self._costed
        return follow(costs.cost, call)

    def cost_at(self, row: int) -> Cost | None:
        return self._costed[0].distinct[self.cost[row]] if self.cost[row] >= 0 else None

    @cached_property
    def amounts(self) -> Amounts:
        costs, call = self._costed
        call_ns = np.append(np.maximum(costs.time, 1), [np.nan])[call]
        whole = np.array([*((each.flops, each.moved_bytes) for each in costs.distinct), (None, None)], float)[self.cost]
        flops, moved_bytes = whole.T * self.duration / call_ns
        return Amounts(flops, moved_bytes)

    @cached_property
    def peak_tflops(self) -> Floats:
        """For the type that a call with FLOPs computes in."""
        distinct = self._costed[0].distinct
        peaks = [peak_for(self.peaks, each.dtype, each.kernel) if each.flops else None for each in distinct]
        return np.array([*peaks, None], float)[self.cost]

    def costed_as(self, is_wanted: Callable[[Cost], bool]) -> Mask:
        return np.array([*map(is_wanted, self._costed[0].distinct), False])[self.cost]

    @cached_property
    def compute_reach(self) -> Floats:
        return np.where(self.costed_as(lambda cost: cost.kind == "gemm"), PRODUCT_REACH, OTHER_REACH)

    def reachable(self, tflops: Floats | float, byte_factor: float = 1) -> Floats:
        """The time of a good kernel at this peak, whether arithmetic or memory bounds it. NaN where it is unknown."""
        flops, moved = self.amounts
        computing = np.where(flops > 0, flops / (1000 * self.compute_reach * tflops), 0)
        moving = moved * byte_factor / (BANDWIDTH_REACH * self.peaks.gb_per_s if self.peaks else np.nan)
        time: Floats = np.maximum(computing, moving) + LATENCY_NS
        return time

    def heaviest(self, gain: Floats) -> Ids:
        """The judged rows of the kernel and shapes that gain most, the longest first."""
        rows = np.flatnonzero((gain > 0) & self.is_judged)
        group, _ = group_numbers(self.name[rows], self.cost[rows])
        rows = rows[group == np.bincount(group, gain[rows]).argmax()]
        longest_first: Ids = rows[np.argsort(-self.duration[rows], kind="stable")]
        return longest_first

    def label(self, row: int) -> str:
        """Its operator, else its own name."""
        event = self.operator[row] if self.operator[row] >= 0 else self.event[row]
        return _clipped(short_name(self.trace.names[self.trace.events.name[event]]))

    def place(self, row: int) -> str:
        """Such as "aten::mm [[8,64],[64,3]] in Linear_2", as far as the trace tells."""
        cost, module = self.cost_at(row), self._module(self.caller(row))
        what = f"{_clipped(cost.name)} {_clipped(cost.shapes)}".strip() if cost else self.label(row)
        return say("{what} in {module}", what=what, module=module) if module else what

    def caller(self, row: int) -> int:
        """The host event whose stack explains it. In the backward pass, that is the forward operator."""
        events = self.trace.events
        event = first = int(events.launch[self.event[row]])
        for _ in range(_DEEPEST):
            if event < 0 or events.forward[event] >= 0:
                break
            event = int(events.parent[event])
        if event < 0 or events.forward[event] < 0:
            return first
        is_recomputed = events.frame[first] >= 0 and events.start[events.frame[first]] > events.start[event]
        return first if is_recomputed else int(events.forward[event])

    def _module(self, event: int) -> str:
        events = self.trace.events
        for at in (int(events.frame[event]), event) if event >= 0 else ():
            for _ in range(_DEEPEST):
                if at >= 0 and events.role[at] == Role.MODULE:
                    return _clipped(self.trace.names[events.name[at]].rpartition(": ")[2])
                at = int(events.parent[at]) if at >= 0 else at
        return ""


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
