"""Names that compilers make up, without the parts that change from one build to the next."""

import re

# A run of digits inside a repeated group is taken whole (`++`), or every way of splitting it would be tried.
_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # Inductor numbers kernels in order of compilation; old Triton appends each argument's specialisation.
        (r"\b((?:triton|cpp)_\w*?)_?(?:_\d+)?(?:_(?:\d++[cde]*+)+)?\b", r"\1"),
        (
            r"(fusion\w*?|^(?:all|reduce|collective|copy|custom|wrapped)[\w-]*?)(?:(?:[._]\d+|\.clone|\.remat\d*)+)$",
            r"\1",
        ),
        (r"^([A-Za-z][\w-]*?)(?:\.\d+)+$", r"\1"),  # any other XLA instruction
        (r"(fusedTPCNode|fused_kernel|nvfuser_\w*?|CudaCodeGen::kernel)(?:_?[a-z]?\d++)+\b", r"\1"),
        (r"^(hcom_[A-Za-z]+)[_\d]+$", r"\1"),
        (r"(Call CompiledFxGraph|Torch-Compiled Region|CompiledFunction(?:Backward)?)\b:? ?[\w/]*", r"\1"),
        (r"(\{lambda\([^{}]{0,200}\))#\d+\}", r"\1}"),
        (r" at 0x[0-9a-f]+", ""),
        (r"(?<![0-9A-Za-z])(?:0x)?(?=[0-9a-f]*\d)(?=[0-9a-f]*[a-f])[0-9a-f]{8,}(?![0-9A-Za-z])", "*"),  # a hash
    )
]
# Every rule needs one of these. One search is several times as quick as trying them all.
_SIGNS = re.compile(
    r"triton_|cpp_|fus|^(?:all|reduce|collective|copy|custom|wrapped)|\.\d|CudaCodeGen|hcom_|Compiled|lambda| at 0x"
    r"|[0-9a-f]{8}"
)
_LONGEST = 4000


def stable_name(name: str) -> str:
    if len(name) <= _LONGEST and _SIGNS.search(name):
        for pattern, replacement in _RULES:
            name = pattern.sub(replacement, name)
    return name
