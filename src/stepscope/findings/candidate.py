"""What a finding rule is given, and what it proposes. The replay then decides whether it is worth saying."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope.derive.idle_server import idle_time, web_server_time
from stepscope.derive.phases import host_windows
from stepscope.derive.startup import capture_time, startup_of
from stepscope.derive.timed_steps import timed_steps
from stepscope.derive.traffic import Traffic
from stepscope.findings.holders import Holders
from stepscope.findings.host_work import HostWork, host_work
from stepscope.findings.kernel_work import KernelWork
from stepscope.findings.sampled import SampledLine, line_that_holds, samples_of
from stepscope.findings.thresholds import LEAST_SAVING, are_slow
from stepscope.knowledge.dimensions import Dimension
from stepscope.model.arrays import Ids
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import say, sentences
from stepscope.model.source_line import SourceLine
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace
from stepscope.model.units import duration, percent
from stepscope.replay.graph import Change
from stepscope.replay.host_time import HostTime
from stepscope.replay.predictions import Estimate
from stepscope.replay.rank import Rank

_SLEEP_TOLERANCE = 0.3
_MOST_EVENTS = 20


@dataclass(frozen=True)
class Exposure:
    """What it takes to split a rank's exposed communication by dimension again, once its calls are matched."""

    observation: str  # the evidence without the dimensions
    traffic: Traffic
    time: Intervals  # in the steps that count
    steps: int
    advice: dict[Dimension, str]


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
    # For a candidate without a change: the time a step by which it is ranked, and a saving that needs no replay.
    at_stake_ns: float = 0
    measured_saving: Estimate | None = None
    unless: str | None = None  # the code of a finding that would say the same
    lacks_stacks: bool = False  # they would have given its line
    exposure: Exposure | None = None
    source_event: int | None = None  # whose stack gave its line


@dataclass(frozen=True)
class Case:
    """One rank's trace and graph. Figures are per step of `steps`, and `rows` are event ids."""

    subject: Subject
    rank: Rank
    host: HostTime
    source_root: str | None
    typical: Ids  # all typical steps, of which the graph may hold only some
    with_slow_steps: bool = False

    @property
    def trace(self) -> Trace:
        return self.subject.trace

    @cached_property
    def steps(self) -> Ids:
        steps = self.rank.graph.steps[self.rank.typical]
        return (
            steps if self.with_slow_steps else steps[~are_slow((self.trace.steps.end - self.trace.steps.start)[steps])]
        )

    @cached_property
    def holders(self) -> Holders:
        return Holders(self.trace, self.host.rows)

    @cached_property
    def kernels(self) -> KernelWork:
        return KernelWork(self.subject, self.rank.graph.queues, self.steps)

    @cached_property
    def allocation(self) -> Intervals:
        return self.trace.events.covered(self.host.events_with(Role.ALLOCATION)) - startup_of(self.trace)[0]

    @cached_property
    def explained(self) -> Intervals:
        """Host time that is neither work nor launching: start-up, graph capture, the allocator, an idle server."""
        return (
            startup_of(self.trace)[0]
            | capture_time(self.trace)
            | self.allocation
            | idle_time(self.trace)
            | web_server_time(self.trace)
        )

    @cached_property
    def host_work(self) -> HostWork:
        explained = self.explained | self.rank.graph.blocked | self.host.pauses
        return host_work(self.holders, self.host.long_work, explained, self.steps)

    @cached_property
    def step_ns(self) -> float:
        return float((self.trace.steps.end - self.trace.steps.start)[self.steps].mean())

    @cached_property
    def has_stacks(self) -> bool:
        return self.trace.capture.has_stacks or bool(len(self.trace.events.of_kind(Kind.PYTHON)))

    def sampled_in(self, time: Intervals) -> SampledLine | None:
        windows = Intervals.union_of(*(side[self.steps] for side in host_windows(self.trace)))
        return line_that_holds(self.trace, time & windows) if samples_of(self.trace) else None

    def per_step(self, time: Intervals) -> float:
        return float(time.within(self.trace.steps.start[self.steps], self.trace.steps.end[self.steps]).mean())

    def own(self, rows: Ids) -> Ids:
        """Those of `rows` that belong to a typical step."""
        return rows[np.isin(self.trace.events.step[rows], self.steps)]

    def matters(self, amount_ns: float) -> bool:
        # A sleep does not grow with the wait for a core, so it is held against the step without that.
        clocks = timed_steps(self.trace).profiled[self.steps]
        is_sleep = clocks.is_starved and abs(amount_ns - clocks.blocked.mean()) < _SLEEP_TOLERANCE * amount_ns
        return amount_ns > LEAST_SAVING * (self.step_ns - (float(clocks.queued.mean()) if is_sleep else 0))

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
        advice: str = "",
        sampled: SampledLine | None = None,
    ) -> Candidate:
        """The source is that of `where`, or else of the longest event. With -1 it has none.

        `sampled` is the line that ran in the time concerned, which only samples can tell exactly.
        """
        columns = self.trace.events
        longest = events[np.argsort(-columns.duration[events], kind="stable")[:_MOST_EVENTS]].tolist()
        where = longest[0] if where is None and longest else where
        shown = None if where is None or where < 0 else int(where)
        if where is not None and columns.launch[where] >= 0:
            where = int(columns.launch[where])
        source, lacks_stacks = None, where != -1 and not self.has_stacks and not sampled
        if where is not None and where >= 0 and self.has_stacks:
            from stepscope.findings.source import locate

            source = locate(self.trace, where, self.source_root)
        if sampled and sampled.is_users and (not source or source.line != sampled.frame.line):
            from stepscope.findings.source import locate_sample

            source, lacks_stacks, shown = locate_sample(sampled, self.source_root), False, sampled.row
        if self.trace.steps.method == "window":
            evidence = sentences(
                evidence, say("The trace has no steps, so all of it counts as one, any start-up included.")
            )
        return Candidate(
            evidence, change, amount_ns, longest, source, title, advice, lacks_stacks=lacks_stacks, source_event=shown
        )
