"""Matrix work that leaves the device's matrix units idle."""

from collections.abc import Iterator

import numpy as np

from stepscope.findings.candidate import Candidate, Case
from stepscope.knowledge.tensor_cores import could_use_tensor_cores
from stepscope.model.kinds import Family
from stepscope.model.message import say
from stepscope.replay.graph import Change

_FACTOR = 0.5  # the peaks differ 8 times or more, but few kernels are bound by arithmetic alone


def propose(case: Case) -> Iterator[Candidate]:
    trace, work = case.trace, case.rank.graph.queues.event
    is_plain = np.isin(trace.events.family[work], (Family.MATMUL, Family.CONVOLUTION))
    is_plain[is_plain] = could_use_tensor_cores(trace, work[is_plain])
    if case.matters(amount := case.per_step(trace.events.covered(work[is_plain]))):
        evidence = say(
            "Matmul and convolution kernels spend {portion} in 32-bit arithmetic. The saving assumes that "
            "they get twice as fast.",
            portion=case.portion(amount),
        )
        yield case.propose(
            "low-precision",
            say("Lower precision would use the matrix units"),
            evidence,
            Change(work=((is_plain, _FACTOR),)),
            amount,
            case.own(work[is_plain]),
        )
