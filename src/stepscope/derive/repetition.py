"""Steps for a trace with no markers, from what repeats in it.

The layers of one forward pass repeat too. So a landmark of a whole iteration is preferred, and bare repetition counts
only when nothing but tensor set-up comes before it: a model's layers follow an embedding or a stem.
"""

import re
from collections.abc import Iterator

import numpy as np

from stepscope.derive.iteration_marks import find_iterations
from stepscope.derive.nesting import outermost
from stepscope.model.arrays import Array, Ids, Mask, Times, group_numbers, ids, is_any, sum_by
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Steps, Trace

_MOST_CANDIDATES = 6
_LONGEST_STRIDE = 16
_MOST_OPTIMIZERS = 4  # in one iteration
_LAYER = re.compile(r"(?i)(layer|block)s?[._ /\[]?\d")


def infer_steps(trace: Trace) -> Steps | None:
    events = trace.events
    activity = events.placed(np.flatnonzero(is_any(events.kind, int(Kind.OP), int(Kind.RUNTIME))))
    if not len(activity):
        return None
    sequence = _Sequence(trace)
    for anchor, edges in _candidates(trace, sequence, activity):
        covered = np.diff(np.searchsorted(sequence.start, edges[[0, -1]]))[0]
        role, count = events.role[anchor], len(edges) - 1
        is_enough = count > 1 and covered >= len(sequence.start) / 2
        is_iteration = anchor in find_iterations(trace)[0]
        if not (is_enough or (role == Role.ITERATION and count == 1)) or not (np.diff(edges) > 0).all():
            continue
        backward = _stretch_of(trace, events.placed(events.with_role(Role.BACKWARD)), edges)
        trained = len(np.unique(backward[(backward >= 0) & (backward < count)]))
        ends_passes = is_iteration or role == Role.OPTIMIZER
        if _are_layers(trace, edges) or (not ends_passes and _splits_a_pass(trace, edges, backward)):
            continue
        return Steps(
            np.arange(count),
            host_start=edges[:-1],
            host_end=edges[1:],
            marker=ids(count),
            method="repetition",
            anchor=trace.names[events.name[anchor]],
            are_sure=bool(ends_passes or role == Role.DATA_LOADING or trained >= max(count - 1, 2)),
        )
    return None


def _stretch_of(trace: Trace, rows: Ids, edges: Times) -> Ids:
    return np.searchsorted(edges, trace.events.start[rows], "right") - 1


def _splits_a_pass(trace: Trace, edges: Times, backward: Ids) -> bool:
    """Whether the cuts part operators from their gradients. `backward` has the stretch of each backward operator."""
    events = trace.events
    linked = events.placed(np.flatnonzero(events.forward >= 0))
    if not len(linked):
        return len(np.unique(backward)) == 1
    # Steps that begin in mid-pass part them too, but then each has a backward pass.
    is_parted = _stretch_of(trace, linked, edges) != _stretch_of(trace, events.forward[linked], edges)
    return bool(is_parted.mean() > 0.25 and len(np.unique(backward)) <= len(edges) / 2)


def _are_layers(trace: Trace, edges: Times) -> bool:
    """Every step passes through every layer. So where ranges name layers, steps cannot each have their own."""
    events = trace.events
    rows = events.placed(events.of_kind(Kind.ANNOTATION))
    rows = rows[trace.names.classify_by_words(events.name[rows], lambda name: bool(_LAYER.search(name[:300])), bool)]
    rows = rows[(events.start[rows] >= edges[0]) & (events.start[rows] < edges[-1])]
    stretch = np.searchsorted(edges, events.start[rows], "right")
    pairs = len(group_numbers(events.name[rows], stretch)[1])
    return len(rows) > 0 and pairs <= len(np.unique(events.name[rows])) * len(np.unique(stretch)) / 2


