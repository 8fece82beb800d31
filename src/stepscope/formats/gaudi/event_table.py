"""The Synapse profiler's CSV: one row for each begin, end, instant and counter sample of each engine."""

import numpy as np

from stepscope.formats.builder import Builder, Coded
from stepscope.formats.chrome.pairs import pair
from stepscope.formats.draft import Draft
from stepscope.formats.gaudi import SYNAPSE, names, tables, work
from stepscope.model.arrays import UNKNOWN, Ids, Integers, Mask, Times, group_numbers
from stepscope.model.damage import Damage
from stepscope.model.format import Probe
from stepscope.model.kinds import Kind
from stepscope.model.trace import Capture, Links, Trace, Track
from stepscope.sources.content import Content
from stepscope.sources.scratch import Scratch
from stepscope.sources.sheets.numbers import Numbers
from stepscope.sources.sheets.reading import has_table, read_table
from stepscope.sources.sheets.sheet import Header, Sheet

_FORMAT = "gaudi-events"
_TIME = "Timestamp[usec]"
_HEADER = Header((("Name",), ("Engine",), ("Event type",), (_TIME,)))
_PHASES = {"BEGIN": "B", "END": "E", "INSTANT": "i", "COUNTER": "C"}
_BUS_MONITOR_SERIES = ("BMON min", "BMON avg", "BMON max", "BMON matches", "BMON configured cycles")
_SERIES = ("SPMU value", *_BUS_MONITOR_SERIES, "NIC Packets amount")
_KNOWN = ("HW Event description", "Recipe ID", "Recipe name", "Operation", "Context ID", "Device", "Data Type")


def probe(content: Content) -> Probe | None:
    return Probe(_FORMAT, twin_key=tables.twin_key(content.path), fidelity=2) if has_table(content, _HEADER) else None


def read(content: Content, scratch: Scratch) -> list[tuple[Trace, Links]]:
    sheet, builder = read_table(content, _HEADER), Builder(scratch)
    numbers = Numbers(sheet, [_TIME])
    times = numbers.microseconds(_TIME)
    types, name, engine = sheet.column("Event type"), sheet.column("Name"), sheet.column("Engine")
    phase = types.each([ord(_PHASES.get(text.upper(), "\0")) for text in types.texts])
    is_used = (phase > 0) & (times.ns != UNKNOWN) & ~engine.where("")
    shared = {"name": name.each(builder.names(name.texts)), "track": _add_tracks(builder, sheet, is_used)}
    arguments = tables.argument_columns(sheet, numbers, _SERIES + _KNOWN, ("Name", "Engine", "Event type", _TIME))

    def add_marks(rows: Ids, letter: str, columns: dict[str, Coded]) -> None:
        own = {key: column[rows] for key, column in shared.items()}
        builder.add_marks(times.ns[rows], letter, tables.rows_of(columns, rows), **own)

    def of_phase(letter: str) -> Ids:
        return np.flatnonzero(is_used & (phase == ord(letter)))

    is_signal = name.each([names.is_bookkeeping(text) for text in name.texts]).astype(bool)
    phase[is_signal & (phase != ord("C"))] = ord("i")
    on_device = np.array([track.device is not None for track in builder.tracks], bool)
    begins, ends = of_phase("B"), of_phase("E")
    partner = _ends_of(begins, ends, times.ns, shared["track"], sheet.column("Context ID").codes, on_device)
    lone_ends = np.setdiff1d(ends, partner)

    builder.add_events(
        times.ns[begins],
        _arguments_of_pairs(arguments, begins, partner),
        duration=np.where(partner < 0, Draft.UNPAIRED_DURATION, times.ns[partner] - times.ns[begins]),
        kind=np.where(on_device[shared["track"][begins]], Kind.OTHER, Kind.RUNTIME),
        **{key: column[begins] for key, column in shared.items()},
    )
    add_marks(np.concatenate([of_phase("i"), lone_ends]), "i", arguments)
    add_marks(of_phase("C"), "C", {key: column for key, column in arguments.items() if key in _SERIES})

    draft, capture = builder.draft(), Capture(_FORMAT, SYNAPSE.name)
    draft.add_faults(Damage.UNPAIRED, int((partner < 0).sum()) + len(lone_ends))
    tables.record_damage(draft, capture, sheet, is_used, [times])
    links = work.interpret(draft, capture)
    return [(draft.finish(capture, work.describe_cards(draft)), links)]


def _add_tracks(builder: Builder, sheet: Sheet, is_used: Mask) -> Ids:
    """Adds a track per card and engine. Returns each row's track id."""
    columns = [sheet.column(heading) for heading in ("Device", "Engine", "Trace Source")]
    rows = np.flatnonzero(is_used)
    group, examples = group_numbers(*(column.codes[rows] for column in columns))
    lanes = [tuple(column.texts[column.codes[row]] for column in columns) for row in rows[examples]]
    numbers = {}
    for lane in sorted(lanes):
        device, engine, source = lane
        family = None if "host" in source.lower() else names.engine_in(engine)
        if family or source.upper() == "HW":
            card = max(names.card_in(device), 0)
            track = Track(device, engine, engine, device or None, card, family or names.CONTROL, nests=False)
        else:
            track = Track(source, engine, engine, source or None)
        numbers[lane] = builder.add_track(track)
    track_of_row = np.zeros(len(sheet), np.int32)
    track_of_row[rows] = np.array([numbers[lane] for lane in lanes], np.int32)[group]
    return track_of_row


def _ends_of(begins: Ids, ends: Ids, time: Times, track: Ids, context: Integers, on_device: Mask) -> Ids:
    """Each begin's end, or -1: first in, first out on an engine, and nested on the host."""
    end_of = np.full(len(time), -1)
    opens = np.zeros(len(time), bool)
    opens[begins] = True
    # With begins first, a queue pairs alike in whatever order the rows were sorted. A stack needs the file's order.
    for is_queue, rows in ((True, np.concatenate([begins, ends])), (False, np.union1d(begins, ends))):
        rows = rows[on_device[track[rows]] == is_queue]
        keys = [track[rows], context[rows]] if is_queue else [track[rows]]
        partner = pair(time[rows], opens[rows], keys, first_in_first_out=is_queue)
        end_of[rows[partner >= 0]] = rows[partner[partner >= 0]]
    return end_of[begins]


def _arguments_of_pairs(arguments: dict[str, Coded], begins: Ids, ends: Ids) -> dict[str, Coded]:
    """Those of each begin. What its end says differently is kept, as `KEY (end)`."""
    own = tables.rows_of(arguments, begins)
    for key, column in arguments.items():
        if (differs := (ends >= 0) & (column.codes[ends] != own[key].codes)).any():
            own[f"{key} (end)"] = Coded(np.where(differs, column.codes[ends], -1), [*column.values, None])
    return own
