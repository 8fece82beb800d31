"""The SQL tables of what `derive` works out from events. Each joins to `events` by `trace_id` and `event_id`.

To add one, write its schema and a function that gives its columns, and list both in DERIVED.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from stepscope.analyses.comms import compute as comms
from stepscope.derive.arrivals import Arrivals
from stepscope.derive.costs import Uncosted, costs_of
from stepscope.derive.dimensions import dimensions_of
from stepscope.derive.iterations import iterations_of
from stepscope.derive.launches import streams_of
from stepscope.derive.layers import layers_of
from stepscope.derive.modules import find_modules
from stepscope.derive.pairing import Evidence
from stepscope.derive.phases import find_phases, host_windows
from stepscope.derive.recomputation import recomputed_flops
from stepscope.derive.stages import Pass, stages_of
from stepscope.derive.traffic import traffic_of
from stepscope.derive.waits.account import waits_of
from stepscope.derive.waits.table import Certainty, Waits, Why
from stepscope.knowledge.dimensions import Dimension
from stepscope.knowledge.operator_costs import family_of_kind
from stepscope.knowledge.serving_marks import MODES
from stepscope.model.answer import TRACE_ID, Schema
from stepscope.model.arrays import UNKNOWN, Array, Ids, Integers, Mask, follow
from stepscope.model.arrow import from_numbers, from_texts
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import FIRST_WORK_KIND, Block, Operation, Phase
from stepscope.model.subject import Subject
from stepscope.model.texts import Texts
from stepscope.model.trace import Trace

Columns = dict[str, pa.Array]  # of one trace, without `trace_id`

# In the order of `Why` and `Certainty`. Queries rely on these spellings.
WAIT_KINDS = ("sync", "upload", "full-queue", "poll", "thread", "spin", "collective", "message")
CERTAINTIES = (None, "possible", "likely", "certain")

COLLECTIVES = Schema.of(
    "collectives",
    "Collectives, sends and receives: one row for each rank's part in one, matched among the chosen traces.",
    trace_id=TRACE_ID,
    event_id=("id", "Its kernel or, where the host does the transfer, its host event."),
    match_id=("id", "Shared by all ranks' rows for one collective; unknown if no other rank's was found."),
    step=("id", "The step that issued it."),
    process_group=("text", "The process group's name, then its ranks; a question mark follows ranks that are assumed."),
    group_size=("count", "The number of ranks in the group."),
    dimension=("text", "`dp`, `fsdp`, `tp`, `pp`, `ep`, `cp` or `unknown`."),
    operation=("text", "One of " + ", ".join(f"`{each.label}`" for each in Operation if each) + "."),
    size_bytes=("bytes", "This rank's message, as nccl-tests counts it."),
    sequence=("id", "The sequence number or identifier that the trace gives it."),
    start_ns=("ns", "Its start; for a send or receive on the host, when the program began to wait for it."),
    duration_ns=("ns", "Its length from there: `wait_ns` + `transfer_ns`, if it is matched."),
    wait_ns=("ns", "Time beyond the shortest duration among the ranks; unknown if nothing was matched."),
    transfer_ns=("ns", "Its shortest duration among the ranks; an upper bound if any is absent."),
    exposed_ns=("ns", "The part of it with no computation beside it."),
    is_last=("flag", "True if this rank came last, and so kept the others waiting; false for all in a tie."),
    missing_ranks=("count", "The number of its other ranks, any of which may have been later still."),
    matched_by=("text", "The least sure evidence used: `sequence`, `order` or `time`."),
)
WAITS = Schema.of(
    "waits",
    "When the threads that drive the step waited for a device or for other ranks.",
    trace_id=TRACE_ID,
    event_id=("id", "The call that waited or, for a wait that leaves no event, an event beside it on its thread."),
    work_id=("id", "The device work or collective that it waited for; of several, the last to end."),
    step=("id", "The step that the host was in when it began."),
    kind=("text", "One of " + ", ".join(f"`{kind}`" for kind in WAIT_KINDS) + ". The last two are for other ranks."),
    certainty=("text", "`certain`, `likely` or `possible`. Other answers count a possible wait as work."),
    start_ns=("ns", "Its start, from the trace's origin."),
    duration_ns=("ns", "Its length."),
    blocked_ns=("ns", "The part with no other such thread at work, counted once where waits overlap; 0 if possible."),
)
PHASES = Schema.of(
    "phases",
    "The phase of each host event, and of the device work that it launched.",
    trace_id=TRACE_ID,
    event_id=("id", "The event. Device work has no row where nothing ties it to single operators."),
    phase=("text", "`data-loading`, `forward`, `backward`, `optimizer`, `evaluation`, `checkpoint` or `other`."),
)
MODULES = Schema.of(
    "modules",
    "The innermost module that each event works for. An event outside all modules has no row.",
    trace_id=TRACE_ID,
    event_id=("id", "The event. Device work has no row where nothing ties it to single operators."),
    module=("text", "The module's class, numbered by instance where the producer tells instances apart."),
    module_path=("text", "The names from the outermost module down to this one, joined by `/`."),
    is_call=("flag", "True if the event is the call of the module itself."),
    is_backward=("flag", "True if it differentiates or recomputes the module's operators."),
    host_self_ns=("ns", "For a call or a backward operator, its length outside the others within it."),
)
LAYERS = Schema.of(
    "layers",
    "The layer and the block that device work belongs to; in a trace with none, each outermost operator.",
    trace_id=TRACE_ID,
    event_id=("id", "The event. A trace that shows no layered model has no rows."),
    layer=("id", "From 0, in the order of the forward pass; unknown outside the model's layers."),
    block=("text", "As in `stepscope layers`."),
)
ITERATIONS = Schema.of(
    "iterations",
    "A language model's iterations. Per request, q is the tokens scheduled and k the KV length with them.",
    trace_id=TRACE_ID,
    event_id=("id", "Its mark, or else its first event."),
    step=("id", "The step that it began in."),
    start_ns=("ns", "The end of the iteration before, or its own start."),
    duration_ns=("ns", "To the end of the device work that it launched, or to the next iteration if that is later."),
    mode=("text", "`prefill`, `decode` or `mixed`; unknown if the trace does not say."),
    requests=("count", "The requests in its batch."),
    tokens=("count", "The tokens that it fed to the model."),
    context_requests=("count", "The requests that had no output yet."),
    context_sq=("count", "The sum of q over those requests."),
    context_sk=("count", "The sum of k over those requests."),
    context_sqsq=("count", "The sum of q times q over those requests."),
    context_sqsk=("count", "The sum of q times k over those requests."),
    generation_requests=("count", "The requests that already had output."),
    generation_sq=("count", "The sum of q over those requests."),
    generation_sk=("count", "The sum of k over those requests."),
    generation_sqsq=("count", "The sum of q times q over those requests."),
    generation_sqsk=("count", "The sum of q times k over those requests."),
)
STAGE_PASSES = Schema.of(
    "stage_passes",
    "Each forward and backward pass of one microbatch through one stage of a pipeline.",
    trace_id=TRACE_ID,
    event_id=("id", "Its mark, or else its first operator or launch."),
    step=("id", "The step that issued it."),
    stage=("id", "Counted over the whole model; a rank of an interleaved schedule has several."),
    microbatch=("id", "The microbatch, from 0."),
    direction=("text", "`forward`, `backward`, or `weight` for weights' gradients that are computed apart."),
    start_ns=("ns", "That of the device work which it launched; without a device, the host's."),
    duration_ns=("ns", "To the end of that work."),
    busy_ns=("ns", "That work, without communication or waits for other ranks."),
)

COSTS = Schema.of(
    "costs",
    "The FLOPs and bytes of each call, then the work that has none. No row is inside another, so they add up.",
    trace_id=TRACE_ID,
    event_id=("id", "The operator; for a call in a graph, its first kernel; or the work that has no cost."),
    operator=("text", "The operator."),
    family=("text", "The kind of work, such as `matmul`, `attention`, `moe` or `normalisation`."),
    shapes=("json", "Its inputs' shapes."),
    dtype=("text", "The type of its operands."),
    time_ns=("ns", "The summed duration of its device work; on a CPU-only trace, of its calls."),
    flops=("count", "Floating-point operations in one call; a multiply-add is two."),
    recomputed_flops=("count", "Those that activation checkpointing ran a second time."),
    moved_bytes=("bytes", "The least memory traffic of one call: each input read, and each output written, once."),
    is_estimate=("flag", "True if its counts rest on an assumption about what was not recorded."),
    why_no_rate=("text", "Why it has no FLOPs or bytes, such as `no-rule` or `needs-values`."),
)


def _known(column: Integers, is_known: Mask | bool = True) -> pa.Array:
    return from_numbers(column.astype(np.int64), ~((column >= 0) & is_known))


def _picked(choices: Iterable[str | None], codes: Array) -> pa.Array:
    """`choices[code]` for each code, unknown where the code is negative or the choice is None."""
    texts = list(choices)
    unknown = follow(np.array([text is None for text in texts], bool), codes, True)
    indices = from_numbers(codes.astype(np.int32), unknown)
    return pa.DictionaryArray.from_arrays(indices, from_texts(Texts.of(text or "" for text in texts)))


def _where(is_chosen: Mask, columns: Columns) -> Columns:
    if is_chosen.all():
        return columns
    return {name: column.filter(from_numbers(is_chosen)) for name, column in columns.items()}


def _collectives(subjects: Sequence[Subject]) -> Iterator[Columns]:
    """Each trace's columns. Collectives are matched only among the traces of one recording."""
    recordings = defaultdict(list)
    for subject in subjects:
        recordings[subject.identity.run, subject.identity.span].append(subject)
    columns, matches = {}, 0
    for members in recordings.values():
        workers = [comms.per_trace(subject)[0] for subject in members]
        arrivals = Arrivals([worker.collectives for worker in workers])
        every_row = arrivals.by_trace(np.arange(len(arrivals.trace)))
        for subject, worker, own, rows in zip(members, workers, arrivals.traces, every_row, strict=True):
            served = dimensions_of(own, traffic_of(subject.trace, own)).dimension
            match, is_matched = arrivals.match[rows], arrivals.is_matched[rows]
            every = {
                "event_id": _known(own.event),
                "match_id": _known(match + matches, is_matched),
                "step": _known(own.step),
                "process_group": _picked((group.label for group in own.groups), own.group),
                "group_size": _known(arrivals.group_size[rows]),
                "dimension": _picked((each.label for each in Dimension), served),
                "operation": _picked((each.label for each in Operation), own.operation),
                "size_bytes": _known(own.size),
                "sequence": _known(own.sequence),
                "start_ns": from_numbers(own.start),
                "duration_ns": _known(own.duration),
                "wait_ns": _known(arrivals.wait[rows], is_matched),
                "transfer_ns": _known(arrivals.transfer[rows], is_matched),
                "exposed_ns": _known(worker.exposed),
                "is_last": from_numbers(arrivals.is_last[rows], ~is_matched),
                "missing_ranks": _known(follow(arrivals.missing, match)),
                "matched_by": _picked((each.label for each in Evidence), follow(arrivals.matched.evidence, match, 0)),
            }
            columns[worker.trace_id] = _where(worker.chosen, every)
        matches += len(arrivals.matched)
    return (columns[subject.trace_id] for subject in subjects)


