"""Checks forbidden findings. A finding's absence passes only if the trace holds what its rule needs."""

from collections.abc import Iterator

from stepscope.analyses.subject import Subject
from stepscope.budget import evidence
from stepscope.budget.evidence import Reading
from stepscope.budget.format import ANY, Limit
from stepscope.derive.collectives import collectives_of
from stepscope.findings.ranking import CODES
from stepscope.model.answer import Answer
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import joined, say, sentences
from stepscope.model.units import counted

_NEED_A_DEVICE = ("host-sync", "launch-bound", "blocking-copy", "low-precision")
_UNMARKED = {"input-pipeline": Role.DATA_LOADING, "garbage-collection": Role.GARBAGE_COLLECTION}


def forbidden_findings(subject: Subject, limit: Limit, summary: Answer) -> Iterator[Reading]:
    """`summary` is that of the subject's whole recording."""
    forbidden = [each for each in summary.findings if limit.target in (ANY, each.code)]
    if own := [each for each in forbidden if each.trace_id == subject.trace_id]:
        basis = say("{title} [{code}]. {evidence}", title=own[0].title, code=own[0].code, evidence=own[0].evidence)
        yield Reading(len(own), basis, is_lower_bound=True)
        return
    replays = summary["replay"].where(trace_id=subject.trace_id)
    if not replays:
        yield Reading(doubt=say("Findings need a replay, which a trace of this kind does not allow."))
    elif not replays[0]["trusted"]:
        doubt = say("Findings need a replay that can be trusted, but {why}.", why=replays[0]["cause"])
        yield Reading(doubt=sentences(doubt, evidence.why_no_device_time(subject) or ""))
    else:
        searched = say("None in {steps}.", steps=counted(replays[0]["steps"], "step"))
        if limit.target != ANY:
            yield Reading(0, searched, _unsearched(subject, limit.target, len(summary["replay"])))
            return
        rest = [code for code in CODES if _unsearched(subject, code, len(summary["replay"]))]
        unsought = say("This trace could not show {codes}.", codes=joined(", ", rest)) if rest else ""
        yield Reading(0, sentences(searched, unsought), None if len(rest) < len(CODES) else unsought)


def _unsearched(subject: Subject, code: str, ranks: int) -> str | None:
    trace, capture = subject.trace, subject.trace.capture

    def shows(role: Role) -> bool:
        return role in capture.recorded_roles or bool(len(trace.events.with_role(role)))

    if code in _NEED_A_DEVICE and (doubt := evidence.why_not_recorded(subject, "device")):
        return doubt
    if code == "low-precision":
        is_known = any(track.engine for track in trace.tracks) or all(each.capability for each in trace.devices)
        return None if is_known else say("The trace does not say whether its device has matrix units.")
    if code in _UNMARKED and not shows(_UNMARKED[code]):
        return say("Nothing in this trace marks such pauses. They would show as `host-bound`: forbid that instead.")
    if code == "cpu-fallback" and not shows(Role.CPU_FALLBACK):
        return subject.advised(say("This trace does not record fallbacks"), code)
    would_show = capture.annotates_compilation and evidence.has(trace, Kind.OP)
    if code == "recompilation" and not shows(Role.COMPILATION) and not would_show:
        return say("This trace does not record compilation.")
    if code == "straggler" and ranks < 2:
        return say("A straggler shows only beside its peers: give the traces of all ranks.")
    if code in ("straggler", "exposed-communication") and not len(collectives_of(trace, subject.identity.rank)):
        return subject.advised(say("No collective was recorded in these steps"), "" if trace.devices else "device")
    if code == "memory-growth" and (doubt := evidence.why_not_recorded(subject, "memory")):
        return doubt
    least = {"memory-growth": 3, "recompilation": 2}.get(code, 0)
    if (whole := int((trace.steps.partial == 0).sum())) < least:
        return evidence.too_few_steps(code, least, whole)
    return None if evidence.has(trace, Kind.RUNTIME) else evidence.why_no_operators(subject)
