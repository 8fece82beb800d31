"""Which kernels a fusion could merge, and the chains of them that have a well-known fused form."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from stepscope.model.message import say

_LONGEST_NAME = 4096
# What a compiler generated is fused already, as far as it can be.
_GENERATED = r"^triton_|fusion"
_EAGER = r"at::native|2at6native"
_UNFUSABLE = (
    r"index|gather|scatter|sort|topk|scan|embedding|pool|upsample|conv|col2im|im2col|multi_tensor|arg_?m(ax|in)"
)
ALL_REDUCE, OTHER = "allreduce", "other"

# Searched in the lower-cased name; the first match wins. These are fusable whoever wrote them.
_LIBRARY_STEPS = (
    (ALL_REDUCE, r"^(?!.*norm).*(cross_device_reduce|multimem_all_reduce|nccl\w*allreduce)"),
    (None, r"all_?reduce|gemm|(norm|silu|gelu|act_and_mul).*(quant|fp[48])"),
    ("batchnorm", r"batch_?norm|(?<![a-z])bn_(fw|bw)"),
    ("addnorm", r"add_?rms_?norm"),
    ("norm", r"(layer|rms|group)_?norm|rowwisemoments|gammabeta"),
    ("softmax", r"softmax"),
    ("gate", r"act_and_mul"),
    ("quantise", r"scaled_(fp8|int8)_quant|per_token(_group)?_quant|cvt_fp16_to_fp4"),
)
_EAGER_STEPS = (
    (None, _UNFUSABLE),
    ("dropout", r"dropout|masked_scale"),
    ("mean", r"meanops|welford"),
    ("max", r"reduce_kernel.*max"),
    ("sum", r"reduce_kernel"),
    ("cat", r"catarray"),
    ("activation", r"silu|gelu|sigmoid"),
    ("relu", r"clamp|threshold"),
    ("sqrt", r"sqrt"),
    *((name, rf"(?<![a-z]){name}(_kernel|_tensor)") for name in ("pow", "tanh", "erf", "exp", "neg")),
    ("mul", r"mulfunctor"),
    ("div", r"divfunctor|div_true"),
    ("add", r"_add(?![a-z])|addfunctor"),
    ("copy", r"copy"),
    ("fill", r"fillfunctor"),
    (OTHER, r"elementwise"),
)
STEPS = ("", *(step for step, _ in (*_LIBRARY_STEPS, *_EAGER_STEPS) if step))
STEP_SIGNS = (_EAGER, *(rule for step, rule in _LIBRARY_STEPS if step))  # a name with none of them has no step


def step_of(kernel: str) -> int:
    """What the kernel does in a chain, as an index in `STEPS`; 0 if it cannot be part of one."""
    name = kernel[:_LONGEST_NAME].lower()
    if re.search(_GENERATED, name):
        return 0
    rules = (*_LIBRARY_STEPS, *(_EAGER_STEPS if re.search(_EAGER, name) else ()))
    return STEPS.index(next((step for step, rule in rules if re.search(rule, name)), None) or "")


class Form(NamedTuple):
    pattern: str  # over a chain's steps, without its copies, each followed by a space
    name: str
    fused: str


_FORMS = (
    Form(r"^allreduce ", say("all-reduce + norm"), say("FlashInfer's fused all-reduce and RMSNorm")),
    Form(r"norm quantise ", say("norm + quantise"), say("a norm kernel that writes the quantised type")),
    Form(r"gate quantise ", say("activation + quantise"), say("an activation kernel that writes the quantised type")),
    Form(r"mean add (pow|mul) mean add sqrt |mean mean .*sqrt ", say("hand-written LayerNorm"), "torch.nn.LayerNorm"),
    Form(r"(pow|mul) mean add sqrt ", say("hand-written RMSNorm"), "torch.nn.RMSNorm"),
    Form(r"exp sum (add )?div ", say("hand-written softmax"), "torch.softmax"),
    Form(r"(pow|mul) mul add mul tanh add |erf add mul ", say("hand-written GELU"), "torch.nn.functional.gelu"),
    Form(r"neg cat mul add ", say("hand-written rope"), say("the rope kernel of Liger or FlashAttention")),
    Form(r"^activation mul $", say("activation + multiply"), say("a gated activation, as in Liger's SwiGLU")),
    Form(
        r"\badd (dropout add )?norm ", say("add + norm"), say("a norm that takes the residual, as FlashAttention has")
    ),
    Form(r"batchnorm (add )?relu |relu batchnorm ", say("batch norm + ReLU"), "torch.compile"),
)


def form_of(steps: Iterable[int]) -> Form | None:
    text = "".join(f"{STEPS[step]} " for step in steps if STEPS[step] not in ("copy", "fill"))
    return next((form for form in _FORMS if re.search(form.pattern, text)), None)
