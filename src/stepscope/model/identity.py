"""Where a trace stands among others. It depends on paths and neighbours, so it is not cached with the trace."""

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
