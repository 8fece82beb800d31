"""Small files that stand for far too much, in every format and container. All are synthetic."""

import gzip
import io
import sqlite3
import struct
import sys
import tarfile
import tempfile
import zipfile
import zlib
from contextlib import closing
from functools import cache
from pathlib import Path

import synthetic_gaudi as gaudi
import synthetic_nsight as nsight
from synthetic_xla import message, varint

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MB = 1 << 20
OPENING = b'{"traceEvents": ['
EVENT = b'{"ph":"X","name":"a","pid":1,"tid":1,"ts":1,"dur":1},'
PADDLE = b"\x0a\x051.0.2\x10\x00"
PLANE = message((1, message((2, "/host:CPU"))))


def repeated(opening, unit, megabytes=8192, pack=zstd.compress):
    """Members of one stream, so that making it costs one compression."""
    return pack(opening) + pack(unit * (4 * MB // len(unit))) * (megabytes // 4)


def deflated(opening, unit, megabytes):
    packer = zlib.compressobj(9, wbits=-15)
    first = packer.compress(opening) + packer.flush(zlib.Z_FULL_FLUSH)
    block = packer.compress(unit * (MB // len(unit))) + packer.flush(zlib.Z_FULL_FLUSH)
    return first + block * megabytes + packer.flush()


def zipped(*members):
    """Each member is a name, its deflated bytes and its declared size. Those with the same bytes share them."""
    body, index, places = b"", [], {}
    for name, packed, size in members:
        sizes = struct.pack("<HHHIIIIHH", 20, 0, 8, 0, 0, len(packed), size, len(name), 0)
        if packed not in places:
            places[packed], body = len(body), body + b"PK\x03\x04" + sizes + name.encode() + packed
        index.append(b"PK\x01\x02\x14\0" + sizes + struct.pack("<HHHII", 0, 0, 0, 0, places[packed]) + name.encode())
    listed = b"".join(index)
    return body + listed + b"PK\x05\x06" + struct.pack("<IHHIIH", 0, 1, 1, len(listed), len(body), 0)


def tar_header(name, size, kind=tarfile.REGTYPE):
    entry = tarfile.TarInfo(name)
    entry.size, entry.type = size, kind
    return entry.tobuf(tarfile.GNU_FORMAT)


def workbook(part, packed, size):
    with zipfile.ZipFile(io.BytesIO(gaudi.as_workbook(Nodes=gaudi.node_rows()))) as book:
        parts = [(name, book.read(name)) for name in book.namelist() if name != part]
    return zipped((part, packed, size), *((name, zlib.compress(text, wbits=-15), len(text)) for name, text in parts))


def database(script=""):
    with tempfile.TemporaryDirectory() as folder:
        path = nsight.training().write(Path(folder) / "job.sqlite")
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(script)
        return path.read_bytes()


def table():
    return gaudi.as_csv(gaudi.event_rows())


_DEFAULT_FOR_EVERY_ROW = f"""
    ALTER TABLE NVTX_EVENTS DROP COLUMN text;
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 30000)
    INSERT INTO NVTX_EVENTS (start, eventType) SELECT i, 34 FROM n;
    ALTER TABLE NVTX_EVENTS ADD COLUMN text TEXT DEFAULT '{"a" * 30000}';
"""
_SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18" + struct.pack("<I", 4 * MB - 8) + b"x" * (4 * MB - 8)
_EXPANDS = "expands more than"

# By file name: what makes it, and what its refusal says.
BOMBS = {
    "whitespace.json.gz": (lambda: repeated(OPENING, b" ", 1024, gzip.compress), _EXPANDS),
    "only-whitespace.json.zst": (lambda: repeated(b" ", b"\n"), _EXPANDS),
    "events.json.gz": (lambda: repeated(OPENING, EVENT, 2048, gzip.compress), _EXPANDS),
    "events.json.zst": (lambda: repeated(OPENING, EVENT), _EXPANDS),
    "tiny-events.json.zst": (lambda: repeated(OPENING + EVENT, b'{"ph":"X"},'), _EXPANDS),
    "faults.json.zst": (lambda: repeated(OPENING + EVENT, b'1,{"ph":"i","ts":NaN},'), _EXPANDS),
    "fields.json.zst": (lambda: repeated(OPENING + EVENT + b"],", b'"a":1,'), _EXPANDS),
    "string.json.zst": (lambda: repeated(OPENING + b'{"name": "', b"a"), "128 MiB"),
    "nesting.json.zst": (lambda: repeated(OPENING + b'{"args": ', b"["), "1,000 levels"),
    "utf-16.json.zst": (lambda: repeated(OPENING.decode().encode("utf-16"), b" \0"), _EXPANDS),
    "twice.json.gz": (lambda: gzip.compress(repeated(OPENING, b" ", 8192, gzip.compress)), _EXPANDS),
    "padding.json.gz": (lambda: repeated(gzip.compress(OPENING), b"\0", 1 << 18), _EXPANDS),
    "empty-members.json.gz": (lambda: repeated(gzip.compress(OPENING), gzip.compress(b"")), _EXPANDS),
    "skipped-frames.json.zst": (lambda: repeated(zstd.compress(OPENING), _SKIPPABLE_FRAME, 1 << 16), _EXPANDS),
    "member.hltv": (lambda: zipped(("a.json", deflated(OPENING, b" ", 1024), 99)), _EXPANDS),
    "shared-events.hltv": (
        lambda: zipped(*((f"{n}.json", packed, 99) for packed in [deflated(OPENING, EVENT, 40)] for n in range(60))),
        _EXPANDS,
    ),
    "shared-bytes.hltv": (
        lambda: zipped(
            ("prof-data/a", b"\x03\0", 0),
            *((f"{n}.json", packed, 99) for packed in [deflated(b"", b" ", 1)] for n in range(5000)),
        ),
        _EXPANDS,
    ),
    "zip-members.hltv": (lambda: zipped(*[("a", b"\x03\0", 0)] * 200_000), "list of members"),
    "tar-member.hltv": (lambda: repeated(tar_header("a.json", 8 << 30) + OPENING, b" "), _EXPANDS),
    "tar-name.hltv": (lambda: repeated(tar_header("a", 8 << 30, tarfile.GNUTYPE_LONGNAME), b"a"), "header may hold"),
    "tar-size.hltv": (lambda: tar_header("a", 1 << 60) + bytes(1024), "before its timeline"),
    "rows.csv.gz": (lambda: repeated(table(), table().splitlines(True)[1], 1024, gzip.compress), _EXPANDS),
    "columns.csv": (lambda: table().replace(b"Name", b"," * 20_000 + b"Name", 1) + b"a\n" * 50_000, "columns"),
    "short-rows.csv": (lambda: table().replace(b"Name", b"," * 900 + b"Name", 1) + b"a\n" * MB, "30,000,000 cells"),
    "styles.xlsx": (lambda: workbook("xl/styles.xml", deflated(b"<a>", b" ", 2000), 2000 * MB), "expands to"),
    "false-size.xlsx": (lambda: workbook("xl/styles.xml", deflated(b"<a>", b" ", 2000), 99), "than it declares"),
    "nodes.paddle_trace.pb.zst": (lambda: repeated(PADDLE, b"\x1a\x04\x12\x02\x08\x01"), _EXPANDS),
    "planes.xplane.pb.gz": (lambda: repeated(PLANE, PLANE, 1024, gzip.compress), _EXPANDS),
    "planes.xplane.pb": (lambda: PLANE * 200_000, "4,096 planes"),
    "length.xplane.pb": (lambda: b"\x0a" + varint(1 << 60) + PLANE[2:], "cut or corrupt"),
    "zeros.sqlite.zst": (lambda: repeated(database(), b"\0"), _EXPANDS),
    "default.sqlite": (lambda: database(_DEFAULT_FOR_EVERY_ROW), "TOOBIG"),
}


@cache
def bomb(name):
    return BOMBS[name][0]()
