"""Something to fix."""

from dataclasses import dataclass

from stepscope.model.source import Source


@dataclass(frozen=True)
class Finding:
    code: str
    title: str
    evidence: str
    advice: str
    saving_ns: int | None  # per step, as the replay predicts
    rank: int | None  # if it concerns one rank
    source: Source | None
    trace_id: int
    event_ids: list[int]  # the longest events behind it, in that trace
    run: str
    span: int
