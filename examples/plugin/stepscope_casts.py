"""An example plug-in: the analysis `casts` and the finding `frequent-casts`. Install it with `pip install .` here."""

import numpy as np

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.model.analysis import Analysis, Menu, Option
from stepscope.model.answer import TRACE_ID, Answer, Schema
from stepscope.model.finding import FindingRule
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace
from stepscope.render.page.figures import ranking
from stepscope.replay.graph import Change

CASTS = Schema.of(
    "casts",
    "Conversions of tensors, by the event that they were made in.",
    trace_id=TRACE_ID,
    name=("text", "That event's name."),
    calls=("count", "How many it made."),
    total_ns=("ns", "Their time on the host."),
)


def casts_of(trace: Trace) -> np.ndarray:
    return trace.events.timed(np.flatnonzero(trace.events.name == trace.names.find("aten::to")))


def per_trace(subject: Subject, least_calls: int = 1) -> Answer:
    events, casts = subject.trace.events, subject.chosen(casts_of(subject.trace))
    casts = casts[events.parent[casts] >= 0]
    callers, group, calls = np.unique(events.name[events.parent[casts]], return_inverse=True, return_counts=True)
    totals = np.bincount(group, events.duration[casts])
    rows = (
        {"trace_id": subject.trace_id, "name": subject.trace.names[name], "calls": int(count), "total_ns": int(total)}
        for name, count, total in zip(callers, calls, totals, strict=True)
        if count >= least_calls
    )
    return Answer([CASTS.table(sorted(rows, key=lambda row: -row["total_ns"]))])


def propose(case: Case) -> Candidate | None:
    casts = case.own(casts_of(case.trace))
    time = case.trace.events.covered(casts)
    if not case.matters(amount := case.per_step(time)):
        return None
    evidence = f"Tensors are converted {case.times(casts)}, for {case.portion(amount)}."
    return case.candidate(evidence, Change(host=((time, 0),)), amount, casts)


SPECS = [
    Analysis(
        name="casts",
        help="what conversions between data types cost",
        tables=[CASTS],
        per_trace=per_trace,
        options=(Option("least_calls", "leave out events that make fewer", int, default=1),),
        menu=(Menu.TIME, 45),
        charts=lambda answer, page: [ranking("Costliest casts", answer["casts"], "total_ns", "operators", page)],
    ),
    FindingRule(
        code="frequent-casts",
        title="Casts take much of the step",
        advice="Keep each tensor in one data type, or convert it once, outside the loop.",
        propose=propose,
        preconditions=(preconditions.why_no_operators,),
    ),
]
