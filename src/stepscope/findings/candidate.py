"""What a finding rule is given, and what it proposes. The replay then decides whether it is worth saying."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope.model.arrays import Ids
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind
from stepscope.model.message import say, sentences
from stepscope.model.source_line import SourceLine
from stepscope.model.trace import Trace
from stepscope.model.units import duration, percent
from stepscope.replay.graph import Change
from stepscope.replay.host_time import HostTime
from stepscope.replay.ranks import Rank

LEAST_SAVING = 0.1  # of the step; every job has something smaller
_MOST_EVENTS = 20


@dataclass(frozen=True)
class Candidate:
    evidence: str
    change: Change | None  # None if the fix would not save time
    amount_ns: float  # the time that it concerns in the mean step; of several ranks, the one with most is quoted
    event_ids: list[int]
    source: SourceLine | None
    # Left empty, these are the rule's.
    title: str = ""
    advice: str = ""


@dataclass(frozen=True)
class Case:
    """One rank's trace and graph. Figures are per typical step, and `rows` are event ids."""

    trace: Trace
    rank: Rank
    host: HostTime
    source_root: str | None

    @cached_property
    def steps(self) -> Ids:
        return self.rank.graph.steps[self.rank.typical]

    @cached_property
    def step_ns(self) -> float:
        return float((self.trace.steps.end - self.trace.steps.start)[self.steps].mean())

    @cached_property
    def has_stacks(self) -> bool:
        return self.trace.capture.has_stacks or bool(len(self.trace.events.of_kind(Kind.PYTHON)))

    def per_step(self, time: Intervals) -> float:
        return float(time.within(self.trace.steps.start[self.steps], self.trace.steps.end[self.steps]).mean())

    def own(self, rows: Ids) -> Ids:
        """Those of `rows` that belong to a typical step."""
        return rows[np.isin(self.trace.events.step[rows], self.steps)]

    def matters(self, amount_ns: float) -> bool:
        return amount_ns > LEAST_SAVING * self.step_ns

    def portion(self, amount_ns: float) -> str:
        return say("{time} a step ({share})", time=duration(amount_ns), share=percent(amount_ns / self.step_ns))

    def times(self, rows: Ids) -> str:
        count = len(rows) / len(self.steps)
        if count == 1:
            return say("once a step")
        return say("{count} times a step", count=f"{count:,.{0 if count >= 10 or count.is_integer() else 1}f}")

    def candidate(
        self,
        evidence: str,
        change: Change | None,
        amount_ns: float,
        events: Ids,
        *,
        where: int | None = None,
        title: str = "",
    ) -> Candidate:
        """The source is that of `where`, or else of the longest event."""
        columns = self.trace.events
        longest = events[np.argsort(-columns.duration[events], kind="stable")[:_MOST_EVENTS]].tolist()
        where = longest[0] if where is None and longest else where
        if where is not None and columns.launch[where] >= 0:
            where = int(columns.launch[where])
        source = None
        if where is not None and where >= 0 and self.has_stacks:
            from stepscope.findings.source import locate

            source = locate(self.trace, where, self.source_root)
        if self.trace.steps.method == "window":
            evidence = sentences(
                evidence, say("The trace has no steps, so all of it counts as one, any start-up included.")
            )
        return Candidate(evidence, change, amount_ns, longest, source, title)
