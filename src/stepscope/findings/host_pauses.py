"""Findings for host time that names itself: loading, garbage collection, compilation and fallbacks."""

from collections.abc import Iterator

from stepscope.derive.nesting import outermost
from stepscope.findings.candidate import Candidate, Case
from stepscope.model.kinds import Role
from stepscope.model.message import say
from stepscope.replay.graph import Change

_PAUSES = (
    (Role.DATA_LOADING, "input-pipeline", say("The step waits for its data"), say("The loader is called")),
    (
        Role.GARBAGE_COLLECTION,
        "garbage-collection",
        say("Garbage collection stops the host"),
        say("Python's collector runs"),
    ),
    (Role.COMPILATION, "recompilation", say("Compilation goes on after warm-up"), say("The compiler runs")),
    (Role.CPU_FALLBACK, "cpu-fallback", say("Operators fall back to the CPU"), say("A fallback happens")),
)


def propose(case: Case) -> Iterator[Candidate]:
    for role, code, title, what in _PAUSES:
        time = case.host.of_role(role)
        if not case.matters(amount := case.per_step(time)):
            continue
        rows = case.own(outermost(case.trace.events, case.host.events_with(role)))
        # To compile once, in the first step recorded, is what a healthy job does.
        if role == Role.COMPILATION and (case.trace.events.step[rows] == 0).all():
            continue
        evidence = say(
            "{what} {times}, for {portion}.", what=what, times=case.times(rows), portion=case.portion(amount)
        )
        where = None
        if role == Role.DATA_LOADING and (inner := case.host.frames_holding(time)):
            where = inner[0]
        yield case.propose(
            code, title, evidence, Change(host=((time, 0),)), amount, rows, where=where, is_sporadic=True
        )
