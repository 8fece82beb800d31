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
    has_several_workers: bool = False  # or may have; only a full read tells their names and ranks
    # When the recording began and ended, in seconds since 1970.
    began_s: float | None = None
    ended_s: float | None = None
