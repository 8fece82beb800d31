"""Matrix work that leaves the device's matrix units idle."""

import numpy as np

from stepscope.findings import preconditions
from stepscope.findings.advice import settings_of
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.kernel_work import BANDWIDTH_REACH, OTHER_REACH, PRODUCT_REACH
from stepscope.findings.unfused_attention import unfused_attention
from stepscope.knowledge.device_peaks import precision_of
from stepscope.knowledge.tensor_cores import TF32_SIGNS, could_use_tensor_cores, has_matrix_units
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Family
from stepscope.model.message import say, sentences
from stepscope.model.subject import Subject

_FACTOR = 0.5  # where costs are unknown: the peaks differ 2 to 16 times, but few kernels are bound by arithmetic alone


def propose(case: Case) -> Candidate | None:
    trace, work = case.trace, case.kernels
    is_product = work.of(Family.MATMUL, Family.CONVOLUTION)
    is_plain = is_product.copy()
    is_plain[is_plain] = could_use_tensor_cores(trace, work.event[is_plain])
    in_tf32 = work.named(lambda name: precision_of(None, name) == "tf32", is_product & ~is_plain, TF32_SIGNS) > 0
    is_wide = is_plain | in_tf32
    if not case.matters(amount := work.per_step(work.duration, is_wide)):
        return None
    if settings_of(trace).uses_16_bits:  # attention's math backend widens its inputs, whatever the job asks for
        is_wide &= ~unfused_attention(work)
        if not case.matters(amount := work.per_step(work.duration, is_wide)):
            return None
    target = work.reachable((work.peaks and work.peaks.fp16) or np.nan, byte_factor=0.5)
    is_known = is_wide & ~np.isnan(target)
    assumed = say("Their FLOPs or the device's peaks are unknown, so the saving assumes that they get twice as fast.")
    if work.peaks and work.per_step(work.duration, is_known) > amount / 2:
        assumed = say(
            "They reach {tflops:,.3g} TFLOP/s. The saving assumes {products:.0%} of the 16-bit peak of "
            "{peak:,.0f} TFLOP/s for products, {others:.0%} for convolutions, and {bandwidth:.0%} of the bandwidth.",
            tflops=work.per_step(np.nan_to_num(work.amounts.flops), is_known)
            / work.per_step(work.duration, is_known)
            / 1000,
            products=PRODUCT_REACH,
            others=OTHER_REACH,
            bandwidth=BANDWIDTH_REACH,
            peak=work.peaks.fp16,
        )
    target = np.where(is_known, target, np.where(is_wide, work.duration * _FACTOR, np.nan))
    is_tf32 = work.per_step(work.duration, is_wide & in_tf32) > amount / 2
    evidence = say(
        "Matmul and convolution kernels spend {portion} in {type}.",
        portion=case.portion(amount),
        type="TF32" if is_tf32 else say("32-bit arithmetic"),
    )
    title = say("16 bits would be faster than TF32") if is_tf32 else ""
    events = work.event[is_wide & work.is_judged]
    return case.candidate(sentences(evidence, assumed), work.change(target), amount, events, title=title)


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
