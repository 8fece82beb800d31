"""Matrix work that leaves the device's matrix units idle."""

import numpy as np

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.knowledge.tensor_cores import could_use_tensor_cores, has_matrix_units
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Family
from stepscope.model.message import say
from stepscope.model.subject import Subject
from stepscope.replay.graph import Change

_FACTOR = 0.5  # the peaks differ 8 times or more, but few kernels are bound by arithmetic alone


def propose(case: Case) -> Candidate | None:
    trace, work = case.trace, case.rank.graph.queues.event
    is_plain = np.isin(trace.events.family[work], (Family.MATMUL, Family.CONVOLUTION))
    is_plain[is_plain] = could_use_tensor_cores(trace, work[is_plain])
    if case.matters(amount := case.per_step(trace.events.covered(work[is_plain]))):
        evidence = say(
            "Matmul and convolution kernels spend {portion} in 32-bit arithmetic. The saving assumes that "
            "they get twice as fast.",
            portion=case.portion(amount),
        )
        return case.candidate(evidence, Change(work=((is_plain, _FACTOR),)), amount, case.own(work[is_plain]))
    return None


def _units_unknown(subject: Subject) -> str | None:
    trace = subject.trace
    is_known = any(track.engine for track in trace.tracks) or has_matrix_units(trace) is not None
    return None if is_known else say("The trace does not say whether its device has matrix units.")


RULE = FindingRule(
    code="low-precision",
    title=say("Lower precision would use the matrix units"),
    advice=say(
        "Use torch.autocast with bfloat16 or float16, or allow TF32 with torch.set_float32_matmul_precision('high')."
    ),
    propose=propose,
    preconditions=(preconditions.why_no_device_work, _units_unknown),
)
