"""What is known of a file before it is read: its format, its run and its span."""

from dataclasses import dataclass, field
from typing import Literal

from stepscope.engine import file_names
from stepscope.model.format import Probe
from stepscope.sources.source import Source

# A "twin" is a second copy of a recording, read only if the first is damaged.
Status = Literal["trace", "twin", "error", "skipped", "other"]


@dataclass
class DiscoveredFile:
    source: Source
    run: str
    name: file_names.FileName
    status: Status = "other"
    probe: Probe | None = None
    reason: str | None = None
    span: int = 0
    span_source: str = "file name"
    twins: list["DiscoveredFile"] = field(default_factory=list)

    @property
    def rank(self) -> tuple[int | None, str | None]:
        if self.probe and self.probe.rank is not None:
            return self.probe.rank, "header"
        return self.name.rank, None if self.name.rank is None else "file name"