def _waits(subject: Subject) -> Columns:
    trace, found = subject.trace, waits_of(subject.trace)
    waits = found.rows.take(found.rows.end > found.rows.begin)  # the others only tell the replay what could block
    waits = waits.take(np.argsort(waits.begin, kind="stable"))
    blocked = np.zeros(len(waits), np.int64)
    for is_alike, stopped in (
        (waits.why < Why.COLLECTIVE, found.for_device),
        (waits.why >= Why.COLLECTIVE, found.for_peers),
    ):
        is_counted = is_alike & (waits.certainty >= Certainty.LIKELY)
        blocked[is_counted] = _shares_of(stopped, waits.take(is_counted))
    first, last = host_windows(trace)
    step = np.searchsorted(first, waits.begin, "right") - 1
    step[waits.begin >= follow(last, step, UNKNOWN)] = -1
    every = {
        "event_id": _known(waits.event),
        "work_id": _known(_awaited_work(trace, waits)),
        "step": _known(follow(trace.steps.number, step)),
        "kind": _picked(WAIT_KINDS, waits.why),
        "certainty": _picked(CERTAINTIES, waits.certainty),
        "start_ns": from_numbers(waits.begin),
        "duration_ns": _known(waits.end - waits.begin),
        "blocked_ns": _known(blocked),
    }
    return _where(follow(subject.chosen_steps, step, subject.step_ranges is None), every)