class _Sequence:
    """The outermost operators in order of time; in a trace with none, the launches, under their kernels' names."""

    def __init__(self, trace: Trace) -> None:
        events = trace.events
        self.rows = self.named = outermost(events, events.of_kind(Kind.OP))
        if not len(self.rows):
            work = events.work[events.launch[events.work] >= 0]
            work = work[events.start[events.launch[work]] > np.iinfo(np.int64).min]
            self.named = work[np.argsort(events.start[events.launch[work]], kind="stable")]
            self.rows = events.launch[self.named]
        self.name, self.start, self.end = events.name[self.named], events.start[self.rows], events.end(self.rows)
        self.is_setup = (events.role[self.rows] == int(Role.SETUP)) | (events.kind[self.named] > int(Kind.KERNEL))
        # Sums of scrambled names compare stretches whatever the order in which threads interleave.
        scrambled = (self.name.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        self._running = np.cumsum(np.append(np.uint64(0), scrambled ^ scrambled >> np.uint64(29)))

    def alike(self, cuts: Times) -> Mask:
        """Which of the stretches between `cuts` have the commonest content."""
        _, kinds, counts = np.unique(np.diff(self._running[cuts]), return_inverse=True, return_counts=True)
        common: Mask = kinds == np.flatnonzero(counts == counts.max())[-1]
        return common

    def only_setup_before(self, first: int, last: int) -> bool:
        foreign = ~np.isin(self.name[:first], self.name[first:last])
        return not (foreign & ~self.is_setup[:first]).any()


def _candidates(trace: Trace, sequence: _Sequence, activity: Ids) -> Iterator[tuple[int, Array]]:
    """An event that stands for each guess, and the times that it would cut the trace at. The surest come first."""
    events = trace.events

    def from_starts(rows: Ids) -> tuple[int, Times]:
        """The last step takes the activity that follows it, up to the length of the longest other, or twice its own."""
        starts = events.start[rows]
        reach = starts[-1] + (np.diff(starts).max() if len(rows) > 1 else 2 * events.known_duration(rows)[0])
        last = events.end(activity[events.start[activity] < reach]).max(initial=events.end(rows[-1:])[0])
        return int(rows[0]), np.append(starts, last)

    if len(rows := _on_busiest_track(trace, find_iterations(trace)[0])):
        yield from_starts(rows)
        if events.role[rows[0]] == int(Role.ITERATION):
            return
    if len(rows := _last_optimizer(trace, sequence)) > 1:
        first = events.start[np.append(activity, events.placed(events.with_role(Role.DATA_LOADING)))].min()
        yield int(rows[0]), np.append(first, events.end(rows))
    for role in (Role.DATA_LOADING, Role.FORWARD, Role.MODULE):
        if len(rows := _longest_name(trace, outermost(events, events.with_role(role)))) > 1:
            yield from_starts(rows)
    for rows in _covering_annotations(trace, sequence):
        yield from_starts(rows)
    if trace.capture.is_cut:  # what is left may be one thread's share of one step
        return
    # A loose fit can be a fraction of the true period, so it is tried only after every close one.
    for least_alike in (0.9, 0.6):
        yield from _periods(sequence, least_alike)


def _on_busiest_track(trace: Trace, rows: Ids) -> Ids:
    track = trace.events.track[rows]
    return rows[track == np.bincount(track).argmax()] if len(rows) else rows


def _longest_name(trace: Trace, rows: Ids) -> Ids:
    events, rows = trace.events, _on_busiest_track(trace, rows)
    totals = sum_by(events.name[rows], events.known_duration(rows), len(trace.names))
    chosen: Ids = rows[events.name[rows] == totals.argmax()]
    return chosen


def _last_optimizer(trace: Trace, sequence: _Sequence) -> Ids:
    """The optimizer step that closes each iteration, of which there may be several in one."""
    events = trace.events
    rows = _on_busiest_track(trace, outermost(events, events.with_role(Role.OPTIMIZER)))
    if len(rows) > 1 and len(backward := np.sort(events.start[events.placed(events.with_role(Role.BACKWARD))])):
        # Optimizers that share one backward pass are one update.
        is_last = np.append(np.diff(np.searchsorted(backward, events.end(rows))) > 0, True)
        rows = rows[is_last] if is_last.sum() > 1 or len(rows) <= _MOST_OPTIMIZERS else rows
    for stride in range(1, min(len(rows) // 3, _MOST_OPTIMIZERS) + 1):
        chosen = rows[stride - 1 :: stride]
        alike = sequence.alike(np.searchsorted(sequence.start, events.end(chosen)))
        if alike.mean() > 2 / 3:
            return chosen
    if len(rows) == 4 and sequence.alike(np.searchsorted(sequence.start, events.end(rows))).tolist() == [1, 0, 1]:
        return rows[1::2]  # two iterations of two models that take turns
    names, last_seen = np.unique(events.name[rows][::-1], return_index=True)
    return rows[events.name[rows] == names[last_seen.argmin()]] if len(rows) else rows


def _covering_annotations(trace: Trace, sequence: _Sequence) -> Iterator[Array]:
    """Annotations of one name, numbers aside, that hold nearly every operator."""
    events = trace.events
    rows = events.timed(events.of_kind(Kind.ANNOTATION))
    stems: dict[str, int] = {}
    stem = trace.names.classify_by_words(
        events.name[rows], lambda name: stems.setdefault(re.sub(r"\d+", "", name), len(stems)), np.int32
    )
    totals = sum_by(stem, events.duration[rows], len(stems)) * (np.bincount(stem, minlength=len(stems)) > 1)
    for candidate in np.argsort(-totals)[:_MOST_CANDIDATES]:
        chosen = _on_busiest_track(trace, outermost(events, rows[stem == candidate]))
        if len(chosen) < 2 or not len(sequence.start):
            continue
        first, last = np.searchsorted(sequence.start, [events.start[chosen[0]], events.end(chosen)[-1]])
        covered = events.covered(chosen).contains(sequence.start) | sequence.is_setup
        if covered.mean() >= 0.9 and last > first and sequence.only_setup_before(first, last):
            yield chosen


def _periods(sequence: _Sequence, least_alike: float) -> Iterator[tuple[int, Array]]:
    """Cuts at a rare operator, or at every second or third of them, that give stretches with the same content."""
    name = sequence.name
    counts = np.bincount(name[~sequence.is_setup])
    distinct, examples = np.unique(counts, return_index=True)
    for anchor in examples[distinct > 1][:_MOST_CANDIDATES]:
        places = np.flatnonzero(name == anchor)
        for stride in range(1, min(len(places) // 2, _LONGEST_STRIDE) + 1):
            cuts = places[::stride]
            typical = int(np.flatnonzero(sequence.alike(cuts))[0])
            period = name[cuts[typical] : cuts[typical + 1]]
            # A step begins not at the anchor, but as far before it as the start of the trace still fits the period.
            reach = min(int(cuts[0]), len(period) - 1)
            fits = name[cuts[0] - reach : cuts[0]][::-1] == period[::-1][:reach]
            cuts = cuts - (reach if fits.all() else int(fits.argmin()))
            cuts = np.append(cuts, [min(cuts[-1] + len(period), len(name))])
            alike = sequence.alike(cuts)
            left_over = np.count_nonzero(~sequence.is_setup) - np.count_nonzero(~sequence.is_setup[cuts[0] : cuts[-1]])
            if (
                alike.sum() >= (3 if left_over else 2)
                and alike.mean() > least_alike
                and left_over <= len(period)
                and sequence.only_setup_before(cuts[0], cuts[-1])
            ):
                yield (
                    int(sequence.named[places[0]]),
                    np.append(sequence.start[cuts[:-1]], sequence.end[: cuts[-1]].max()),
                )
