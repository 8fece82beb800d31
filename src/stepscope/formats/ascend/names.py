"""What CANN, HCCL and torch_npu call things."""

import re
from enum import IntEnum

from stepscope.knowledge.kernel_names import family_of
from stepscope.model.kinds import Family, Kind, Role

TASK_PROCESSES = ("Ascend Hardware", "Task Scheduler")
COLLECTIVE_PROCESSES = ("HCCL", "Communication")
CALL_PROCESSES = ("CANN", "AscendCL")
OVERLAP_PROCESS = "Overlap Analysis"

_ENGINES = {
    "AI_CORE": r"AI_CORE|KERNEL_AICORE",
    "AI_VECTOR_CORE": r"AI_VECTOR_CORE|AIV|KERNEL_AIVEC|KERNEL_SIMT",
    "MIX_AIC": r"(KERNEL_)?MIX_AIC",
    "MIX_AIV": r"(KERNEL_)?MIX_AIV",
    "AI_CPU": r"AI_CPU|AICPU(_SQE)?|KERNEL_AICPU",
    "DSA": r"DSA(_SQE)?",
    "DVPP": r"DVPP|VPC(_SQE)?|JPEG[DE](_SQE)?",
}
_WAIT = r"(?i)(\w+_)?(event|notify)[ _](wait|record|reset)\w*|\w*wait_(event|value)\w*"
# A task that belongs to no operator is named for its type.
_CONTROL = (
    r"(?i:write[ _]value|place[ _]holder|rdma[ _]?(send|db)|reduce[ _](inline|async)|inter[ _]rank|mstx|msproftx)\w*"
    r"|SDMA|CMO|NOP|FLIP|MAINTENANCE|BARRIER|UNKNOWN|FFTS_PLUS"
    r"|(EVENT|NOTIFY|LABEL|STREAM|MODEL|PROFIL\w+|CAPTURE|MEM|FLIP|FUSION|DAVID|TASK|CCU|CMO|COND)_[A-Z\d_]+"
)
_PART_OF_COLLECTIVE = r"(?i:hcom|hccl)\w*|\w*(Aicpu|Aiv)Kernel\w*|COMMUNICATION"
_FAMILIES = (
    (Family.ELEMENTWISE, r"MemSet|\w*AtomicAddrClean|TensorMove|(Ones|Zeros)Like|RealDiv|Axpy|Addc(mul|div)|SwiGlu"),
    (Family.ELEMENTWISE, r"(Add|Mul|Div|Sub|Fill)s$|Equal|NotEqual|Greater|Less|Select|MaskedFill|Pow|Rsqrt|Square"),
    (Family.ELEMENTWISE, r"Abs$|Reciprocal|Lerp|Logical|Swish|Cos$|Sin$|Maximum|Minimum|Tri[lu]$|Range$"),
    (Family.LAYOUT, r"TransData|BroadcastTo|AsStrided|(Strided)?Slice|Tile|Pack$|Split|ViewCopy|Pad"),
    (Family.OPTIMIZER, r"Foreach|Apply(Adam|Momentum)"),
    (Family.RANDOM, r"DSA|DropOut|Stateless"),
    (Family.ATTENTION, r"\w*Attention"),
    (Family.MATMUL, r"\w*Mat[Mm]ul"),
    (Family.REDUCTION, r"Arg(Max|Min)|LpNorm"),
    (Family.INDEXING, r"Moe\w*(Routing|Permute|Unpermute)|ReshapeAndCache"),
)
_CALL_ROLES = (
    (Role.WAIT, r"(aclrt|rt)?(Synchronize(Stream|Device|Event)\w*|(Stream|Device|Event)Synchronize\w*)"),
    # This copy blocks, and leaves no task on the device.
    (Role.WAIT, r"aclrtMemcpy(2d)?"),
    (Role.STREAM_WAIT, r"aclrtStreamWaitEvent|wait_event"),
    (Role.ALLOCATION, r"aclrt(Malloc|Free|MapMem|UnmapMem)\w*|aclMallocMemInner"),
)


