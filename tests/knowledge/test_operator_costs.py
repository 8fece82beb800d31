"""Each family of cost rules, against sums worked out here."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stepscope.knowledge.operator_costs import RULES, work_of
from stepscope.knowledge.operator_costs.attention import Mask
from stepscope.knowledge.operator_costs.calls import Call, Kernel, NeedsValuesError
from stepscope.knowledge.serving_marks import parse_iteration

HALF, FP8, FP4 = "c10::BFloat16", "c10::Float8_e4m3fn", "c10::Float4_e2m1fn_x2"
SDPA = "aten::_scaled_dot_product_"
DECODE = parse_iteration("execute_4_context_0(sq0sk0sqsq0sqsk0)_generation_4(sq4sk900sqsq4sqsk900)")


def call(name, *inputs, **surroundings):
    """An input is a shape, a shape with its type, a scalar or None."""
    inputs = [(each, HALF) if isinstance(each, list) else each for each in inputs]
    rows = [
        (*each, "") if isinstance(each, tuple) else ([], "Scalar", "" if each is None else str(each)) for each in inputs
    ]
    return Call(name, *map(list, zip(*rows, strict=True)), **surroundings)


def test_masks_count_the_pairs_that_they_allow():
    sides = (None, 0, 2, 9)
    for queries, keys, left, right, is_lower_right in itertools.product((1, 4, 7), (1, 4, 7), sides, sides, (0, 1)):
        offsets = [j - i - (keys - queries) * is_lower_right for i in range(queries) for j in range(keys)]
        allowed = sum((left is None or -left <= d) and (right is None or d <= right) for d in offsets)
        assert Mask(left, right, is_lower_right).pairs(queries, keys) == allowed


Q, KV, TOKENS = [1, 2, 128, 64], [1, 2, 8192, 64], [1, 128, 2, 64]
LOWER_RIGHT, TRIANGLE, PAIR = 128 * 8064 + 128 * 129 // 2, 128 * 129 // 2, 2 * 2 * 128
CACHE, LENGTHS, TABLE = [99, 16, 2, 64], ([5], "int"), ([4, 60], "int")
PACKED = [[256, 2, 64]] * 3 + [([3], "int")] * 2
LONE = [[128, 2, 64], CACHE, CACHE, ([2], "int"), ([1], "int"), 128, 8192, ([1, 512], "int"), True, -1, -1]
GEMM = [Kernel("nvjet_tst_128x128")]
TE = call("_LayerNormLinear", [2, 4, 32], [32], None, [16, 32])
INT, BYTE, GEMM_FLOPS = "int", "unsigned char", 2 * 8 * 16 * 32
A, A8, SCALES, WORDS = [8, 32], ([8, 32], FP8), [2, 16], ([4, 16], INT)
SUMS, NONES = ([3], INT), [None] * 10
FUSED_INPUTS = (True, 128, 128, SUMS, SUMS, None, None, *[[128, 2, 2, 64]] * 3)
FUSED = call("FusedAttnFunc", *FUSED_INPUTS, kernels=[Kernel("aiter::fmha_fwd_hd128_bf16_causal")])
DELTA = call("ChunkGatedDeltaRuleFunction", [1, 9, 2, 16], [1, 9, 2, 16], [1, 9, 4, 8], [1, 9, 4], [1, 9, 4], 0.1)
LONG, ROWS, NO_MASK = [1, 2, 256, 64], ([1, 2, 256], "float"), [([1, 1, 1], INT), ([1, 1, 1, 1], INT)]
CONVOLVED = ([2, 8, 5, 5], [2, 4, 10, 10], [8, 4, 2, 2])


def without_values(name, shapes, *kernels):
    return Call(name, list(shapes), ["float"] * len(shapes), kernels=[*map(Kernel, kernels)])


# Arguments are in the order of each project's own schema.
@pytest.mark.parametrize(
    ("given", "flops"),
    [
        (call(SDPA + "flash_attention", Q, KV, KV, 0.0, True), PAIR * LOWER_RIGHT),
        (call(SDPA + "flash_attention", Q, KV, KV, 0.0, False), PAIR * 128 * 8192),
        (call(SDPA + "flash_attention_for_cpu", Q, KV, KV, 0.0, True), PAIR * TRIANGLE),
        (call(SDPA + "fused_attention_overrideable", Q, Q, Q, None, 0.0, True), PAIR * TRIANGLE),
        (call(SDPA + "cudnn_attention_backward", *[Q] * 5, *[None] * 9, True), PAIR * TRIANGLE * 2.5),
        (call("flash_attn_3::fwd", *[TOKENS] * 3, *[None] * 20, 0.1, True, -1, -1), PAIR * TRIANGLE),
        (call("aiter::mha_bwd", *[TOKENS] * 5, 0.0, 0.1, True, 0, -1), PAIR * 128 * 2.5),
        (call("flash_attn::_flash_attn_varlen_forward", *PACKED, 128, 128, 0.0, True, -1, -1), PAIR * TRIANGLE * 2),
        (call("sgl_kernel::fwd", [4, 2, 64], CACHE, CACHE, LENGTHS, TABLE, True, -1, -1, batch=DECODE), PAIR * 900),
        (call("sgl_kernel::fwd", [4, 2, 64], CACHE, CACHE, LENGTHS, TABLE, True, 9, 0, batch=DECODE), PAIR * 40),
        (call("_flashmla_C::fwd_kvcache_mla", [4, 1, 8, 576], [99, 64, 1, 576], batch=DECODE), 2 * 8 * 900 * 1088),
        (call("_vllm_fa3_C::fwd", *LONE), PAIR * LOWER_RIGHT),
        (call("aten::_scaled_mm_v2", ([8, 32], FP8), ([32, 16], FP8)), 2 * 8 * 16 * 32),
        (call("aten::_scaled_mm", ([8, 16], FP4), ([16, 16], FP4)), 2 * 8 * 16 * 32),
        (
            call("_C::cutlass_scaled_fp4_mm", [8, 4], ([8, 16], "unsigned char"), ([4, 16], "unsigned char")),
            2 * 8 * 4 * 32,
        ),
        (call("_C::gptq_marlin_gemm", [8, 32], None, ([2, 32], "int"), None, [1, 16]), 2 * 8 * 16 * 32),
        (call("aten::_grouped_mm", [8, 32], [4, 32, 16], ([4], "int")), 2 * 8 * 16 * 32),
        (call("aten::_grouped_mm", [8, 32], [32, 16], ([4], "int")), 2 * 8 * 16 * 32),
        (call("sglang::inplace_fused_experts", [8, 32], [4, 32, 32], [4, 32, 16], ([8, 2], "float")), 6 * 16 * 32 * 16),
        (call("_LayerNormLinearBackward", [2, 4, 16], forward=TE, kernels=GEMM * 2), 2 * 2 * 8 * 16 * 32),
        (call("_Linear", [16, 32], [2, 4, 32], [16], kernels=GEMM), GEMM_FLOPS),
        (call("_Linear", [16, 32], [16, 32], [32, 16], [2, 4, 32], [16], kernels=GEMM), GEMM_FLOPS),
        (call("_C::marlin_gemm", A, None, ([2, 32], INT), [16], SCALES, None, None, WORDS, ([32], INT)), GEMM_FLOPS),
        (call("_C::machete_mm", A, WORDS, 7, None, SCALES, SCALES, 16, None, None, None), GEMM_FLOPS),
        (call("_C::awq_gemm", A, ([32, 2], INT), SCALES, ([2, 2], INT), 8), GEMM_FLOPS),
        (call("_C::gptq_gemm", A, WORDS, ([2, 2], INT), SCALES, ([32], INT), True, False, 4), GEMM_FLOPS),
        (call("_C::cutlass_w4a8_mm", A8, WORDS, ([2, 128], FP8), 16, ([16], "float"), ([8], "float")), GEMM_FLOPS),
        (call("_C::cutlass_scaled_mm", [8, 16], A8, ([32, 16], FP8), [8, 1], [1, 16], None), GEMM_FLOPS),
        (call("_C::dsv3_fused_a_gemm", [8, 16], A, [32, 16]), GEMM_FLOPS),
        (
            call("vllm::flashinfer_mm_fp4", ([8, 16], BYTE), ([16, 16], BYTE), ([128, 4], FP8), ([4, 128], FP8)),
            GEMM_FLOPS,
        ),
        (call("vllm::fp8_gemm_nt_op", A8, [8, 1], ([16, 32], FP8), [1, 1], [8, 16], False), GEMM_FLOPS),
        (call("sglang::deep_gemm_fp8_fp8_bf16_nt", A8, [8, 1], ([16, 32], FP8), [1, 1], [8, 16]), GEMM_FLOPS),
        (call("flash_attn::_flash_attn_forward", *[TOKENS] * 3, 0.0, 0.1, True, -1, -1, 0.0), PAIR * TRIANGLE),
        (
            call(
                "flash_attn::_flash_attn_varlen_backward",
                *[PACKED[0]] * 5,
                [2, 256],
                *PACKED,
                128,
                128,
                0.0,
                0.1,
                True,
                -1,
                -1,
            ),
            PAIR * TRIANGLE * 5,
        ),
        (call("flash_attn_3::bwd", *[TOKENS] * 5, [1, 2, 128], *NONES[:9], 0.1, True, -1, -1), PAIR * TRIANGLE * 2.5),
        (
            call(
                "flash_attn_3::fwd",
                [4, 1, 2, 64],
                *[[4, 512, 2, 64]] * 2,
                *NONES[:8],
                ([4], INT),
                *NONES,
                True,
                -1,
                -1,
                batch=DECODE,
            ),
            PAIR * 900,
        ),
        (
            call(
                "_C::sm100_cutlass_mla_decode",
                [4, 128, 512],
                [4, 128],
                [4, 8, 512],
                [4, 8, 64],
                [9, 64, 576],
                batch=DECODE,
            ),
            2 * 8 * 900 * 1088,
        ),
        (FUSED, PAIR * TRIANGLE * 2),
        (call("FusedAttnFuncBackward", [128, 2, 128], forward=FUSED, kernels=FUSED.kernels), PAIR * TRIANGLE * 5),
        (call("triton_tem_fused_flex_attention_0", *[LONG] * 3, ROWS, ROWS, *NO_MASK, LONG), PAIR * 256**2),
        (call("triton_tem_fused_flex_1", *[LONG] * 3, ROWS, ROWS, *[LONG] * 3, *NO_MASK, LONG), PAIR * 256**2 * 2.5),
        (DELTA, 6 * 9 * 4 * 16 * 8),
        (call(DELTA.name + "Backward", [1, 9, 4, 8], forward=DELTA), 12 * 9 * 4 * 16 * 8),
        (
            call("vllm::gdn_attention_core", [8, 64], [8, 4], [8, 4], [8, 4, 8], batch=DECODE, kernels=[Kernel("gdn")]),
            6 * 4 * 4 * 8 * 8,
        ),
        (call("MambaChunkScanCombinedFn", [1, 9, 4, 8], [1, 9, 4], [4], *[[1, 9, 1, 16]] * 2, 64), 4 * 9 * 4 * 8 * 16),
        (without_values("aten::convolution_backward", CONVOLVED, "Conv2DBackpropFilter"), 2 * 2 * 25 * 128),
        (without_values("aten::convolution_backward", CONVOLVED, "xmma_dgrad_gemm", "wgrad"), 4 * 2 * 25 * 128),
        (without_values("aten::convolution_backward", [CONVOLVED[i] for i in (1, 0, 2)], "wgrad"), 2 * 2 * 25 * 128),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_flops(given, flops):
    assert work_of(given).flops == flops


@pytest.mark.parametrize(
    ("name", "arguments", "flops"),
    [
        ("_grouped_mm", {"self": [4, 8, 32], "mat2": [32, 16], "offs": ([4], INT)}, GEMM_FLOPS),
        (
            "_scaled_grouped_mm",
            {"self": A8, "mat2": ([4, 32, 16], FP8), "scale_a": [8], "offs": ([4], INT)},
            GEMM_FLOPS,
        ),
        ("_scaled_mm_v2", {"self": A8, "mat2": ([32, 16], FP8), "bias": [16], "out_dtype": 15}, GEMM_FLOPS),
        ("_weight_int4pack_mm", {"self": A, "mat2": ([2, 1, 32, 1], INT), "qScaleAndZeros": [1, 16, 2]}, GEMM_FLOPS),
        *(
            (
                name + way,
                {"query": Q, "key": Q, "value": Q, "grad_out": Q, "grad_out_": Q, "is_causal": True},
                PAIR * TRIANGLE * times,
            )
            for backend in ("flash_attention", "efficient_attention", "cudnn_attention", "fused_attention_overrideable")
            for name in [f"_scaled_dot_product_{backend}"]
            for way, times in (("", 1), ("_backward", 2.5))
        ),
    ],
)
def test_rules_fit_torchs_own_schemas(name, arguments, flops):
    if torch.__version__ < "2.13" and ("cudnn_attention" in name or not hasattr(torch.ops.aten, name)):
        pytest.skip("this torch lacks the operator, or has an earlier form whose cost is unknown")
    schema = getattr(torch.ops.aten, name).default._schema
    assert work_of(call(f"aten::{name}", *(arguments.get(each.name) for each in schema.arguments))).flops == flops


def adam(blocks):
    name = "multi_tensor_apply_kernel<FusedOptimizerTensorListMetadata<4>, FusedAdamMathFunctor<float, 4>>"
    return call("aten::_fused_adamw_", *[([], "TensorList")] * 4, kernels=[Kernel(name, blocks)])


@pytest.mark.parametrize(
    ("given", "moved"),
    [
        (call("aten::add", [8, 4], ([4], "float"), 1), 64 + 16 + 128),
        (call("aten::mul", [8, 4], ([], "double"), [8, 4]), 128),
        (call("aten::gt", [8, 4], 0), 64 + 32),
        (Call("aten::copy_", [[8, 4]] * 2, ["float"] * 2, None, [[4, 1], [0, 1]]), 128 + 16),
        (call("aten::sum", [8, 4], "[1]"), 64 + 16),
        (call("aten::embedding", [1000, 4], ([3], "long int")), 24 + 2 * 24),
        (call("_C::fused_add_rms_norm", [8, 4], [8, 4], [4]), 4 * 64 + 8),
        (call("aten::_scaled_mm", ([8, 32], FP8), ([32, 16], FP8), *[None] * 4, 6), 256 + 512 + 8 * 16 * 4),
        (call("triton_poi_fused_embedding_0", ([8], "int"), [1000, 4], [8, 4], 32), 32 + 64 + 64),
        (call("triton_red_fused_0", [8, 4], [8], 8, 4, stated={"kernel_num_gb": 0.5}), 5 * 10**8),
        (call("_C::selective_scan_fwd", A, A, [8, 4], [1, 4, 32], [1, 4, 32], [8], A), 4 * 512 + 64 + 2 * 256),
        (call("DaoAILab::_causal_conv1d_fwd_cpp", [2, 8, 32], [8, 4], [8], None, [2, 8, 32]), 2 * 1024 + 64),
        (call("_C::causal_conv1d_update", [2, 8, 1], [99, 8, 3], [8, 4]), 2 * 32 + 64 + 2 * 96),
        (call("fbgemm::permute_2D_sparse_data", ([2], INT), ([4, 5], INT), ([100], INT), ([], "")), 8 + 480),
        (call("fbgemm::jagged_2d_to_dense", [10, 4], ([4], INT), 5), 2 * (60 + 40)),
        (adam(320), 7 * 320 * 65536 * 4),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_bytes(given, moved):
    assert work_of(given).moved_bytes == moved


@pytest.mark.parametrize(
    "given",
    [
        call(SDPA + "flash_attention", Q, Q, Q, None, None),
        call("sgl_kernel::fwd", [4, 2, 64], CACHE, CACHE, LENGTHS, TABLE, True, -1, -1),
        call("_vllm_fa3_C::fwd", *LONE, is_captured=True),
        call("vllm::moe_forward", [8, 32], [8, 4]),
        call("aten::cat", ([], "TensorList"), 0),
        adam(30),
        call("FusedAttnFunc", *FUSED_INPUTS, kernels=[Kernel("cudnn_generated_fort_native_sdpa_sm90_flash_fprop")]),
        call("triton_tem_fused_flex_1", LONG, *[[1, 256, 2, 64]] * 2, ROWS, *NO_MASK, LONG),
        call("triton_tem_fused_flex_2", *[[1, 256, 192, 64]] * 3, ([1, 192, 256], "float"), *NO_MASK, LONG),
        call("triton_tem_fused_flex_attention_0", *[LONG] * 3, ROWS, ([1, 1, 2], INT), ([1, 1, 2, 2], INT), LONG),
        without_values("aten::convolution_backward", CONVOLVED, "ampere_sgemm_128x64_nn", "wgrad"),
    ],
    ids=lambda each: each.name,
)
def test_what_was_not_recorded_is_not_guessed(given):
    with pytest.raises(NeedsValuesError):
        work_of(given)


@pytest.mark.parametrize(
    "shapes", [None, "x", [], [[2, 3], [4, 5]], [[-1, 3], [3, 5]], [[[1]], [2]], [[2**40, 2**40]] * 2, {"x": []}]
)
def test_shapes_that_make_no_sense_give_no_rate(shapes):
    with pytest.raises(ValueError, match=r"^$|unpack"):
        work_of(Call("aten::mm", shapes, ["float"] * 2))


ANY_INPUT = st.one_of(st.lists(st.sampled_from([0, 1, 4, 64]), max_size=4), st.sampled_from([None, True, -1, 2, "[1]"]))


@settings(max_examples=40, deadline=None)
@given(st.lists(ANY_INPUT, min_size=1, max_size=12))
def test_any_inputs_give_whole_positive_counts_or_a_refusal(inputs):
    for rule in RULES:
        try:
            work = work_of(call("x", *inputs, batch=DECODE, kernels=[Kernel("fmha gemm")]), rule)
        except ValueError:
            continue
        assert all(type(each) is int and each > 0 for each in (work.flops, work.moved_bytes) if each is not None)
