"""The content of a source: decompressed, as UTF-8, in chunks, and within the limits."""

import codecs
import io
import os
import queue
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

from stepscope.model.cores import start_thread
from stepscope.model.errors import FileError
from stepscope.model.message import say
from stepscope.sources import limits
from stepscope.sources.abandonment import stop_if_abandoned
from stepscope.sources.compression import CHUNK_BYTES, Chunks, StreamFlaws, codec_of, decompress
from stepscope.sources.encoding import encoding_of
from stepscope.sources.source import LocalSource, Source

HEAD_BYTES = 256 << 10
_PEEK_BYTES = 64
_RANGE_BYTES = 4 << 20
MAX_LAYERS = 3
_MEMBER_COST_BYTES = 16 << 10  # starting a gzip member or a zstd frame counts as inflating this much

Progress = Callable[[int], None]  # told how many more bytes of the file have been read


@dataclass(frozen=True)
class FileRange:
    """Content that has yet to be read, from a file that is open until the next one is asked for."""

    descriptor: int
    offset: int
    size: int

    def __len__(self) -> int:
        return self.size


class Content:
    def __init__(self, source: Source, progress: Progress | None = None) -> None:
        self.source = source
        self.path = source.path
        self.flaws = StreamFlaws()
        self.encoding: str | None = None  # set if the text is in UTF-16 or UTF-32
        self.is_compressed = False
        self.progress = progress
        self._file_position = 0

    @cached_property
    def head(self) -> bytes:
        """The first bytes, by which a format is recognised."""
        with closing(self.chunks()) as chunks:
            return _peek(chunks, HEAD_BYTES)[0]

    @cached_property
    def tail(self) -> bytes:
        """The last bytes of a plain file; nothing of a compressed one, which would have to be read whole."""
        with self.source.open() as file:
            if codec_of(file.read(8)):
                return b""
            file.seek(max(self.source.size - HEAD_BYTES, 0))
            return file.read(HEAD_BYTES)

    def chunks(self) -> Generator[bytes, None, None]:
        """Yields the content from its start. `flaws` is complete when this ends."""
        self.flaws = replace(self.source.flaws)
        total = 0
        for chunk in self._as_utf8(self._unpacked(MAX_LAYERS, self.flaws)):
            total += len(chunk)
            limits.check_size(self.path, say("its text"), total)
            stop_if_abandoned()
            yield chunk

    def check_expansion(self, what: str, size: int, limit: limits.Expansion) -> None:
        """Refuses a bomb, given the size of something that was made of what has been read so far."""
        if self.is_compressed:
            limits.check_expansion(self.path, what, size, self._file_position, limit)
        self.source.check_share(what, size, limit)

    def report_to(self, progress: Progress | None) -> None:
        """Sets the progress callback of a read that is under way, and reports the bytes read so far."""
        if progress:
            progress(self._file_position)
        self.progress = progress

    def count_as_read(self, more_bytes: int) -> None:
        """Reports progress for a reader that opens the file by itself."""
        stop_if_abandoned()
        more_bytes = max(min(more_bytes, self.source.size - self._file_position), 0)
        self._file_position += more_bytes
        if self.progress:
            self.progress(more_bytes)

    def whole(self, limit: int) -> bytes:
        """All the content, up to `limit` bytes, for a format that cannot be streamed."""
        text = io.BytesIO()
        with closing(self.chunks()) as chunks:
            for chunk in chunks:
                text.write(chunk)
                if max(text.tell(), 0 if self.encoding else self.source.size) > limit:
                    raise FileError(
                        self.path, say("past a limit: a file of this format may hold {limit:,} bytes", limit=limit)
                    )
                self.check_expansion(say("its data"), text.tell(), limits.HELD)
        return text.getvalue()

    def chunks_or_ranges(self) -> Generator[bytes | FileRange, None, None]:
        """For a reader that can read a file by itself: ranges of a plain local file, and chunks of anything else."""
        limits.check_size(self.path, say("its text"), self.source.size)
        is_local = type(self) is Content and type(self.source) is LocalSource  # a subclass may give only a part of it
        if is_local and len(self.head) == HEAD_BYTES and not (self.is_compressed or self.encoding):
            return self._ranges()
        return self.chunks_read_ahead()

    def _ranges(self) -> Generator[FileRange, None, None]:
        position = 0
        with self.source.open() as file:
            while (size := min(os.fstat(file.fileno()).st_size - position, _RANGE_BYTES)) > 0:
                limits.check_size(self.path, say("its text"), position + size)
                stop_if_abandoned()
                self._advance_to(position + size)
                yield FileRange(file.fileno(), position, size)
                position += size

    def _advance_to(self, position: int) -> None:
        if position > self._file_position:
            if self.progress:
                self.progress(position - self._file_position)
            self._file_position = position

    def chunks_read_ahead(self) -> Generator[bytes, None, None]:
        """As `chunks`, with reading and decompression on another core."""
        limits.check_size(self.path, say("its text"), self.source.size)
        ready: queue.Queue[bytes | BaseException] = queue.Queue(8)
        abandoned = threading.Event()

        def produce() -> None:
            try:
                with closing(self.chunks()) as chunks:
                    for chunk in chain(filter(None, chunks), [b""]):
                        ready.put(chunk)
                        if abandoned.is_set():
                            return
            except BaseException as error:
                ready.put(error)

        try:
            if not start_thread(produce, "stepscope-read"):
                with closing(self.chunks()) as chunks:
                    yield from filter(None, chunks)
                return
            while item := ready.get():
                if isinstance(item, BaseException):
                    raise item
                stop_if_abandoned()
                yield item
        finally:
            abandoned.set()
            with suppress(queue.Empty):
                while True:
                    ready.get_nowait()

    def _file_chunks(self) -> Chunks:
        position, size = 0, CHUNK_BYTES * (8 if self.source.is_remote else 1)
        with self.source.open() as file:
            while chunk := file.read(CHUNK_BYTES // 4 if position == 0 else size):
                self._advance_to(position := position + len(chunk))
                yield chunk

    def _unpacked(self, layers: int, flaws: StreamFlaws) -> Chunks:
        """Removes up to `layers` of compression: a file named .gz is sometimes compressed again."""
        if layers == 0:
            return self._file_chunks()
        head, chunks = _peek(self._unpacked(layers - 1, flaws))
        codec = codec_of(head)
        if not codec:
            return chunks
        self.is_compressed = True
        if layers == 1 and flaws.corrupt_from is not None:  # an archive said so, and counted the compressed bytes
            flaws.corrupt_from = 0
        openings = chain([chunks], iter(partial(self._unpacked, layers - 1, StreamFlaws()), None))
        return decompress(codec, partial(next, openings), flaws, self._check_layer)

    def _check_layer(self, size: int, members: int) -> None:
        """Applies the limits to one layer of compression, which could inflate to endless padding and give no text."""
        limits.check_size(self.path, say("its text"), size)
        self.check_expansion(say("its text"), max(size, members * _MEMBER_COST_BYTES), limits.STREAMED)

    def _as_utf8(self, chunks: Chunks) -> Chunks:
        head, chunks = _peek(chunks)
        encoding = encoding_of(head)
        self.encoding = None if encoding.startswith("utf-8") else encoding
        if not self.encoding:
            yield from chunks
            return
        # A lone surrogate passes through as bytes that are not UTF-8, so that the scanner repairs and counts it.
        decoder = codecs.getincrementaldecoder(self.encoding)("surrogatepass")
        try:
            for chunk in chunks:
                yield decoder.decode(chunk).encode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            raise FileError(
                self.path, say("it starts as {encoding} text, but is not", encoding=self.encoding)
            ) from error


def _peek(chunks: Chunks, size: int = _PEEK_BYTES) -> tuple[bytes, Chunks]:
    """The first bytes, and the chunks from the start again."""
    head = b""
    while len(head) < size and (chunk := next(chunks, b"")):
        head += chunk
    return head[:size], chain([head] if head else [], chunks)
