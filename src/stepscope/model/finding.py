"""Something to fix."""

from dataclasses import dataclass

from stepscope.model.source_line import SourceLine


@dataclass(frozen=True)
class Finding:
    code: str
    title: str
    evidence: str
    advice: str
    saving_ns: int | None  # per step, as the replay predicts; None if it saves no time, or the replay cannot say
    rank: int | None  # if it concerns one rank
    source: SourceLine | None
    trace_id: int
    event_ids: list[int]  # the longest events behind it, in that trace
    run: str
    span: int
    # The saving's range.
    saving_low_ns: int | None = None
    saving_high_ns: int | None = None