def _shares_of(stopped: Intervals, waits: Waits) -> Integers:
    """Splits the time among waits that are in order of start. Each instant goes to the first that holds it."""
    taken_until = np.append([UNKNOWN], np.maximum.accumulate(waits.end))[:-1]
    return stopped.within(np.clip(taken_until, waits.begin, waits.end), waits.end)


def _awaited_work(trace: Trace, waits: Waits) -> Ids:
    """The work that each wait was for. Where none is named: the candidate that ended last, on any stream."""
    work, latest = waits.work.copy(), np.full(len(waits), UNKNOWN)
    for stream in streams_of(trace):
        place = stream.last_done(waits.issued_by, waits.done_by)
        done = follow(stream.done, place, UNKNOWN)
        is_later = (waits.work < 0) & (done > latest)
        work[is_later], latest[is_later] = stream.event[place[is_later]], done[is_later]
    return work


def _attributable(subject: Subject) -> Integers:
    """The chosen steps' host events, and their device work if it is tied to single launches."""
    trace, events = subject.trace, subject.trace.events
    is_tied = (events.kind >= int(FIRST_WORK_KIND)) & (trace.capture.launch_evidence == "id")
    return subject.chosen(np.flatnonzero((trace.track_device < 0)[events.track] | is_tied))


def _phases(subject: Subject) -> Columns:
    rows = _attributable(subject)
    phase = find_phases(subject.trace).of_event[rows]
    return {"event_id": _known(rows), "phase": _picked((each.label for each in Phase), phase)}


