"""NVTX: ranges, marks and names, with the fields that PyTorch's emit_nvtx appends to an operator's name."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from stepscope.formats.builder import Coded
from stepscope.formats.nsight.session import Process, Session
from stepscope.formats.range_labels import Labels, parse_labels
from stepscope.formats.ranges import is_operator
from stepscope.formats.sqlite import Batch, times
from stepscope.model.arrays import UNKNOWN, Array, Ids, Times, is_any
from stepscope.model.kinds import Kind

_TABLE = "NVTX_EVENTS"
_COLUMNS = ("start", "end", "eventType", "globalTid", "endGlobalTid", "textId", "domainId")
# Event types. Each is followed by its twin from a text file of annotations.
_MARKS = (34, 65)
_STACKED = (59, 70, 35, 66, UNKNOWN)
_FREE = (60, 71, 37, 68)
_LONE_ENDS = (36, 67, 38, 69)
_THREAD_NAME, _DOMAIN_NAME = 39, 75
_Domains = dict[tuple[int, int], str]  # their names, by process and id


def read_ranges(session: Session, communicators: Batch) -> None:
    """Adds NVTX ranges and marks. Those of a process without a trace go to the first trace, for display only."""
    domains = _read_names(session)
    may_add = not session.processes
    for whole in session.database.batches(_TABLE, _COLUMNS, "text"):
        batch, labels = _with_parsed_labels(session, whole)
        batch = batch.take(is_any(batch["eventType"], *_MARKS, *_STACKED, *_FREE, *_LONE_ENDS))
        for process, own in session.split(batch, "globalTid", may_add=may_add):
            _add_ranges(session, process, own, labels, domains, is_guest=False)
        is_guest = ~np.isin(session.keys(batch["globalTid"]), [UNKNOWN, *session.processes])
        if is_guest.any():
            host = session.processes[min(session.processes)]
            _add_ranges(session, host, batch.take(is_guest), labels, domains, is_guest=True)
    _read_communicators(session, communicators)


def _read_names(session: Session) -> _Domains:
    """Names threads, and returns the names of domains."""
    wanted = f"eventType IN ({_THREAD_NAME}, {_DOMAIN_NAME})"
    rows = session.database.rows(_TABLE, "eventType", "globalTid", "domainId", "text", "textId", where=wanted)
    text_ids = [row["textId"] if type(row["textId"]) is int else UNKNOWN for row in rows]
    domains = {}
    for row, text in zip(rows, session.strings.of(np.array(text_ids)), strict=True):
        if type(thread := row["globalTid"]) is int and (name := str(row["text"] or text or "")):
            if row["eventType"] == _THREAD_NAME:
                session.name_thread(thread, name)
            else:
                domains[int(session.keys(np.array([thread]))[0]), row["domainId"]] = name
    return domains


def _with_parsed_labels(session: Session, batch: Batch) -> tuple[Batch, Labels]:
    texts = batch.texts()
    distinct, inverse = np.unique(batch["textId"], return_inverse=True)
    registered = pa.array([(text or "").encode() for text in session.strings.of(distinct)], pa.large_binary())
    texts = compute.if_else(compute.equal(compute.binary_length(texts), 0), registered.take(inverse), texts)
    columns, labels = parse_labels(texts)
    return Batch(batch.columns | columns), labels


def _add_ranges(
    session: Session, process: Process, batch: Batch, labels: Labels, domains: _Domains, *, is_guest: bool
) -> None:
    builder, types = process.builder, batch["eventType"]

    def described(rows: Batch) -> dict[str, Any]:
        domain = Coded.of_rows(lambda *key: domains.get(key), session.keys(rows["globalTid"]), rows["domainId"])
        arguments = {"Sequence number": rows["sequence"], "Input Dims": Coded(rows["shapes"], labels.shapes)}
        return {
            "arguments": arguments | {"domain": domain},
            "name": builder.names_for(labels.names.__getitem__, rows["name"]),
            "category": builder.name("nvtx"),
        }

    if len(marks := batch.take(is_any(types, *_MARKS))):
        track = session.threads(process, marks["globalTid"])
        builder.add_marks(times(marks)["start"], "i", track=track, **described(marks))
    ranges = batch.take(is_any(types, *_STACKED, *_FREE))
    if not is_guest:
        process.unpaired += int(np.count_nonzero(is_any(types, *_LONE_ENDS)) + np.sum(ranges["end"] == UNKNOWN))
    if not len(ranges):
        return
    track, timed = session.threads(process, ranges["globalTid"]), times(ranges, may_be_open=True)
    if (aside := _crossing_ranges(ranges, track, **timed)).any():
        track[aside] = session.threads(process, ranges["globalTid"][aside], "ranges", nests=False)
    by_name = np.array([[is_operator(name, has_fields=has) for has in (False, True)] for name in labels.names])
    are_operators = by_name[ranges["name"], ranges["has_fields"].astype(np.int8)] | (ranges["sequence"] >= 0)
    kind = int(Kind.OTHER) if is_guest else np.where(are_operators, int(Kind.OP), int(Kind.ANNOTATION))
    builder.add_events(timed["start"], duration=timed["duration"], track=track, kind=kind, **described(ranges))


def _crossing_ranges(ranges: Batch, track: Ids, start: Times, duration: Times) -> Array:
    """A mask of the start/end ranges that cross threads or other ranges, as push/pop ranges cannot."""
    is_free, ended_on = is_any(ranges["eventType"], *_FREE), ranges["endGlobalTid"]
    aside: Array = is_free & (((ended_on != UNKNOWN) & (ended_on != ranges["globalTid"])) | (duration < 0))
    end = start + duration.clip(min=0)
    for each in np.unique(track[is_free & ~aside]).tolist():
        own = np.flatnonzero((track == each) & ~aside & (duration > 0))
        rows = own[is_free[own]]
        # A range nests if those that begin in it are those that end in it, which sums over their rows tell.
        begun = _sums_within(start[own], own, start[rows], end[rows])
        aside[rows] = begun != _sums_within(end[own] - 1, own, start[rows], end[rows])
    return aside


def _sums_within(time: Times, rows: Ids, start: Times, end: Times) -> Array:
    order = np.argsort(time, kind="stable")
    totals = np.append([0], np.cumsum((rows[order] + 1) ** 2))
    sums: Array = totals[np.searchsorted(time[order], end)] - totals[np.searchsorted(time[order], start)]
    return sums


def _read_communicators(session: Session, made: Batch) -> None:
    """Sets each process's rank and world size from its largest NCCL communicator, if all processes agree."""
    told = list(zip(*(made[name].tolist() for name in ("globalTid", "size", "place")), strict=True))
    for row in session.database.rows(_TABLE, "jsonText", "globalTid", where="jsonText LIKE '%No. of ranks%'"):
        size, rank = (
            re.search(rf'"{re.escape(key)}"\s*:\s*"?(\d{{1,7}})', str(row["jsonText"]))
            for key in ("No. of ranks", "Rank")
        )
        told += [(row["globalTid"], int(size[1]), int(rank[1]))] if size and rank else []
    ranks: dict[int, dict[int, list[int]]] = {}
    for thread, count, place in told:
        if place < count < 10**7 and (process := session.process_of(thread)):
            ranks.setdefault(process.key, {}).setdefault(count, []).append(place)
    largest = {key: (max(sizes), set(sizes[max(sizes)])) for key, sizes in ranks.items()}
    numbers = [number for _, own in largest.values() for number in own]
    # Two numbers for one process, or one for two, mean that the communicators seen are parts of the job.
    if len(set(numbers)) == len(numbers) == len(largest) and len({size for size, _ in largest.values()}) == 1:
        for key, (size_of_job, own) in largest.items():
            capture = session.processes[key].capture
            capture.rank, capture.world_size, capture.rank_source = min(own), size_of_job, "collectives"
