"""The trace analyzer's table, as CSV or a workbook: one row for each node of the graph.

A row tells when the node began and ended, and for how long in between any engine was active, but not when that was.
So a node becomes one event as long as its active time, which has a place only if no figure depends on the gaps.
"""

from unicodedata import normalize

import numpy as np

from stepscope.formats.builder import Builder
from stepscope.formats.draft import Draft
from stepscope.formats.gaudi import SYNAPSE, names, tables, work
from stepscope.model.arrays import UNKNOWN, Mask, Times
from stepscope.model.format import Probe
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind
from stepscope.model.message import say
from stepscope.model.trace import Capture, Caveat, Links, Trace, Track
from stepscope.sources.archives import is_zip
from stepscope.sources.content import Content
from stepscope.sources.scratch import Scratch
from stepscope.sources.sheets.numbers import Numbers
from stepscope.sources.sheets.reading import has_table, read_table
from stepscope.sources.sheets.sheet import Header

_FORMAT = "gaudi-nodes"
_START, _END, _DURATION, _ACTIVE = "Start time of node", "End time of node", "Duration (us)", "Active (us)"
_HEADER = Header((("Unit",), ("Node Name",), (_DURATION, _ACTIVE)))
_ROUNDING_NS = 2  # each of the analyzer's figures is rounded by itself
_ADVICE = say("Open the event CSV or the .hltv of the same capture")


def probe(content: Content) -> Probe | None:
    if not has_table(content, _HEADER):
        return None
    return Probe(_FORMAT, twin_key=tables.twin_key(content.path), fidelity=0 if is_zip(content) else 1)


def read(content: Content, scratch: Scratch) -> list[tuple[Trace, Links]]:
    sheet, builder = read_table(content, _HEADER), Builder(scratch)
    numbers = Numbers(sheet, [_START, _END, _DURATION, _ACTIVE])
    times = [numbers.microseconds(heading) for heading in (_START, _END, _DURATION, _ACTIVE)]
    unit, name = sheet.column("Unit"), sheet.column("Node Name")
    families = [names.engine_in(text) or text.upper() for text in (normalize("NFKC", each) for each in unit.texts)]
    is_used = ~unit.where("") & ~name.where("") & ((times[2].ns >= 0) | (times[3].ns >= 0))
    rows = np.flatnonzero(is_used)
    rows = rows[np.argsort(times[0].ns[rows], kind="stable")]
    start, end, length, active = (each.ns[rows] for each in times)
    length = np.where((length < 0) & (start != UNKNOWN) & (end != UNKNOWN), end - start, length)

    engine, track, exposed = unit.each(families)[rows], np.zeros(len(rows), np.int32), np.full(len(rows), UNKNOWN)
    totals = {}
    for family in sorted(set(engine.tolist())):
        own = engine == family
        track[own] = builder.add_track(Track(family, family, family, device=0, engine=family, nests=False))
        exposed[own] = numbers.microseconds(f"Exposed {family} (us)").ns[rows[own]]
        totals[family] = _totals(start[own], length[own], active[own], exposed[own])
    arguments = tables.argument_columns(sheet, numbers, (_START, _END, _DURATION, _ACTIVE, "Op Type"), ["Node Name"])
    builder.add_events(
        np.where(start == UNKNOWN, 1, start),
        {**tables.rows_of(arguments, rows), "exposed_ns": exposed},
        name=name.each(builder.names(name.texts))[rows],
        track=track,
        duration=active if sheet.heading(_ACTIVE) else Draft.UNPAIRED_DURATION,
        kind=Kind.OTHER,
    )

    draft, capture = builder.draft(), Capture(_FORMAT, SYNAPSE.name)
    tables.record_damage(draft, capture, sheet, is_used, times)
    links = work.interpret(draft, capture, per_engine=False)
    capture.argument_keys["exposed_ns"], capture.options = ["exposed_ns"], {"device": _ADVICE}
    trace = draft.finish(capture, work.describe_cards(draft))
    if not len(rows):
        return [(trace, links)]
    trace.devices[0].engine_totals = totals
    if not _union_is_known(start, length, active):
        trace.events.start[:] = UNKNOWN
        capture.missing_device_time = (
            say("the table says how long each node was active but not when, and nodes with pauses overlap others")
            if (active >= 0).all() and (start != UNKNOWN).all()
            else say(
                "the table lacks the start or the active time of some nodes, and a node's duration includes its pauses"
            )
        )
    elif pauses := int(np.count_nonzero(length - active > _ROUNDING_NS)):
        message = say(
            "{pauses:,} of the nodes paused, and the table does not say when. Each is shown from its start "
            "for its active time, so busy time is right, but the idle time after it is not in its true place.",
            pauses=pauses,
        )
        capture.caveats.append(Caveat("active-time", "note", message, say("{phrase}.", phrase=_ADVICE)))
    return [(trace, links)]


def _overlap_others(start: Times, length: Times) -> Mask:
    """A mask of the nodes that overlap another. They must be in order of start."""
    end = start + length
    overlaps = np.zeros(len(start), bool)
    overlaps[1:] = np.maximum.accumulate(end)[:-1] - start[1:] > _ROUNDING_NS
    overlaps[:-1] |= end[:-1] - start[1:] > _ROUNDING_NS
    return overlaps


def _union_is_known(start: Times, length: Times, active: Times) -> bool:
    """Whether busy time can be computed: all times are known, and no node that paused overlaps another."""
    if (start == UNKNOWN).any() or (length < 0).any() or (active < 0).any():
        return False
    return not (_overlap_others(start, length) & (length - active > _ROUNDING_NS)).any()


def _totals(start: Times, length: Times, active: Times, exposed: Times) -> dict[str, int | None]:
    """The busy and exposed time of one engine family. Exposed times add up only if no nodes overlap."""
    if not _union_is_known(start, length, active):
        return {"busy_ns": None, "exposed_ns": None}
    adds_up = (exposed >= 0).all() and not _overlap_others(start, length).any()
    busy = Intervals.union_of(start, start + active).length
    return {"busy_ns": busy, "exposed_ns": min(int(exposed.sum()), busy) if adds_up else None}