def _modules(subject: Subject) -> Columns:
    modules, rows = find_modules(subject.trace), _attributable(subject)
    rows = rows[modules.of_event[rows] >= 0]
    self_time = np.full(len(subject.trace.events), -1)
    self_time[modules.holders] = modules.self_time
    return {
        "event_id": _known(rows),
        "module": _picked(modules.names, modules.of_event[rows]),
        "module_path": _picked(modules.paths, modules.of_event[rows]),
        "is_call": from_numbers(np.isin(rows, modules.calls)),
        "is_backward": from_numbers(modules.is_backward[rows]),
        "host_self_ns": _known(self_time[rows]),
    }


def _layers(subject: Subject) -> Columns:
    found = layers_of(subject)
    rows = subject.chosen(np.sort(found.rows) if found.depth else found.rows[:0])
    block = _picked((each.label for each in Block), found.block[rows])
    return {"event_id": _known(rows), "layer": _known(found.layer[rows]), "block": block}


def _costs(subject: Subject) -> Columns:
    events, costs = subject.trace.events, costs_of(subject)
    lacking = np.flatnonzero(costs.work_reason)
    others = np.append(events.work[lacking], costs.refused[0])
    cost = np.append(costs.cost, np.full(len(others), -1))
    reason = np.concatenate([np.zeros(len(costs), np.uint8), costs.work_reason[lacking], costs.refused[1]])

    def counts(values: Iterable[int | None]) -> pa.Array:
        return _known(follow(np.array([value or -1 for value in values], np.int64), cost))

    event, repeated = np.append(costs.event, others), recomputed_flops(subject.trace, costs)
    columns = {
        "event_id": _known(event),
        "operator": _picked((each.name for each in costs.distinct), cost),
        "family": _picked((family_of_kind(each.kind) for each in costs.distinct), cost),
        "shapes": _picked((each.shapes for each in costs.distinct), cost),
        "dtype": _picked((each.dtype for each in costs.distinct), cost),
        "time_ns": _known(np.append(costs.time, events.duration[others])),
        "flops": counts(each.flops or each.vector_flops for each in costs.distinct),
        "recomputed_flops": _known(np.append(repeated.clip(0, 2**62), np.full(len(others), -1))),
        "moved_bytes": counts(each.moved_bytes for each in costs.distinct),
        "is_estimate": from_numbers(follow(np.array([each.is_estimate for each in costs.distinct], bool), cost, False)),
        "why_no_rate": _picked((each.label for each in Uncosted), reason),
    }
    return _where(np.isin(event, subject.chosen(event)), columns)


def _iterations(subject: Subject) -> Columns:
    found = iterations_of(subject.trace)
    names = [column.name for column in ITERATIONS.columns[6:]]
    counts = [(batch.requests, batch.tokens, *batch.context, *batch.generation) for batch in found.batches]
    known = [[-1 if count is None or count >= 2**63 else count for count in row] for row in counts]
    modes = np.array([MODES.index(batch.mode) if batch.mode else -1 for batch in found.batches], np.int64)
    columns = {
        "event_id": _known(found.event),
        "step": _known(subject.trace.steps.number[found.step]),
        "start_ns": from_numbers(found.start.astype(np.int64)),
        "duration_ns": _known(found.end - found.start),
        "mode": _picked(MODES, modes),
        **dict(zip(names, map(_known, np.array(known, np.int64).reshape(-1, len(names)).T), strict=True)),
    }
    return _where(subject.chosen_steps[found.step], columns)


def _stage_passes(subject: Subject) -> Columns:
    found = stages_of(subject.trace)
    columns = {
        "event_id": _known(found.event),
        "step": _known(follow(subject.trace.steps.number, found.step)),
        "stage": _known(found.stage),
        "microbatch": _known(found.microbatch),
        "direction": _picked((each.label for each in Pass), found.direction),
        "start_ns": from_numbers(found.start.astype(np.int64)),
        "duration_ns": _known(found.end - found.start),
        "busy_ns": _known(found.busy),
    }
    return _where(follow(subject.chosen_steps, found.step, subject.step_ranges is None), columns)


# Each function takes the chosen traces, and gives the columns of one after another.
DERIVED: dict[Schema, Callable[[Sequence[Subject]], Iterator[Columns]]] = {
    COLLECTIVES: _collectives,
    WAITS: partial(map, _waits),
    PHASES: partial(map, _phases),
    MODULES: partial(map, _modules),
    LAYERS: partial(map, _layers),
    COSTS: partial(map, _costs),
    ITERATIONS: partial(map, _iterations),
    STAGE_PASSES: partial(map, _stage_passes),
}
