"""Whether a kernel's name shows that it runs on matrix units: NVIDIA's tensor cores, or AMD's matrix cores."""

import re

import numpy as np

from stepscope.knowledge.rule_search import MANY_NAMES, first_found
from stepscope.model.arrays import Ids, Integers, Mask, present
from stepscope.model.texts import Texts
from stepscope.model.trace import Trace

_WITHOUT = r"gemv|gemmsn_|gemmk1|splitkreduce|(?<![a-z0-9])[sdcz]gemm|_scudnn|[dw]grad_(alg\d_)?engine"
_WITH = (
    r"(?<![a-z0-9])[hsicd](884|1688|8816|16816|16832|16864|161616)|_16816|[hiwgx]mma|tensorop|tcgen05|nvjet|cutlass3x"
    r"|gemmuniversal|deep_?gemm|marlin|machete|flash_?(fwd|bwd|attn)(?!\w*(combine|convert|dot_do|clear))|fmha|cudnn_\w*sdpa"
    r"|flashinfer::\w*prefill|^triton_tem_|^_matmul_ogs|^bmm_\w+_t\d+x\d+|unified_attention|^attn_fwd"
    r"|conv1x1|conv2d_c1_k1|direct_group|dgrad_1x1_stride_2x2|first_layer_wgrad_kernel"
    r"|^cijk_\w*_mi\d+x|mfma|xdl|^igemm_\w+_gtcx"
)
_RULES = ((r"simt|ffma", False), (_WITH, True), (_WITHOUT, False))
TF32_SIGNS = (_WITH, r"_s_mx_|[xt]f32")  # `uses_tf32` needs one of them
_NEWER_ARCHITECTURE = r"(volta|turing|ampere|hopper|sm[789]\d|sm1\d\d)_"
# These share a capability with devices that have matrix units.
_LACKING = r"GTX 16\d0|\bT([456]|1[02]|20)00\b|\bMX[45]50|\bMI(25|50|60)\b|Radeon VII|RX (Vega|[56]\d00)"
_LONGEST_NAME = 4096


def uses_tensor_cores(name: str) -> bool | None:
    """None if the name does not tell."""
    name = name[:_LONGEST_NAME].lower()
    return next((verdict for rule, verdict in _RULES if re.search(rule, name)), None)


def uses_tf32(name: str) -> bool:
    """Whether a kernel that is given 32-bit operands rounds them to TF32, which AMD calls XF32."""
    name = name[:_LONGEST_NAME].lower()
    if re.search(r"cijk_|mfma|xdl|gtcx", name):  # AMD's matrix cores also multiply plain FP32
        return bool(re.search(r"_s_mx_|[xt]f32", name))
    return uses_tensor_cores(name) or "tf32" in name


def each_uses_tensor_cores(names: list[str]) -> list[bool | None]:
    if len(names) < MANY_NAMES:
        return [*map(uses_tensor_cores, names)]
    found = first_found([rule for rule, _ in _RULES], [name[:_LONGEST_NAME].lower() for name in names])
    return [*map([*(verdict for _, verdict in _RULES), None].__getitem__, found.tolist())]


def tensor_core_verdicts(names: Texts, column: Integers) -> Integers:
    """`uses_tensor_cores` of each name in `column`, as 1, 0, or -1 for None."""
    used, verdicts = present(column, len(names)), np.zeros(len(names), np.int8)
    verdicts[used] = [-1 if each is None else each for each in each_uses_tensor_cores(names.take(used))]
    return verdicts[column]


def has_matrix_units(trace: Trace) -> bool | None:
    """None if the trace does not tell. Old ones describe no device, but NVIDIA names kernels for their architecture."""
    if all(device.capability for device in trace.devices):
        return all(
            re.match(r"[7-9]|[1-9][0-9]", device.capability or "") and not re.search(_LACKING, device.name or "")
            for device in trace.devices
        )
    names = trace.events.name[trace.events.work]
    return (
        bool(trace.names.classify_by_words(names, lambda name: bool(re.match(_NEWER_ARCHITECTURE, name)), bool).any())
        or None
    )


def could_use_tensor_cores(trace: Trace, kernels: Ids) -> Mask:
    """Which of these matrix kernels are known to work in plain 32-bit floats, on a device that has faster types."""
    events, arguments = trace.events, trace.arguments
    if any(track.engine for track in trace.tracks):
        dtypes = arguments.cells_of(events, kernels, "dataType", "dtype", "Data Type")
        return np.array(arguments.described(dtypes, lambda dtype: dtype in ("float32", "f32", "fp32", "float")), bool)
    if not has_matrix_units(trace):
        return np.zeros(len(kernels), bool)

    def is_single_precision(name: str) -> bool:
        return not re.search("gemv|dgemm|[zc]gemm|double|half|bfloat|splitk", name.lower())

    is_plain: Mask = tensor_core_verdicts(trace.names, events.name[kernels]) == 0
    is_plain[is_plain] = trace.names.classify_by_words(events.name[kernels[is_plain]], is_single_precision, bool)
    return is_plain
