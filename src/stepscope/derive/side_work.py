"""When a job evaluated its model or saved it: as its events are named, or else as its operators show."""

from dataclasses import dataclass

import numpy as np

from stepscope.derive.memo import once_per_trace
from stepscope.derive.nesting import nearest, outermost
from stepscope.derive.threads import driving_tracks
from stepscope.model.arrays import Ids, Mask, group_numbers, is_any, max_by, sum_by
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Trace

_LEAST_OPERATORS, _LEAST_NAMES = 0.5, 0.6  # of a training pass's; evaluation may skip some, such as the loss
_LEAST_TENSORS = 4
_LEAST_SAVE = 0.5  # of a step


@dataclass(frozen=True)
class SideWork:
    """Stretches of host time. The two kinds do not overlap."""

    evaluation: Intervals
    checkpoint: Intervals
    is_evaluation_inferred: bool = False
    is_checkpoint_inferred: bool = False

    @property
    def whole(self) -> Intervals:
        return self.evaluation | self.checkpoint


@once_per_trace
def side_work_of(trace: Trace) -> SideWork:
    events, driving = trace.events, driving_tracks(trace)

    def named(role: Role) -> Intervals:
        rows = events.with_role(role)
        return events.covered(rows[driving[events.track[rows]]])

    evaluation, checkpoint = named(Role.EVALUATION), named(Role.CHECKPOINT)
    if not is_any(events.role, int(Role.BACKWARD), int(Role.OPTIMIZER)).any():
        return SideWork(Intervals.none(), checkpoint)  # where nothing trains, the forward pass is the job itself
    passes = saves = Intervals.none()
    if (events.forward >= 0).any() and not (evaluation.length and checkpoint.length):
        calls = _Calls(trace)
        passes = passes if evaluation.length else _passes_without_backward(calls)
        # With stacks, a save would have shown by name.
        saves = saves if checkpoint.length or len(events.of_kind(Kind.PYTHON)) else _saves(calls)
    checkpoint |= saves
    return SideWork((evaluation | passes) - checkpoint, checkpoint, passes.length > 0, saves.length > 0)


class _Calls:
    """The outermost operators and fetches in order of time, and which of them are part of training."""

    def __init__(self, trace: Trace) -> None:
        self.trace, events = trace, trace.events
        counts = (events.kind == int(Kind.OP)) | (events.role == int(Role.DATA_LOADING))
        self.rows = rows = outermost(events, np.flatnonzero(counts & driving_tracks(trace)[events.track]))
        self.name, self.step = events.name[rows], events.step[rows]
        self.start, self.end = events.start[rows], events.end(rows)
        self.is_fetch = events.role[rows] == int(Role.DATA_LOADING)
        self.is_setup = events.role[rows] == int(Role.SETUP)
        self.is_differentiated = np.isin(rows, nearest(events, rows)[events.forward[events.forward >= 0]], kind="table")
        is_backward = events.role[rows] == int(Role.BACKWARD)
        updates = events.covered(np.flatnonzero(is_any(events.role, int(Role.OPTIMIZER), int(Role.GRADIENT_RESET))))
        self.trains: Mask = self.is_differentiated | is_backward | updates.contains(self.start)
        order = is_backward[self.is_differentiated | is_backward]
        self.passes = max(int(np.count_nonzero(order[1:] & ~order[:-1])), 1)

    def are_occasional(self, places: Ids) -> bool:
        """Whether those calls lie in at most half of the steps."""
        return len(np.unique(self.step[places])) <= len(self.trace.steps) / 2


def _passes_without_backward(calls: _Calls) -> Intervals:
    """Runs of the model that nothing differentiates. A teacher or a frozen part runs so too, but in every step and
    on the training batch. So the passes must fetch batches of their own, or be occasional."""
    own = calls.name[calls.is_differentiated & ~calls.is_setup]
    names = np.unique(own)
    in_model = np.flatnonzero(~calls.trains & np.isin(calls.name, names))
    if not len(in_model):
        return Intervals.none()
    # A batch runs from a fetch, a step's start or the end of training work to the next of these.
    opens = calls.is_fetch | calls.trains
    opens[1:] |= calls.trains[:-1] | (np.diff(calls.step) != 0)
    opens[0] = True
    batch, first = np.cumsum(opens) - 1, np.flatnonzero(opens)
    last = np.append(first[1:], [len(opens)]) - 1
    size = np.bincount(batch[in_model], minlength=len(first)) / (len(own) / calls.passes)
    examples = in_model[group_numbers(batch[in_model], calls.name[in_model])[1]]
    variety = np.bincount(batch[examples], minlength=len(first)) / len(names)
    found = np.flatnonzero((size >= _LEAST_OPERATORS) & (variety >= _LEAST_NAMES))
    if not len(found):
        return Intervals.none()

    joins_training = np.append(calls.trains[1:] & (np.diff(calls.step) == 0), False)[last]
    run = np.unique(np.cumsum(calls.trains)[first[found]], return_inverse=True)[1]
    count = int(run.max()) + 1
    has_own_batches = sum_by(run, (calls.is_fetch[first] & ~joins_training)[found], count) > 1
    others = found[~has_own_batches[run]]
    kept = has_own_batches | calls.are_occasional(first[others])
    # The backward of one last pass may have come after the recording.
    if not calls.trains[last[found[-1]] :].any() and size[found[run == count - 1]].sum() < 1.5:
        kept[-1] = False

    begin = np.where(calls.is_fetch[first], first, -max_by(batch[in_model], -in_model, len(first)))[found]
    end = np.where(joins_training, max_by(batch[in_model], in_model, len(first)), last)[found]
    return Intervals.union_of(-max_by(run, -calls.start[begin], count)[kept], max_by(run, calls.end[end], count)[kept])


def _saves(calls: _Calls) -> Intervals:
    """An occasional `state_dict()`, which detaches every parameter in a row, and the pause after it in which tensors
    are only copied."""
    trace, events, steps = calls.trace, calls.trace.events, calls.trace.steps
    is_detach = (calls.name == trace.names.find("aten::detach")) & ~calls.trains
    first, after = np.flatnonzero(np.diff(is_detach, prepend=False, append=False)).reshape(-1, 2).T
    gradients = np.count_nonzero(events.name == trace.names.find("torch::autograd::AccumulateGrad")) / calls.passes
    first = first[(after - first >= max(0.9 * gradients, _LEAST_TENSORS)) & (calls.step[first] >= 0)]
    if not gradients or not len(first) or not calls.are_occasional(first):
        return Intervals.none()
    views = [trace.names.find(f"aten::{name}") for name in ("set_", "view", "reshape", "select", "contiguous")]
    resumes = calls.start[calls.trains | ~(calls.is_setup | np.isin(calls.name, views))]
    start, step_end = calls.start[first], np.maximum(steps.host_end, steps.host_start)[calls.step[first]]
    end = np.minimum(np.append(resumes, step_end.max())[np.searchsorted(resumes, start)], step_end)
    is_long = end - start >= _LEAST_SAVE * np.median(steps.end - steps.start)
    return Intervals.union_of(start[is_long], end[is_long])
