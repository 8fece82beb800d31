"""A few steps that are far slower than the rest, on one side only. They widen the interval, but are no noise."""

from dataclasses import dataclass

import numpy as np

from stepscope.derive.idle_server import idle_time
from stepscope.derive.side_work import side_work_of
from stepscope.findings.thresholds import LEAST_SAVING, are_slow
from stepscope.model.arrays import Ids
from stepscope.model.intervals import partition
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import joined, listed, say, sentences
from stepscope.model.trace import Trace
from stepscope.model.units import duration

_SHORTEST_NS = 20_000_000  # a busy machine stops a thread for up to about this long
_SEEN_FROM = 0.15  # of the lost time, for a cause to be named
_ROLES = {
    Role.GARBAGE_COLLECTION: say("in garbage collection"),
    Role.COMPILATION: say("compiling"),
    Role.DATA_LOADING: say("waiting for the loader"),
}


@dataclass(frozen=True)
class Stall:
    numbers: list[int]
    slow_ns: float
    usual_ns: float
    cost_ns: float  # in the mean step
    causes: dict[str, float]  # what took that time, and how much of a slow step
    is_own_work: bool  # the job did something more, which a busy machine does not explain

    def described(self, *, is_after: bool) -> str:
        steps = say(
            "A few steps stall {side} only ({steps}): {time} each, against a usual {usual}.",
            side=say("on the after side") if is_after else say("on the before side"),
            steps=listed(map(str, self.numbers)),
            time=duration(self.slow_ns),
            usual=duration(self.usual_ns),
        )
        doing = (say("{time} {doing}", time=duration(time), doing=doing) for doing, time in self.causes.items())
        return sentences(steps, say("The difference is {doing}.", doing=joined(" and ", doing)) if self.causes else "")


def stall_of(trace: Trace, typical: Ids) -> Stall | None:
    start, end = trace.steps.start[typical], trace.steps.end[typical]
    length = end - start
    if not (is_slow := are_slow(length)).any():
        return None
    usual = float(np.median(length[~is_slow]))
    lost = float((length[is_slow] - usual).sum())
    if lost <= LEAST_SAVING * length.sum() or lost < _SHORTEST_NS * is_slow.sum():
        return None
    events, side_work = trace.events, side_work_of(trace)
    own = {say("saving a checkpoint"): side_work.checkpoint, say("evaluating"): side_work.evaluation}
    own |= {doing: events.covered(events.with_role(role)) for role, doing in _ROLES.items()}
    own[say("copying tensors")] = events.covered(events.of_kind(Kind.COPY))
    others = {say("in kernels"): Kind.KERNEL, say("in operators"): Kind.OP}
    layers = own | {say("waiting for requests"): idle_time(trace)}
    layers |= {doing: events.covered(events.of_kind(kind)) for doing, kind in others.items()}
    parts = zip([*layers, say("outside operators")], partition([*layers.values()], start, end), strict=True)
    extra = {doing: float((part[is_slow] - np.median(part[~is_slow])).mean()) for doing, part in parts}
    largest = sorted(extra, key=extra.__getitem__, reverse=True)[:2]
    causes: dict[str, float] = {
        doing: extra[doing] for doing in largest if extra[doing] > _SEEN_FROM * lost / is_slow.sum()
    }
    numbers = trace.steps.number[typical[is_slow]].tolist()
    return Stall(numbers, float(length[is_slow].mean()), usual, lost / len(length), causes, bool(own.keys() & causes))
