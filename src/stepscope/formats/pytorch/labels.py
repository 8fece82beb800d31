"""Gives events the arguments that our recorder's hooks noted for them. A label whose event is in doubt is unused."""

import numpy as np

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.formats.editing import Editor
from stepscope.knowledge import recorded_labels
from stepscope.knowledge.collectives import ARGUMENT_KEYS, SEQUENCE_KEY, operation_of, runs_on_host
from stepscope.model.arrays import UNKNOWN, Ids, Integers, Times, group_numbers
from stepscope.model.kinds import Kind, Operation

_SLACK_NS = 200_000  # between the profiler's clock and Python's
_MOST_SETS = 1_000


def apply(draft: JsonDraft) -> None:
    events, marks = draft.events, draft.marks
    if (category := draft.names.find(recorded_labels.CATEGORY)) < 0:
        return
    labels = np.flatnonzero((marks.category == category) & (marks.start != UNKNOWN))
    labels = labels[np.argsort(marks.start[labels], kind="stable")]
    named = events.placed(np.flatnonzero(np.isin(events.name, marks.name[labels]) & (events.kind == Kind.ANNOTATION)))
    named = named[np.argsort(events.start[named], kind="stable")]
    is_queued = draft.names.classify(marks.name[labels], _runs_on_a_thread_of_its_own, bool)
    track = np.where(is_queued, -1, marks.track[labels])
    number, firsts = group_numbers(marks.name[labels], track)
    pairs = [(labels[:0], named[:0])]
    for index, first in enumerate(firsts[:_MOST_SETS].tolist()):
        own, rows = labels[number == index], named[events.name[named] == marks.name[labels[first]]]
        if is_queued[first]:
            pairs += _by_queue(draft, own, rows)
        else:
            rows = rows[events.track[rows] == track[first]]
            ours, theirs = _by_time(marks.start[own], events.start[rows])
            pairs.append((own[ours], rows[theirs]))
    _copy_arguments(draft, *(np.concatenate(column) for column in zip(*pairs, strict=True)))


def _runs_on_a_thread_of_its_own(name: str) -> bool:
    return runs_on_host(name) and operation_of(name) < Operation.SEND


def _by_time(noted: Times, starts: Times) -> tuple[Ids, Ids]:
    """Pairs labels with events of their own thread: in order if none is missing, else those nearest to each other."""
    if len(noted) == len(starts) or not len(starts):
        return np.arange(len(starts)), np.arange(len(starts))
    nearest_event, nearest_label = _nearest(starts, noted), _nearest(noted, starts)
    is_sure = nearest_label[nearest_event] == np.arange(len(noted))
    is_sure &= np.abs(starts[nearest_event] - noted) <= 5 * _SLACK_NS
    return np.flatnonzero(is_sure), nearest_event[is_sure]


def _nearest(times: Times, wanted: Times) -> Ids:
    return np.searchsorted(times[:-1] + np.diff(times) // 2, wanted)


def _by_queue(draft: JsonDraft, labels: Ids, rows: Ids) -> list[tuple[Ids, Ids]]:
    """Each group has threads of its own, which take its collectives in order. Those of two groups may overtake."""
    events, marks = draft.events, draft.marks
    # The flight recorder forgets the oldest. Without it, which collectives were not seen is not known.
    is_complete = (draft.arguments.cells_of(marks, labels, SEQUENCE_KEY) != UNKNOWN).all()
    if len(rows) > len(labels) and is_complete:
        rows = rows[-len(labels) :]
    if not len(rows) or len(rows) > len(labels):
        return []
    group = group_numbers(draft.arguments.cells_of(marks, labels, ARGUMENT_KEYS["group"]))[0]
    thread = group_numbers(events.track[rows])[0]
    if group.max() * thread.max() > _MOST_SETS**2:
        return []
    owner = _owners(thread, group[: len(rows)])
    pairs = []
    for each in np.unique(owner)[:_MOST_SETS].tolist():
        own, run = labels[group == each], rows[owner[thread] == each]
        # One that had not begun when the profiler stopped has no event.
        is_whole = 0 <= len(own) - len(run) <= len(labels) - len(rows)
        if is_whole and (marks.start[own[: len(run)]] <= events.start[run] + _SLACK_NS).all():
            pairs.append((own[: len(run)], run))
    return pairs


def _owners(thread: Ids, group: Integers) -> Ids:
    """Each thread's group: the one whose turn it most often was when that thread began a collective."""
    votes = np.zeros((thread.max() + 1, group.max() + 1), np.int64)
    np.add.at(votes, (thread, group), 1)
    owners: Ids = votes.argmax(axis=1)
    return owners


def _copy_arguments(draft: JsonDraft, labels: Ids, rows: Ids) -> None:
    """An argument that an event has already, as in an exported trace, stays."""
    if not len(rows):
        return
    arguments, events, editor = draft.arguments, draft.events, Editor(draft)
    owner, key, cell = arguments.members(events, rows)
    label, new_key, new_cell = arguments.members(draft.marks, labels)
    by_row, by_label = np.argsort(rows), np.argsort(labels)
    owner = np.append(by_row[np.searchsorted(rows[by_row], owner)], by_label[np.searchsorted(labels[by_label], label)])
    key, cell = np.append(key, new_key), np.append(cell, new_cell)
    kept = np.sort(np.unique(owner.astype(np.int64) << 32 | key, return_index=True)[1])
    events.shape[rows], events.first_cell[rows] = editor.store(len(rows), owner[kept], key[kept], cell[kept])
    editor.save()
