"""Long host work that is not a loader."""

from collections.abc import Iterator

import numpy as np

from stepscope.advice.candidate import Candidate, Case
from stepscope.model.kinds import Kind
from stepscope.readers.python_frames import BUILT_IN_PREFIX, called_name
from stepscope.readers.pytorch_names import is_anonymous_frame
from stepscope.replay.graph import Change


def propose(case: Case) -> Iterator[Candidate]:
    trace, time = case.trace, case.host.long_work
    # With no operators at all, as in a server's front end, there is no other work to compare it with.
    if not case.matters(amount := case.per_step(time)) or not np.isin(trace.events.kind, (Kind.OP, Kind.RUNTIME)).any():
        return
    holders = case.host.frames_holding(time)
    names = [name for row in holders if not is_anonymous_frame(name := trace.names[trace.events.name[row]])]
    names = [called_name(name) or name if name.startswith(BUILT_IN_PREFIX) else name for name in names]
    doing = "launching nothing" if trace.devices else "outside operators"
    evidence = f"The host spends {case.portion(amount)} in long stretches {doing}"
    if names:
        evidence += ", most of it in " + ", under ".join(name.rpartition("/")[2] for name in names[:3]) + "."
    else:
        option = trace.capture.options.get("stacks")
        evidence += f". To see where, {option}." if option and not holders else "."
    title = "Host work holds up the step" + (f": {names[0].rpartition(': ')[2]}" if names else "")
    yield case.propose(
        "host-bound",
        title,
        evidence,
        Change(host=((time, 0),)),
        amount,
        np.array(holders, int),
        where=next(iter(holders), None),
    )
