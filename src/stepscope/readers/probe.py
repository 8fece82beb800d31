"""What the first bytes of a file say about it, for listing it without reading it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Probe:
    format: str
    rank: int | None = None
    span: int | None = None
    # Files in one directory with equal `twin_key` hold one recording. The highest `fidelity` is the one read.
    twin_key: str | None = None
    fidelity: int = 0
