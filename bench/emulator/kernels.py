"""Kernels as they are named in real traces, each with its family and the operator that launches it."""

from typing import NamedTuple


class Kernel(NamedTuple):
    operator: str
    family: str
    name: str


GEMM = Kernel("aten::mm", "matmul", "ampere_sgemm_128x64_nn")
GEMM_BACKWARD = Kernel("aten::mm", "matmul", "ampere_sgemm_128x128_nt")
LOGITS = Kernel("aten::addmm", "matmul", "ampere_bf16_s16816gemm_bf16_256x128_ldg8_f2f_stages_64x3_tn")
GELU = Kernel(
    "aten::gelu",
    "elementwise",
    "void at::native::vectorized_elementwise_kernel<4, at::native::GeluCUDAKernelImpl, std::array<char*, 2ul> >(int)",
)
ATTENTION = Kernel(
    "aten::_flash_attention_forward",
    "attention",
    "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, 128, 64, 4> >(pytorch_flash::Flash_fwd_params)",
)
EMBEDDING = Kernel(
    "aten::index_select",
    "indexing",
    "void at::native::indexSelectLargeIndex<float, long, unsigned int, 2, 2, -2, true>(long)",
)
ADAM = Kernel(
    "aten::_fused_adam_",
    "optimizer",
    "void at::native::multi_tensor_apply_kernel<FusedOptimizerTensorListMetadata<4>, FusedAdamMathFunctor<float> >()",
)
NOTIFY = Kernel("deep_ep::get_dispatch_layout", "other", "void deep_ep::layout::get_dispatch_layout<256, 32, 8>(int*)")
