"""Whether a kernel's name shows that it runs on matrix units: NVIDIA's tensor cores, or AMD's matrix cores."""

import re

_WITHOUT = r"gemv|gemmsn_|gemmk1|splitkreduce|(?<![a-z0-9])[sdcz]gemm|_scudnn|[dw]grad_(alg\d_)?engine"
_WITH = (
    r"(?<![a-z0-9])[hsicd](884|1688|8816|16816|16832|16864|161616)|_16816|[hiwgx]mma|tensorop|tcgen05|nvjet|cutlass3x"
    r"|gemmuniversal|deep_?gemm|marlin|machete|flash_?(fwd|bwd|attn)(?!\w*(combine|convert|dot_do|clear))|fmha|cudnn_\w*sdpa"
    r"|flashinfer::\w*prefill|^triton_tem_|^_matmul_ogs|^bmm_\w+_t\d+x\d+|unified_attention|^attn_fwd"
    r"|conv1x1|conv2d_c1_k1|direct_group|dgrad_1x1_stride_2x2|first_layer_wgrad_kernel"
    r"|^cijk_\w*_mi\d+x|mfma|xdl|^igemm_\w+_gtcx"
)


def uses_tensor_cores(name: str) -> bool | None:
    """None if the name does not tell."""
    name = name[:4096].lower()
    if re.search(r"simt|ffma", name):
        return False
    if re.search(_WITH, name):
        return True
    return False if re.search(_WITHOUT, name) else None
