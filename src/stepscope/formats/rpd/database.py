"""Reads an rpd database of schema 1, 2 or 3. Any table or column may be absent."""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from stepscope.formats.rpd import FORMAT, RPD, twin_key
from stepscope.model.arrays import UNKNOWN, Array, follow, latest_match
from stepscope.model.format import SQLITE_MAGIC, Probe, bare_name
from stepscope.model.message import say
from stepscope.model.trace import Capture, Caveat, Links, Trace
from stepscope.sources.content import Content
from stepscope.sources.scratch import Scratch

if TYPE_CHECKING:
    from stepscope.formats.rpd.records import RecordColumns
    from stepscope.formats.sqlite import Database

_SESSION_SHIFT = 32  # each process numbers its rows from a multiple of 2**32
_LAUNCH_COLUMNS = ("gridX", "gridY", "gridZ", "workgroupX", "workgroupY", "workgroupZ", "groupSegmentSize")
_UNREAD_LOG = Caveat(
    "events-lost",
    "warning",
    say("The -wal file beside this database is not empty, and the events in it were not read."),
    say("Once the program has exited, run sqlite3 FILE.rpd 'PRAGMA wal_checkpoint(TRUNCATE)'."),
)
_LOST_NAMES = Caveat(
    "events-lost",
    "warning",
    say("Some names are missing from the table of strings, so calls, kernels and copies may be taken for each other."),
    say("Record again, and let the program exit before copying the file."),
)


def probe(content: Content) -> Probe | None:
    if not content.head.startswith(SQLITE_MAGIC):
        return None
    if not (bare_name(content.path).endswith(".rpd") or re.search(rb'CREATE TABLE "?rocpd_api\b', content.head)):
        return None
    return Probe(FORMAT.name, twin_key=twin_key(content.path), fidelity=1, has_several_workers=True)


def read(content: Content, scratch: Scratch) -> list[tuple[Trace, Links]]:
    from stepscope.formats.rpd.records import Records, traces_of
    from stepscope.formats.sqlite import local_path, opened

    capture = Capture(FORMAT.name, RPD.name)
    with opened(content, scratch) as database:
        strings = _StringTables(database)
        host = _host(database, strings)
        records = Records(strings.texts, host, _device(database, strings, host["id"]))
        for row in database.rows("rocpd_metadata", "tag", "value", where="tag = 'schema_version'", limit=1):
            capture.versions["schema"] = str(row["value"])[:20]
    content.count_as_read(content.source.size)
    if (path := local_path(content)) and os.path.isfile(log := f"{path}-wal") and os.path.getsize(log):
        capture.caveats.append(_UNREAD_LOG)
    if strings.lacks_names:
        capture.caveats.append(_LOST_NAMES)
    return traces_of(records, capture, content.path, scratch)


class _StringTables:
    """Both tables of strings, as one Arrow array whose first text is empty."""

    def __init__(self, database: "Database") -> None:
        import pyarrow as pa

        parts = [pa.array([b""], pa.large_binary())]
        self._tables: dict[str, tuple[int, Array]] = {}
        for table in ("rocpd_string", "rocpd_ustring"):
            first, batches = sum(map(len, parts)), list(database.batches(table, ["id"], "string"))
            self._tables[table] = first, np.concatenate([np.zeros(0, np.int64), *(each["id"] for each in batches)])
            parts += [each.texts() for each in batches]
        self.texts = pa.concat_arrays(parts)
        self.lacks_names = False

    def names(self, ids: Array) -> Array:
        """As `places`, for the texts that decide an event's kind."""
        places = self.places(ids)
        self.lacks_names |= bool(((places == 0) & (ids != UNKNOWN)).any())
        return places

    def places(self, ids: Array, table: str = "rocpd_string") -> Array:
        """Each id's place in `texts`; 0 for one that the table lacks."""
        first, known = self._tables[table]
        rows = _rows_with(known, ids)
        return np.where(rows < 0, 0, first + rows)

    def equal(self, text: bytes) -> Array:
        """A mask over `texts`."""
        from pyarrow import compute

        return np.asarray(compute.equal(self.texts, text))


def _rows_with(keys: Array, wanted: Array) -> Array:
    """The row of `keys` that holds each wanted value, or -1."""
    return np.where(wanted == UNKNOWN, -1, latest_match(keys, keys, wanted, wanted))


def _timed_rows(database: "Database", table: str, names: Sequence[str]) -> "RecordColumns":
    """The named columns, which include `start` and `end`, with `duration` and `offset` added."""
    from stepscope.formats.sqlite import times

    batch = database.whole(table, names)
    return batch.columns | times(batch) | {"offset": np.full(len(batch), -1)}


def _host(database: "Database", strings: _StringTables) -> "RecordColumns":
    api = _timed_rows(
        database, "rocpd_api", ("id", "pid", "tid", "start", "end", "apiName_id", "args_id", "category_id")
    )
    name = strings.names(api["apiName_id"])
    # Schema 3 moved arguments to a table of their own.
    detail = strings.places(api["args_id"], "rocpd_ustring" if database.columns("rocpd_ustring") else "rocpd_string")
    is_marker = strings.equal(b"UserMarker")[name]
    return api | {
        "name": np.where(is_marker, detail, name),
        "detail": np.where(is_marker, 0, detail),
        "category": strings.places(api["category_id"]),
        "is_instant": is_marker & (api["duration"] == 0),
    }


def _device(database: "Database", strings: _StringTables, call_ids: Array) -> "RecordColumns":
    op = _timed_rows(database, "rocpd_op", ("id", "gpuId", "queueId", "start", "end", "description_id", "opType_id"))
    links = database.whole("rocpd_api_ops", ("api_id", "op_id"))
    call_id = follow(links["api_id"], _rows_with(links["op_id"], op["id"]), UNKNOWN)
    # What a call says of its work fits only if that is one piece, and not a graph or a split copy.
    _, same_call, pieces = np.unique(call_id, return_inverse=True, return_counts=True)
    only_call = np.where(pieces[same_call] == 1, call_id, UNKNOWN)

    def details(subject: str, names: Sequence[str]) -> "RecordColumns":
        """Schema 1 keeps them by the work's id, and later ones by its call's."""
        is_by_work = bool(database.columns(f"rocpd_{subject}op"))
        owner, ids = ("op", op["id"]) if is_by_work else ("api", only_call)
        table = database.whole(f"rocpd_{subject}{owner}", (f"{owner}_ptr_id", *names))
        rows = _rows_with(table[f"{owner}_ptr_id"], ids)
        return {name: follow(table[name], rows, UNKNOWN) for name in names}

    kernel = details("kernel", (*_LAUNCH_COLUMNS, "kernelName_id"))
    name = strings.places(op["description_id"])
    is_blank = strings.equal(b"")[name]
    op |= kernel | details("copy", ("size",))
    return op | {
        "name": np.where(is_blank, strings.places(kernel["kernelName_id"]), name),
        "type": strings.names(op["opType_id"]),
        "call": _rows_with(call_ids, call_id),
        "session": op["id"] >> _SESSION_SHIFT,
    }