class Task(IntEnum):
    OPERATOR = 0
    PART_OF_COLLECTIVE = 1
    CONTROL = 2
    WAIT = 3
    COPY = 4
    MEMSET = 5


KIND_OF_TASK = (Kind.KERNEL, Kind.OTHER, Kind.OTHER, Kind.SYNC, Kind.COPY, Kind.MEMSET)


def engine_of(task_type: str) -> str | None:
    return next((engine for engine, pattern in _ENGINES.items() if re.fullmatch(pattern, task_type)), None)


def task_of(name: str, task_type: str) -> Task:
    name, task_type = name[:300], task_type[:100]
    if re.fullmatch(r"MEMCPY\w*|(PCIE_DMA|SDMA)_SQE", name):
        return Task.COPY
    if re.fullmatch(r"MEMSET\w*", name):
        return Task.MEMSET
    if re.fullmatch(_PART_OF_COLLECTIVE, name) or re.fullmatch(_PART_OF_COLLECTIVE, task_type):
        return Task.PART_OF_COLLECTIVE
    if engine_of(task_type):
        return Task.OPERATOR
    if re.fullmatch(_WAIT, name) or re.fullmatch(_WAIT, task_type):
        return Task.WAIT
    is_control = not task_type or re.fullmatch(_CONTROL, name) or re.fullmatch(_CONTROL, task_type)
    return Task.CONTROL if is_control else Task.OPERATOR


def operator_type(kernel: str) -> str:
    """`aclnnMm_CastAiCore_Cast` is a Cast that `aclnnMm` needed, and `trans_TransData_7` a TransData."""
    kernel = kernel[-300:].rpartition("/")[2]
    if kernel.endswith("_MemSet") or (kernel.startswith("aclnn") and kernel.count("_") >= 2):
        return kernel.rpartition("_")[2]
    generated = re.fullmatch(r"trans_([A-Za-z]+)_\d+|([A-Za-z\d]*[A-UW-Za-z])\d+", kernel)
    return generated[1] or generated[2] if generated else kernel


def family_of_kernel(kernel: str) -> Family:
    """A kernel's family, or OTHER if unknown. As in CANN, a collective fused with arithmetic is compute."""
    word = operator_type(kernel)
    if family := next((family for family, pattern in _FAMILIES if re.match(pattern, word)), None):
        return family
    family = family_of(word)
    if family == Family.OTHER:
        family = family_of(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", word))
    return Family.OTHER if family == Family.COMMUNICATION else family


def role_of_call(name: str) -> Role:
    name = name[:300].rpartition("@")[2]
    return next((role for role, pattern in _CALL_ROLES if re.fullmatch(pattern, name)), Role.NONE)


def is_wrapper(operator: str) -> bool:
    return re.match(r"aclnn|acl_memcpy|Hccl[A-Z]|(wait|record)_event$", operator) is not None


def is_bookkeeping(call: str) -> bool:
    """Whether a call, or an entry of the task queue, is one that computes nothing."""
    return re.search(r"(?i)event|memcpy|memset|notify|mstx", call[:300]) is not None


def is_copy(call: str) -> bool:
    return re.search(r"(?i)memcpy|InplaceCopy", call[:300]) is not None


def is_compiler(call: str) -> bool:
    return call.rpartition("@")[2] in ("opCompile", "aclopCompile")


def direction_in(text: str) -> str | None:
    """`HtoD` for `acl_memcpy_host_to_device`, and `DtoH` for `device to host`."""
    found = re.search(r"(host|device)[ _]to[ _](host|device)", text[:300])
    return f"{found[1][0].upper()}to{found[2][0].upper()}" if found else None


def collective_in(name: str) -> tuple[str, str | None, int | None]:
    """`hcom_allReduce__586_2_1` has a type, the end of its group's hash, and its number since the recording began."""
    parts = re.fullmatch(r"(.+?)_(\d{1,3})_(\d{1,9})(_\d+)?", name[:300], re.DOTALL)
    return (parts[1], parts[2], int(parts[3])) if parts else (name, None, None)
