"""Checks forbidden findings. A finding's absence passes only if the trace holds what its rule needs."""

from collections.abc import Iterator

from stepscope.analyses.replay_report import can_be_replayed
from stepscope.budget.evidence import Reading
from stepscope.budget.format import ANY, Limit
from stepscope.findings import preconditions
from stepscope.findings.proposing import failure_of
from stepscope.findings.registry import rules
from stepscope.model.answer import Answer
from stepscope.model.finding import Finding
from stepscope.model.inputs import TIMELINE
from stepscope.model.message import joined, say, sentences
from stepscope.model.subject import Subject
from stepscope.model.units import counted


def forbidden_findings(subject: Subject, limit: Limit, summary: Answer) -> Iterator[Reading]:
    """`summary` is that of the subject's whole recording."""
    if subject.trace.input != TIMELINE.name:
        yield _of_other_input(limit, summary)
        return
    covered = [code for code, rule in rules().items() if limit.target == ANY and not rule.is_of_the_machine]
    forbidden = [each for each in summary.findings if each.code == limit.target or each.code in covered]
    if own := [each for each in forbidden if each.trace_id == subject.trace_id]:
        yield _breach(own)
        return
    [conclusion], replays = summary["conclusion"].rows(), summary["replay"].where(trace_id=subject.trace_id)
    if conclusion["represented"] and not replays and can_be_replayed(subject):
        replays = summary["replay"].where(trusted=False) or [*summary["replay"].rows()]
    failures = (failure_of(code, summary.notes) for code in rules() if limit.target in (ANY, code))
    if failure := next(filter(None, failures), None):
        yield Reading(doubt=failure)
    elif not replays:
        yield Reading(doubt=say("Findings need a replay, which a trace of this kind does not allow."))
    elif not replays[0]["trusted"]:
        doubt = say("Findings need a replay that can be trusted, but {why}.", why=replays[0]["cause"])
        yield Reading(doubt=sentences(doubt, preconditions.why_no_device_time(subject) or ""))
    else:
        searched = say("None in {steps}.", steps=counted(replays[0]["steps"], "step"))
        if conclusion["represented"]:
            searched = sentences(searched, _by_representatives(len(summary["replay"]), conclusion["represented"]))
        if conclusion["outcome"] != "none":
            searched = sentences(searched, conclusion["message"] or "")
        if limit.target != ANY:
            undecided = conclusion["message"] if limit.target in (conclusion["undecided"] or "").split(",") else None
            yield Reading(0, searched, _unsearched(subject, limit.target, len(summary["replay"])) or undecided)
            return
        rest = [code for code in covered if _unsearched(subject, code, len(summary["replay"]))]
        unsought = say("This trace could not show {codes}.", codes=joined(", ", rest)) if rest else ""
        yield Reading(0, sentences(searched, unsought), None if len(rest) < len(covered) else unsought)


def _by_representatives(replayed: int, others: int) -> str:
    return say("{count:,} ranks were replayed, and stand for the other {others:,}.", count=replayed, others=others)


def _breach(found: list[Finding]) -> Reading:
    basis = say("{title} [{code}]. {evidence}", title=found[0].title, code=found[0].code, evidence=found[0].evidence)
    return Reading(len(found), basis, is_lower_bound=True)


def _of_other_input(limit: Limit, summary: Answer) -> Reading:
    if found := [each for each in summary.findings if limit.target in (ANY, each.code)]:
        return _breach(found)
    [row] = summary["inputs"].rows()
    return Reading(0, row["message"] or "", row["doubt"])


def _unsearched(subject: Subject, code: str, ranks: int) -> str | None:
    rule = rules()[code]
    if rule.needs_peers and ranks < 2:
        return say("A straggler shows only beside its peers: give the traces of all ranks.")
    return next(filter(None, (check(subject) for check in rule.preconditions)), None)
