"""The tables of `memory`."""

from dataclasses import replace

from stepscope.model.answer import TRACE_ID, ColumnSpecs, Schema, Unit
from stepscope.model.message import term

NO_OPERATOR, NO_MODULE, BEFORE_CAPTURE = term("(no operator)"), term("(no module)"), term("(before capture)")

_OWNER: ColumnSpecs = {"trace_id": TRACE_ID, "device_id": ("id", "The device; unknown for the host.")}
_ALLOCATED: tuple[Unit, str] = ("bytes", "What the allocator counted as in use then.")
_RESERVED: tuple[Unit, str] = ("bytes", "What the allocator held from the system then, in use or not.")

PEAKS = Schema.of(
    "peaks",
    "The moment when most memory was in use, for each device and the host.",
    **_OWNER,
    allocated_bytes=_ALLOCATED,
    reserved_bytes=_RESERVED,
    max_reserved_bytes=("bytes", "The most that it ever held."),
    capacity_bytes=("bytes", "The device's memory."),
    captured_bytes=("bytes", "What was alive then, of the allocations in the trace; unknown without addresses."),
    before_capture_bytes=("bytes", "The rest of what was in use; unknown where the allocator does not count it."),
    change_bytes=("bytes", "How much more was in use than when the capture began."),
    time_ns=("ns", "When it was, from the trace's origin."),
    step=("id", "The step that it was in."),
    phase=("text", "The phase that it was in."),
    module=("text", "The path of the module that reached it."),
    operator=("text", "The operator that reached it."),
    line=("text", "In a snapshot, the line that reached it."),
).shown_as("Peak memory", instant="time_ns")
AT_PEAK = Schema.of(
    "at_peak",
    "What was alive at the peak, split several times over, largest first.",
    **_OWNER,
    by=(
        "text",
        "The split that this row is part of: `phase`, `module` or `operator`; in a snapshot `line`, `category`, and "
        "where they add something `library line`, `operator` and `variable`.",
    ),
    name=("text", f"What made the allocations; `{BEFORE_CAPTURE}` for those that the trace does not hold."),
    allocations=("count", "How many of them were alive."),
    size_bytes=("bytes", "Their size."),
    share=("share", "Its part of all that is known to have been alive."),
).shown_as("Alive at the peak")
GROWTH = Schema.of(
    "growth",
    "Memory in each step.",
    **_OWNER,
    step=("id", "The step's number."),
    allocations=("count", "How many allocations it made."),
    growth_bytes=("bytes", "What it allocated less what it freed."),
    peak_bytes=("bytes", "The most that was in use at any of its records."),
    allocated_bytes=("bytes", "What was in use after its last record."),
    reserved_bytes=("bytes", "What the allocator held then."),
).shown_as("Memory by step")
OPERATORS = Schema.of(
    "operators",
    "Allocations and frees by the operator that made them, most allocated first.",
    **_OWNER,
    name=("text", "The innermost operator, passing over those that only make or move a tensor."),
    allocations=("count", "How many allocations it made."),
    allocated_bytes=("bytes", "Their summed size."),
    frees=("count", "How many frees happened in it, whoever had allocated the memory."),
    freed_bytes=("bytes", "Their summed size."),
    net_bytes=("bytes", "Allocated less freed. Others free its results, so this can far exceed the peak."),
    reserved_bytes=("bytes", "What the allocator took from the system meanwhile, less what it gave back, if recorded."),
    mean_lifetime_ns=("ns", "How long its allocations lived, of those that were freed in the trace."),
    max_held_bytes=("bytes", "The most that its allocations held at one time; unknown without addresses."),
).shown_as("By operator", names_events=True, hidden=("net_bytes",), hidden_on_pages=("net_bytes",))
LIFETIMES = Schema.of(
    "lifetimes",
    "Single allocations, largest first.",
    **_OWNER,
    size_bytes=("bytes", "Its size."),
    start_ns=("ns", "When it was allocated; unknown if before the capture."),
    end_ns=("ns", "When it was freed; unknown if the trace does not show it."),
    lifetime_ns=("ns", "The time between the two."),
    phase=("text", "The phase that allocated it."),
    module=("text", "The path of the module that allocated it."),
    operator=("text", "The operator that allocated it."),
    frame=("text", "The innermost Python frame then; in a snapshot, the user's line."),
    freed_by=("text", "The operator in which it was freed."),
    address=("text", "Its address, in hexadecimal."),
    is_reservation=("flag", "True for a block that the allocator itself took from the system."),
).shown_as("Largest allocations")
STALLS = Schema.of(
    "stalls",
    "Calls that take memory from the device's driver or give it back, which the host waits for.",
    trace_id=TRACE_ID,
    name=("text", "The runtime call."),
    calls=("count", "How many times it was made."),
    total_ns=("ns", "The sum of its durations."),
    max_ns=("ns", "The longest."),
).shown_as("Calls to the driver's allocator", names_events=True)
CURVE = Schema.of(
    "curve",
    "Memory after each allocation and free.",
    **_OWNER,
    time_ns=("ns", "The time, from the trace's origin."),
    allocated_bytes=_ALLOCATED,
    reserved_bytes=_RESERVED,
    change_bytes=("bytes", "Allocated less freed since the capture began."),
).shown_as("Memory over time")
FAILURE = Schema.of(
    "failure",
    "The last allocation that failed in a snapshot, and the state of memory at that moment.",
    **_OWNER,
    cause=("text", "`out-of-memory` or `fragmentation`."),
    requested_bytes=("bytes", "What was asked for."),
    allocated_bytes=_ALLOCATED,
    reserved_bytes=_RESERVED,
    device_free_bytes=("bytes", "What the driver had left."),
    largest_gap_bytes=("bytes", "The largest unused block that this request's stream and pool could take."),
    out_of_reach_bytes=("bytes", "What was reserved and unused for other streams and private pools."),
    time_ns=("ns", "When it was, from the first event."),
    line=("text", "The line that asked."),
    failures=("count", "How many allocations failed in the whole history."),
).shown_as("The failed allocation")
AT_FAILURE = replace(
    AT_PEAK,
    name="at_failure",
    description="What was alive at that failure, split as at the peak.",
    title="Alive at the failure",
)
PINNING = Schema.of(
    "pinning",
    "The blocks that kept partly unused segments from being released at that failure; at most 1,000.",
    **_OWNER,
    line=("text", "The line that allocated it."),
    size_bytes=("bytes", "Its size."),
    pinned_bytes=("bytes", "Its even share of the unused bytes of its segment."),
    segment_bytes=("bytes", "That segment's size."),
    address=("text", "Its address, in hexadecimal."),
).shown_as("Blocks that pin segments")
SIMULATION = Schema.of(
    "simulation",
    "A snapshot's requests, replayed on a model of the allocator up to the failure or the end. All of it is modelled.",
    **_OWNER,
    setting=("text", "What is set in `PYTORCH_CUDA_ALLOC_CONF`; unknown for the settings as recorded."),
    max_reserved_bytes=("bytes", "The most that is reserved; unknown if that depends on the time before the history."),
    fits=(
        "flag",
        "Whether every request fits, the failed one too; unknown without one, or if the history cannot tell.",
    ),
    recovered_low_bytes=("bytes", "How much less is reserved at the failure, if earlier blocks keep their places."),
    recovered_high_bytes=("bytes", "The same, if they are packed anew. The two are equal for a whole history."),
    allocations=("count", "How many allocations were replayed."),
    reproduced=(
        "count",
        "As recorded: how many of them got their recorded address, which shows how far to trust this.",
    ),
).shown_as("Simulated allocator")
WITHOUT = Schema.of(
    "without",
    "A snapshot's peak without the allocations that `--without` names, and with all else unchanged.",
    **_OWNER,
    allocations=("count", "How many allocations are left out."),
    peak_bytes=("bytes", "The recorded peak."),
    predicted_peak_bytes=("bytes", "The peak without them, which may be at another time; unknown if there are none."),
    predicted_low_bytes=("bytes", "The same, if the blocks whose stack is unknown were theirs too."),
    predicted_reserved_bytes=("bytes", "The most that would be reserved, by the model of the allocator."),
    fits=("flag", "Whether a failed allocation would fit; unknown without one, or if the history cannot tell."),
).shown_as("Without those allocations")
OF_TRACES = (PEAKS, AT_PEAK, GROWTH, OPERATORS, LIFETIMES, CURVE, STALLS)
OF_SNAPSHOTS = (FAILURE, AT_FAILURE, PINNING, SIMULATION, WITHOUT)
ALL = (*OF_TRACES, *OF_SNAPSHOTS)
