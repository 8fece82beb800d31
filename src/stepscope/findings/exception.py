"""The exception that ended the program. It needs no steps and no replay, so the rule proposes nothing."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from stepscope.knowledge import python_frames
from stepscope.knowledge.memory_errors import bytes_asked_for
from stepscope.knowledge.recorded import recorded_fields
from stepscope.model.arguments import as_count
from stepscope.model.display import printable
from stepscope.model.finding import Finding, FindingRule
from stepscope.model.message import listed, say, sentences
from stepscope.model.source_line import SourceLine
from stepscope.model.subject import Subject
from stepscope.model.units import size

_MOST_CHARACTERS, _MOST_FRAMES, _MOST_FINDINGS = 400, 30, 3
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|MemoryError|out of memory|can't allocate memory|not enough memory")
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|remote process exited")


class Raised(NamedTuple):
    finding: Finding
    worker: str
    time_ns: int
    is_lost_peer: bool


def raised_in(subject: Subject, source_root: str | None) -> Raised | None:
    found = recorded_fields(subject.trace).get("exception")
    if not isinstance(found, dict) or not isinstance(found.get("type"), str):
        return None
    kind, message = _text(found["type"], 80), found.get("message")
    message = message[: 10 * _MOST_CHARACTERS] if isinstance(message, str) else ""
    title, advice, amount = say("The program raised {type}", type=kind), RULE.advice, ""
    if _OUT_OF_MEMORY.search(f"{kind} {message}"):
        title = say("The program ran out of memory")
        advice = say(
            "Check the size that this line asks for. If it is right, use a smaller batch, activation checkpointing "
            "or a lower precision. `stepscope record --memory`, then `stepscope memory`, shows what holds the rest."
        )
        if count := bytes_asked_for(message):
            amount = say("An allocation of {size} failed.", size=size(count))
    elif _is_lost_peer(message):
        advice = say("Another rank ended first. Look at its trace and its log.")
    quoted = f"{kind}: {_text(message, _MOST_CHARACTERS)}".removesuffix(": ")
    identity = subject.identity
    finding = Finding(
        code=RULE.code,
        title=title,
        evidence=sentences(amount, _when(subject, as_count(found.get("step")), quoted)),
        advice=advice,
        saving_ns=None,
        rank=identity.rank,
        source=_source(found.get("frames"), source_root),
        trace_id=identity.trace_id,
        event_ids=[],
        run=identity.run,
        span=identity.span,
    )
    return Raised(finding, identity.label, as_count(found.get("time_ns")) or 0, _is_lost_peer(message))


def _is_lost_peer(message: str) -> bool:
    return bool(_LOST_PEER.search(message))


def first_raised(raised: Iterable[Raised | None], workers: int) -> list[Finding]:
    """One finding for each exception and line, the earliest first, since the other ranks' often follow from it."""
    groups: dict[object, list[Raised]] = {}
    for each in sorted(filter(None, raised), key=lambda each: (each.is_lost_peer, each.time_ns)):
        groups.setdefault((each.finding.title, each.finding.source), []).append(each)
    found = []
    for same in list(groups.values())[:_MOST_FINDINGS]:
        first = same[0].finding
        where = say("On {workers}.", workers=listed(each.worker for each in same)) if workers > 1 else ""
        rank = first.rank if len(same) == 1 else None
        found.append(replace(first, evidence=sentences(where, first.evidence), rank=rank))
    return found


def _text(text: str, most: int) -> str:
    line = " ".join(text.split())
    return printable(line if len(line) <= most else line[: most - 1] + "…")


def _when(subject: Subject, step: int | None, quoted: str) -> str:
    if not len(subject.trace.events):
        if step is not None:
            return say("In step {step}, before any was recorded: {exception}", step=step, exception=quoted)
    elif recorded_fields(subject.trace).get("cut_short_by") != "exception":
        if step is None:
            return say("After the recorded steps: {exception}", exception=quoted)
        return say("In step {step}, after the recorded ones: {exception}", step=step, exception=quoted)
    return quoted if step is None else say("In step {step}: {exception}", step=step, exception=quoted)


def _source(frames: Any, source_root: str | None) -> SourceLine | None:
    """The innermost frame whose file is under the root, or else the innermost that is no library's."""
    from stepscope.findings import syntax
    from stepscope.sources.code import SourceRoot

    root, unread = SourceRoot(source_root), None
    for each in reversed(frames[-_MOST_FRAMES:]) if isinstance(frames, list) else ():
        name = f"{each.get('file')}({each.get('line')}): {each.get('function')}" if isinstance(each, dict) else ""
        if not (frame := python_frames.parse(name)) or not python_frames.is_users_function(name):
            continue
        codes = [named] if (named := root.read(frame.file)) else root.candidates_for(frame.file)
        codes = [code for code in codes if code.tree and syntax.scope_of(code.tree, frame)]
        if len(codes) == 1 and 1 <= frame.line <= len((code := codes[0]).lines):
            text = code.lines[frame.line - 1].rstrip()
            span = _span(text, each.get("bytes")) or syntax.line_span(frame.line, code.lines)[1:]
            return SourceLine(code.path, frame.line, frame.function, text, *span)
        unread = unread or SourceLine(*frame)
    return unread


def _span(text: str, offsets: Any) -> tuple[int, int] | None:
    """Python counts columns in bytes."""
    data = text.encode(errors="replace")
    match offsets:
        case [int(first), int(end)] if 0 <= first < end <= len(data):
            return len(data[:first].decode(errors="ignore")), len(data[:end].decode(errors="ignore"))
    return None


def _why_endings_are_unknown(subject: Subject) -> str | None:
    return None if recorded_fields(subject.trace) else say("Only stepscope's own recordings hold an exception.")


RULE = FindingRule(
    code="exception",
    title="",  # it names the exception
    advice=say("Fix this first. The program's own output has the whole traceback."),
    propose=lambda case: None,
    preconditions=(_why_endings_are_unknown,),
)
