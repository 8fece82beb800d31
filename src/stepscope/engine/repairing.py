"""Rewrites a damaged JSON trace as strictly valid JSON."""

from contextlib import ExitStack

from stepscope.formats.chrome.scan import Scan, Sink, scan
from stepscope.model.errors import FileError, file_errors
from stepscope.model.message import say
from stepscope.sources.atomic import replacing_output
from stepscope.sources.compression import writer_for
from stepscope.sources.content import Content
from stepscope.sources.scratch import Scratch


def write_repaired(content: Content, output: str, *, refuse_cut: bool = False) -> Scan:
    with file_errors(output, writing=True), replacing_output(output) as file, ExitStack() as writer:

        def start() -> Sink:
            """Called for each scan. A second one replaces what the first wrote."""
            writer.close()
            file.seek(0)
            file.truncate()
            return writer.enter_context(writer_for(output, file))

        written = scan(content, Scratch(), start)
        if refuse_cut and written.is_cut:
            raise FileError(content.path, say("it stops early; is the disk full?"))
    return written
