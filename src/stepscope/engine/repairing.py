"""Rewrites a damaged JSON trace as strictly valid JSON."""

import os
from typing import BinaryIO

from isal import isal_zlib

from stepscope.formats.chrome.scan import Scan, Sink, scan
from stepscope.model.errors import FileError, cause_of
from stepscope.sources.atomic import replacing
from stepscope.sources.content import Content
from stepscope.sources.scratch import Scratch


def write_repaired(content: Content, output: str, *, refuse_cut: bool = False) -> Scan:
    try:
        with replacing(os.path.realpath(output)) as file:
            writer = _Writer(file, compress=output.lower().endswith(".gz"))
            written = scan(content, Scratch(), writer.start)
            writer.finish()
            if refuse_cut and written.is_cut:
                raise FileError(content.path, "it stops early; is the disk full?")
    except OSError as error:
        raise FileError(output, f"cannot write it: {cause_of(error)}") from error
    return written


class _Writer:
    def __init__(self, file: BinaryIO, *, compress: bool) -> None:
        self._file = file
        self._compress = compress

    def start(self) -> Sink:
        self._file.seek(0)
        self._file.truncate()
        if not self._compress:
            return self._file.write
        self._gzip = isal_zlib.compressobj(1, wbits=31)
        return lambda text: self._file.write(self._gzip.compress(text))

    def finish(self) -> None:
        if self._compress:
            self._file.write(self._gzip.flush())
