"""What sort of event a name, or a glob for one, would be. It tells whether a trace could have held that event."""

import re

from stepscope.model.kinds import Kind

_SIGNS = (
    (Kind.PYTHON, r"\.py\b|<built-in|nn\.Module"),
    (Kind.OP, r"^\*?(aten|c10d|autograd|prim|prims|torch|quantized|hpu)::"),
    (Kind.RUNTIME, r"^\*?(cuda|cu|hip|syn)[A-Z*]|(Stream|Device|Event)Synchronize"),
    (
        Kind.KERNEL,
        r"(?i)memcpy|memset|[dh]to[dh]|[nrh]ccl(?!:)|kernel|gemm|cutlass|cudnn|triton|cijk|at::native|^void ",
    ),
)


def likely_kind(pattern: str) -> Kind | None:
    """The kind of event that a name or a glob suggests, or None. `KERNEL` stands for any device work."""
    return next((kind for kind, sign in _SIGNS if re.search(sign, pattern)), None)
