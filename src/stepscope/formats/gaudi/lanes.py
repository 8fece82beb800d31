"""The engines' lanes in a Chrome trace: their begins and ends, and their cards."""

from collections.abc import Sequence

import numpy as np

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.formats.gaudi import names
from stepscope.model.arguments import Scope
from stepscope.model.arrays import UNKNOWN, Array, max_by


def argument_per_track(document: JsonDraft, key: str) -> list[str | None]:
    """One value of the argument on each track, from its slices or its begins and ends."""
    cells = np.full(len(document.tracks), UNKNOWN)
    for table, rows in ((document.events, np.arange(len(document.events))), (document.marks, document.marks_of("BE"))):
        found = document.arguments.cells_of(table, rows, key)
        cells = np.maximum(cells, max_by(table.track[rows], found, len(cells)))
    return [str(value) if (value := document.arguments.value(cell)) not in (None, "") else None for cell in cells]


def join_pairs(document: JsonDraft, is_lane: Array) -> None:
    """An engine is a pipeline, so its work ends in the order in which it began. Host calls nest as usual."""

    def on_lanes() -> Array:
        rows = document.marks_of("BE")
        kept: Array = rows[is_lane[document.marks.track[rows]]]
        return kept

    marks, rows = document.marks, on_lanes()
    if len(rows):
        rows = rows[~document.names.classify(marks.name[rows], names.is_bookkeeping, bool)]
        context = document.arguments.cells_of(marks, rows, "id", scope=Scope.OUTER)
        document.join(rows, marks.phase[rows] == ord("B"), [marks.track[rows], context], first_in_first_out=True)
        document.marks.phase[on_lanes()] = ord("i")  # what is left must not be paired, or counted, again
    document.join_pairs()


def cards_of(document: JsonDraft, rows: Array) -> Array:
    """The card of each row: its own word, else its track's or its process's, else the only card there is, else 0."""

    def number(text: object) -> int:
        card = names.card_in(str(text))
        return -1 if card is None else card

    events = document.events
    cells, inverse = np.unique(document.arguments.cells_of(events, rows, "Device"), return_inverse=True)
    card = np.array([number(document.arguments.value(cell)) for cell in cells], np.int64)[inverse]
    of_process = np.array([number(track.process_name) for track in document.tracks], np.int64)
    of_track = np.maximum(max_by(events.track[rows], card, len(document.tracks)), of_process)
    card = np.where(card < 0, of_track[events.track[rows]], card)
    known = np.unique(card[card >= 0])
    return np.where(card < 0, known[0] if len(known) == 1 else 0, card)


def put_on_engines(document: JsonDraft, rows: Array, cards: Array, engines: Sequence[str | None]) -> None:
    """`engines` has the family of each track as it is now; one that is shared with the host is split."""
    before = document.events.track[rows]
    document.put_on_devices(rows, cards)
    origin = max_by(document.events.track[rows], before, len(document.tracks))
    for track in np.flatnonzero(origin >= 0).tolist():
        document.tracks[track].engine = engines[origin[track]]
