"""What Synapse and the PyTorch bridge call engines, calls and arguments."""

import re

from stepscope.knowledge.kernel_names import family_of
from stepscope.model.kinds import Family, Kind, Role

HARDWARE_EVENT = "HW event name"
RECIPE = ["recipeId", "recipe id", "Recipe ID"]
OPERATION = ["op", "Operation", "Op Type"]
ARGUMENT_KEYS = {
    "graph": RECIPE,
    "graph_name": ["recipeName", "graph name", "Recipe name"],
    "node": ["EventName"],
    "operation": OPERATION,
}
CONTROL = "control"  # units that watch or steer the engines, and do none of the model's work

_ENGINES = {
    CONTROL: r"Bus|BMON|SPMU|PSOC|SM|[PH]?MMU|ARC|Sync Manager",
    "MME": r"MME[HS]?",
    "TPC": r"TPC",
    "DMA": r"[EPK]?DMA",
    "NIC": r"NIC|STM_\d+_[RT]X\w*",
    "ROTATOR": r"ROT(ATOR)?",
    "DECODER": r"V?DEC(ODER)?",
}
# A torch trace numbers an engine's thread 1000 times its family, plus its index.
_BANDS = {0: "DMA", 1: "MME", 2: "TPC", 3: "DMA", 4: "DMA", 5: "DMA", 6: "MME", 7: "TPC", 11: "ROTATOR"}
_BANDS |= {8: CONTROL, 9: CONTROL, 10: CONTROL, 12: CONTROL, 13: "DECODER", 14: "NIC", 17: "NIC"}

_CALL_ROLES = {
    Role.COMPILATION: r"compileGraph\w*|synGraphCompile\w*",
    Role.LAUNCH: r"enqueue(WithExternalEvents\w*)?|synLaunch\w*",
    Role.WAIT: r"synchronize\w*|syn(Event|Stream|Device)Synchronize",
    Role.COMMUNICATION: r"hccl(All|Reduce|Broadcast|Send|Recv|Barrier)\w*",
    Role.PROFILER: r"profiling(Prolog|Epilog)",
    Role.COPY_CALL: r"(?i:(syn)?mem(cpy|copy|set))\w*",
    Role.ALLOCATION: r"syn(Device|Host)(Malloc|Free)",
}
# The bridge writes these bare, or as whole C++ signatures.
_BRIDGE_ROLES = {Role.GRAPH_CUT: r"\bStepMarker(Bind)?\b", Role.CPU_FALLBACK: r"(?<![A-Za-z])cpu_fallback"}


def engine_in(*names: str | None) -> str | None:
    """The engine family in the first name that has one: of a lane, a process or a hardware event."""
    words = {engine: rf"(?i)(?<![A-Za-z])({pattern})(?![A-Za-z])" for engine, pattern in _ENGINES.items()}
    return next((engine for name in names if name for engine in words if re.search(words[engine], name[:200])), None)


def engine_of_thread_number(thread: str) -> str | None:
    return _BANDS.get(int(thread) // 1000) if re.fullmatch(r"[0-9]{1,5}", thread) else None


def card_in(text: str) -> int:
    """The number of the card that it names, or -1."""
    match = re.search(r"(?:accel|\bhl)([0-9]{1,4})\b|^([0-9]{1,4})$", text)
    return int(match[1] or match[2]) if match else -1


def role_of_bridge_function(name: str) -> Role:
    return next((role for role, pattern in _BRIDGE_ROLES.items() if re.search(pattern, name[:1000])), Role.NONE)


def role_of_call(name: str) -> Role:
    roles = (role for role, pattern in _CALL_ROLES.items() if re.match(rf"({pattern})(?!\w)", name[:1000]))
    return next(roles, None) or role_of_bridge_function(name)


def is_host_call(name: str) -> bool:
    """Copies and collectives may have the same name on both sides."""
    return role_of_call(name) not in (Role.NONE, Role.COPY_CALL, Role.COMMUNICATION)


def is_bookkeeping(name: str) -> bool:
    """An engine's signal that it is done, which Intel's own tools do not count as work."""
    return "write to mem" in name.lower()


def kind_of_work(engine: str | None, name: str) -> Kind:
    if engine == CONTROL or is_bookkeeping(name):
        return Kind.OTHER
    if engine not in ("DMA", None):
        return Kind.KERNEL
    name = name.lower()
    if "memset" in name:
        return Kind.MEMSET
    is_copy = "memcpy" in name or (engine == "DMA" and "transpose" not in name)
    return Kind.COPY if is_copy else Kind.KERNEL


def family_of_work(engine: str | None, name: str) -> Family:
    """The family, by the engine first: a node's name also holds the names of the layers around it."""
    if engine == "NIC":
        return Family.COMMUNICATION
    if engine == "DMA":
        return Family.LAYOUT
    family = family_of(name)
    if engine == "MME" and re.search(r"(?<![a-z])ded[wx]", name.lower()) and "gemm" not in name.lower():
        return Family.CONVOLUTION  # Synapse's names for a convolution's gradients
    if engine == "MME":
        return family if family in (Family.CONVOLUTION, Family.ATTENTION) else Family.MATMUL
    return Family.OTHER if engine == "TPC" and family == Family.COMMUNICATION else family
