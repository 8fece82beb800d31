"""The engines' lanes in a Chrome trace: their begins and ends, and their cards."""

from collections.abc import Sequence

import numpy as np

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.formats.gaudi import names
from stepscope.model.arguments import Scope
from stepscope.model.arrays import UNKNOWN, Ids, Mask, max_by


def argument_per_track(draft: JsonDraft, key: str) -> list[str | None]:
    """One value of the argument on each track, from its slices or its begins and ends."""
    cells = np.full(len(draft.tracks), UNKNOWN)
    for table, rows in ((draft.events, np.arange(len(draft.events))), (draft.marks, draft.marks_of("BE"))):
        found = draft.arguments.cells_of(table, rows, key)
        cells = np.maximum(cells, max_by(table.track[rows], found, len(cells)))
    return [str(value) if (value := draft.arguments.value(cell)) not in (None, "") else None for cell in cells]


def join_pairs(draft: JsonDraft, is_lane: Mask) -> None:
    """Joins begins and ends: first in, first out on engines, which are pipelines, and nested on the host."""

    def on_lanes() -> Ids:
        rows = draft.marks_of("BE")
        return rows[is_lane[draft.marks.track[rows]]]

    marks, rows = draft.marks, on_lanes()
    if len(rows):
        rows = rows[~draft.names.classify(marks.name[rows], names.is_bookkeeping, bool)]
        context = draft.arguments.cells_of(marks, rows, "id", scope=Scope.OUTER)
        draft.join(rows, marks.phase[rows] == ord("B"), [marks.track[rows], context], first_in_first_out=True)
        draft.marks.phase[on_lanes()] = ord("i")  # what is left must not be paired, or counted, again
    draft.join_pairs()


def cards_of(draft: JsonDraft, rows: Ids) -> Ids:
    """The card of each row: from its own arguments, else its track or process, else the only card there is, else 0."""
    events = draft.events
    cells, inverse = np.unique(draft.arguments.cells_of(events, rows, "Device"), return_inverse=True)
    card = np.array([names.card_in(str(draft.arguments.value(cell))) for cell in cells], np.int64)[inverse]
    of_process = np.array([names.card_in(track.process_name or "") for track in draft.tracks], np.int64)
    of_track = np.maximum(max_by(events.track[rows], card, len(draft.tracks)), of_process)
    card = np.where(card < 0, of_track[events.track[rows]], card)
    known = np.unique(card[card >= 0])
    return np.where(card < 0, known[0] if len(known) == 1 else 0, card)


def put_on_engines(draft: JsonDraft, rows: Ids, cards: Ids, engines: Sequence[str | None]) -> None:
    """Moves `rows` to device tracks of their cards. `engines` holds the engine family of each present track."""
    before = draft.events.track[rows]
    draft.put_on_devices(rows, cards)
    origin = max_by(draft.events.track[rows], before, len(draft.tracks))
    for track in np.flatnonzero(origin >= 0).tolist():
        draft.tracks[track].engine = engines[origin[track]]
