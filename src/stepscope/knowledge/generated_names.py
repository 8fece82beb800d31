"""Names that compilers make up, without the parts that change from one build to the next."""

import re

import numpy as np

from stepscope.knowledge.rule_search import MANY_NAMES, first_found
from stepscope.model.arrays import Ids, present
from stepscope.model.texts import Texts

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
        (  # a hash, which a list of types such as bf16bf16 is not
            r"(?<![0-9A-Za-z])(?!(?:b?f(?:16|32|64))++(?![0-9a-f]))"
            r"(?:0x)?(?=[0-9a-f]*\d)(?=[0-9a-f]*[a-f])[0-9a-f]{8,}(?![0-9A-Za-z])",
            "*",
        ),
    )
]
# What each rule needs in order to match. Looking for these is several times as quick as trying the rules.
_SIGNS = (
    "triton_|cpp_",
    "fusion|^(?:all|reduce|collective|copy|custom|wrapped)",
    r"\.\d",
    "fusedTPCNode|fused_kernel|nvfuser_|CudaCodeGen",
    "hcom_",
    "Compiled",
    "lambda",
    " at 0x",
    "[0-9a-f]{8}",
)
_ANY_SIGN = re.compile("|".join(_SIGNS))
_LONGEST = 4000


def stable_name(name: str) -> str:
    return _from_rule(0, name) if len(name) <= _LONGEST and _ANY_SIGN.search(name) else name


def stable_names(names: Texts, used: Ids) -> tuple[Texts, Ids]:
    """`stable_name` of the `used` names, whose ids ascend: a pool, and the place of each in it."""
    first = names.classify_together(used, _first_rules)
    first[(first == len(_RULES) - 1) & (np.diff(names.offsets)[used] > _LONGEST)] = 0  # so that it is not blanked
    kept, place = first == len(_RULES), np.empty(len(used), np.int64)
    place[kept] = np.arange(np.count_nonzero(kept))
    pool, stable = names.only(used[kept]), list[str]()
    for rule in present(first[~kept], len(_RULES)).tolist():
        rows = np.flatnonzero(first == rule)
        texts = names.only(used[rows])
        texts = texts.with_hashes_blanked() if rule == len(_RULES) - 1 else texts  # which that rule drops anyway
        unlike = present(alike := texts.first_equal(np.arange(len(rows))), len(rows))
        place[rows] = len(pool) + len(stable) + np.searchsorted(unlike, alike)
        stable += [_from_rule(rule, name) if len(name) <= _LONGEST else name for name in texts.take(unlike)]
    return pool.plus(stable), place


def _first_rules(names: list[str]) -> list[int]:
    """Per name, the first rule whose sign it shows, or else the number of rules."""
    if len(names) >= MANY_NAMES:
        return [*first_found(_SIGNS, names).tolist()]
    return [
        next(rule for rule, sign in enumerate(_SIGNS) if re.search(sign, name))
        if _ANY_SIGN.search(name)
        else len(_RULES)
        for name in names
    ]


def _from_rule(first: int, name: str) -> str:
    for pattern, replacement in _RULES[first:]:
        name = pattern.sub(replacement, name)
    return name
