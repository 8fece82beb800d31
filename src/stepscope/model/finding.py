"""Something to fix, and the rule that finds it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stepscope.model.source_line import SourceLine

if TYPE_CHECKING:
    from stepscope.findings.candidate import Candidate, Case
    from stepscope.model.subject import Subject


@dataclass(frozen=True, kw_only=True)
class FindingRule:
    """`propose` looks at one rank. The replay tries its change on the whole job, and keeps it if that saves time."""

    code: str
    title: str
    advice: str  # unless the trace's `Producer` has its own for this code
    propose: "Callable[[Case], Candidate | None]"
    # Each says why a trace could not show this finding, so that a budget does not pass for lack of evidence.
    preconditions: "tuple[Callable[[Subject], str | None], ...]" = ()
    needs_peers: bool = False
    is_sporadic: bool = False  # by its nature it need not show in most steps
    is_residual: bool = False  # it is credited only with what is left once the other fixes on the host are made
    is_last_resort: bool = False  # it is weighed after the others, so that it can give way to one that explains it
    is_recording_cost: bool = False  # the other savings are those of the job without it
    is_of_the_machine: bool = False  # no fault of the job: it comes last, and a budget's `any` leaves it out
    hides_the_rest: bool = False  # where it comes first, too little of the trace is left to predict any saving from
    least_share: float | None = None  # of the step, that the fix must save, if that is not the usual tenth
    least_steps: int = 0  # in how many steps a sporadic one must save that much
    straggler_reason: str | None = None  # a straggler with this reason takes this finding's line and advice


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
    source_event_id: int | None = None  # the event whose stack gave `source`
