"""The members of ZIP and tar archives, streamed from where they lie. A cut archive gives what came before the cut."""

import io
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

from isal import isal_zlib

from stepscope.model.errors import FileError
from stepscope.sources.compression import CHUNK_BYTES, Flaws
from stepscope.sources.content import HEAD_BYTES, Content, check_size

_MOST_MEMBERS = 100_000
_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_HEADER = struct.Struct("<6xHH4xIIIHH")  # flags, method, checksum, packed size, size, lengths of name and extra
_ENCRYPTED, _SIZES_FOLLOW = 1, 8

_Stream = Callable[[Flaws], Generator[bytes, None, None]]


class Member(Content):
    """Reads like a file of its own, but for `tail`. Offsets in it are not offsets in the archive."""

    def __init__(self, archive: Content, name: str, stream: _Stream) -> None:
        super().__init__(archive.source)
        self.name = name
        self._stream = stream

    def chunks(self) -> Generator[bytes, None, None]:
        self.flaws = Flaws()
        return self._stream(self.flaws)


def is_zip(content: Content) -> bool:
    return content.head.startswith(_ZIP_MAGIC)


def is_tar(content: Content) -> bool:
    return content.head[257:262] == b"ustar"


def members(content: Content, wanted: Callable[[str], bool], *, quick: bool = False) -> Iterator[Member]:
    """The files with wanted names. With `quick`, an archive that has no index is searched only near its start."""
    if is_zip(content):
        return _zip_members(content, wanted, quick)
    return _tar_members(content, wanted, quick) if is_tar(content) else iter(())


class _ChunkFile(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._pending = self._pending or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count


def _tar_members(content: Content, wanted: Callable[[str], bool], quick: bool) -> Iterator[Member]:
    with closing(content.chunks()) as chunks, suppress(tarfile.TarError, ValueError, RecursionError):
        file = io.BufferedReader(_ChunkFile(iter([content.head]) if quick else chunks))
        with tarfile.open(fileobj=file, mode="r|", bufsize=1 << 14) as archive:
            for entry in islice(archive, _MOST_MEMBERS):
                if entry.isreg() and wanted(entry.name):
                    member = Member(content, entry.name, partial(_tar_stream, content, entry.offset_data, entry.size))
                    # Taken in passing, since the stream would have to be inflated up to here again.
                    member.head = archive.fileobj.read(min(entry.size, HEAD_BYTES)) if entry.size > 0 else b""
                    yield member


def _tar_stream(archive: Content, start: int, size: int, flaws: Flaws) -> Generator[bytes, None, None]:
    position = 0
    with closing(archive.chunks()) as chunks:
        for chunk in chunks:  # to the very end, where the checksum is
            if part := chunk[max(start - position, 0) : max(start + size - position, 0)]:
                yield part
            position += len(chunk)
    flaws.is_cut = archive.flaws.is_cut or position < start + size
    if archive.flaws.corrupt_from is not None:
        flaws.corrupt_from = max(archive.flaws.corrupt_from - start, 0)


@dataclass(frozen=True)
class _ZipEntry:
    name: str
    offset: int  # of its header
    packed_size: int | None
    checksum: int | None


def _zip_members(content: Content, wanted: Callable[[str], bool], quick: bool) -> Iterator[Member]:
    is_cut = False
    with content.source.open() as file:
        try:
            with zipfile.ZipFile(file) as archive:
                entries = [_ZipEntry(e.filename, e.header_offset, e.compress_size, e.CRC) for e in archive.infolist()]
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error):
            is_cut = True
            entries = list(islice(_entries_without_index(io.BytesIO(content.head) if quick else file), _MOST_MEMBERS))
    for entry in entries[:_MOST_MEMBERS]:
        if wanted(entry.name) and not entry.name.endswith("/"):
            yield Member(content, entry.name, partial(_zip_stream, content, entry, is_cut))


def _entries_without_index(file: BinaryIO) -> Iterator[_ZipEntry]:
    """The index comes last, so a cut takes it. Each member also has a header of its own."""
    offset = 0
    while True:
        file.seek(offset)
        block = file.read(1 << 16)
        if len(block) < _ZIP_HEADER.size:
            return
        if not block.startswith(_ZIP_MAGIC):
            found = block.find(_ZIP_MAGIC)
            offset += found if found > 0 else len(block) - len(_ZIP_MAGIC)
            continue
        flags, _, checksum, packed_size, _, name_length, extra_length = _ZIP_HEADER.unpack_from(block)
        name = block[_ZIP_HEADER.size :][:name_length].decode(errors="replace")
        is_known = not flags & _SIZES_FOLLOW and packed_size != 0xFFFFFFFF
        yield _ZipEntry(name, offset, packed_size, checksum) if is_known else _ZipEntry(name, offset, None, None)
        offset += _ZIP_HEADER.size + name_length + extra_length + (packed_size if is_known else 0)


def _zip_stream(archive: Content, entry: _ZipEntry, is_cut: bool, flaws: Flaws) -> Generator[bytes, None, None]:
    flaws.is_cut = is_cut
    with archive.source.open() as file:
        file.seek(max(entry.offset, 0))
        header = file.read(_ZIP_HEADER.size)
        if len(header) < _ZIP_HEADER.size or not header.startswith(_ZIP_MAGIC):
            flaws.corrupt_from = 0
            return
        flags, method, *_, name_length, extra_length = _ZIP_HEADER.unpack(header)
        if flags & _ENCRYPTED or method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            how = "encrypted" if flags & _ENCRYPTED else "compressed by a method other than deflate"
            raise FileError(archive.path, f"its member {entry.name} is {how}; unpack it and open that file")
        start = file.seek(name_length + extra_length, io.SEEK_CUR)
        end = archive.source.size if entry.packed_size is None else start + entry.packed_size
        packed = iter(lambda: file.read(min(end - file.tell(), CHUNK_BYTES // 16)), b"")
        size = checksum = 0
        try:
            for chunk in _inflated(packed) if method == zipfile.ZIP_DEFLATED else packed:
                size, checksum = size + len(chunk), isal_zlib.crc32(chunk, checksum)
                check_size(archive.path, f"its member {entry.name}", size, file.tell() - start)
                yield chunk
        except zlib.error:
            flaws.corrupt_from = 0
        if file.tell() == end and entry.checksum not in (None, checksum):
            flaws.corrupt_from = 0


def _inflated(packed: Iterator[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    for piece in packed:
        while chunk := inflater.decompress(piece, CHUNK_BYTES):
            yield chunk
            if inflater.eof:
                return
            piece = inflater.unconsumed_tail
        if inflater.eof:
            return
