"""A trace's run, worker, span and rank. They depend on paths and other files, so they are not cached."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Identity:
    trace_id: int
    path: str
    run: str
    worker: str
    span: int
    rank: int | None
    worker_source: str
    span_source: str
    rank_source: str | None

    @property
    def label(self) -> str:
        return self.worker if self.rank is None else f"rank {self.rank}"
