"""The options that analyses are tried with."""

from jobs import CONFIGS

from stepscope.engine.registry import ANALYSES

_SIZES = {"model_config": CONFIGS[0], "tensor_parallel": 2, "batch_size": 2, "sequence_length": 64, "kv_length": 99}
_PEAKS = {"peak_tflops": 1.0, "peak_gbps": 1.0}
# By the analysis's name and a word for the variant.
_BY_HAND = {
    "whatif scale": {"scale": ["*=0.5"], "without": ["syncs", "launch-overhead"], "bandwidth": "2"},
    "whatif without": {"without": ["data-loading", "profiler-overhead"], "scale": ["family:matmul=0"]},
    "whatif stragglers": {"without": ["stragglers"]},
    "whatif imbalance": {"without": ["imbalance"]},
    "whatif dimension": {"bandwidth": "dp=2"},
    "whatif batch": {"microbatches": 12, "keep": "batch"},
    "whatif microbatch": {"microbatches": 6, "keep": "microbatch"},
    "efficiency peaks": _PEAKS,
    "efficiency config": _PEAKS | _SIZES,
    "ops shapes": _PEAKS | {"by": "shapes"},
    "ops config": _PEAKS | _SIZES,
    "modules depth": {"depth": 1},
    "memory without": {"without": ["train.py:20", "activations"]},
}
VARIANTS = {
    f"{name} {choice}": {option.name: choice}
    for name, analysis in ANALYSES.items()
    for option in analysis.options
    for choice in option.choices or ()
    if choice != option.default
} | _BY_HAND
