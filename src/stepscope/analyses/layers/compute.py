"""Time by layer and by block of a layered model."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from stepscope.analyses.layers.outliers import OUTLIERS, outliers_of
from stepscope.analyses.merging import largest_first, shares, summed, totalled
from stepscope.derive.layers import Layers, layers_of
from stepscope.knowledge.layer_names import Cue, cue_of
from stepscope.model.answer import TRACE_ID, Answer, ColumnSpecs, Row, Schema, Table
from stepscope.model.arrays import group_numbers, listed, sum_by
from stepscope.model.kinds import Block
from stepscope.model.message import say, term
from stepscope.model.subject import Subject
from stepscope.model.units import number_ranges

_BLOCK: ColumnSpecs = {"block": ("text", "One of " + ", ".join(f"`{each.label}`" for each in Block) + ".")}
_TIMES: ColumnSpecs = {
    "device_ns": ("ns", "The summed duration of its device work, forward and backward."),
    "host_ns": ("ns", "In a trace with no device work, the summed duration of its outermost operators."),
}
LAYERS = Schema.of(
    "layers",
    "Each block of each layer. The rows add up to all device time.",
    layer=("id", "From 0, in the order of the forward pass; unknown outside the model's layers."),
    **_BLOCK,
    calls=("count", "How many kernels, copies and memsets; or with no device, operators."),
    **_TIMES,
).shown_as("Blocks of each layer")
BLOCKS = Schema.of(
    "blocks",
    "Each block over all layers, largest first. A block includes its projections.",
    **_BLOCK,
    **_TIMES,
    share=("share", "Its part of all that time."),
).shown_as("Blocks")
LAYER_TYPES = Schema.of(
    "layer_types",
    "Layers grouped by their attention and their MLP or MoE.",
    blocks=("text", "Those blocks, joined by `+`."),
    layers=("count", "How many layers have them."),
    numbers=("text", "Which layers."),
    **_TIMES,
).shown_as("Types of layer")
MODEL = Schema.of(
    "model",
    "What was found in each trace. A trace with no layered model has no row.",
    trace_id=TRACE_ID,
    layers=("count", "How many layers the model has; in a pipeline, this stage of it."),
    passes=("count", "Whole passes through it, forward or backward; unknown where only modules show layers."),
    found_by=("text", "`modules`, `capture` for the modules in a graph's capture, or `repetition` of kernels."),
).shown_as("Model")
TABLES = (LAYERS, BLOCKS, LAYER_TYPES, OUTLIERS, MODEL)

_ORDER = {block.label: (block == Block.OTHER, block) for block in Block}
_TELLING = [str(block.label) for block in (Block.ATTENTION, Block.LINEAR_ATTENTION, Block.MLP, Block.MOE)]


def per_trace(subject: Subject) -> Answer:
    found = layers_of(subject)
    if found.is_on_host and not found.depth:
        return Answer.empty(TABLES, *_notes(subject, found))
    rows = subject.chosen(found.rows)
    group, firsts = group_numbers(found.layer[rows], found.block[rows])
    layer, times = found.layer[rows[firsts]], sum_by(group, subject.trace.events.known_duration(rows), len(firsts))
    columns = {
        "layer": listed(layer, layer >= 0),
        "block": [term(str(Block(each).label)) for each in found.block[rows[firsts]].tolist()],
        "calls": np.bincount(group),
        "host_ns" if found.is_on_host else "device_ns": times,
    }
    passes = int(np.count_nonzero(np.unique(found.of_pass[rows[found.layer[rows] >= 0]]) > 0))
    model = [{"layers": found.depth, "passes": passes or None, "found_by": term(found.method)}] if found.method else []
    tables = [LAYERS.filled(columns), BLOCKS.table([]), LAYER_TYPES.table([]), outliers_of(subject, found)]
    return Answer([*tables, MODEL.table(model, trace_id=subject.trace_id)], [*_notes(subject, found)])


def combine(answers: Sequence[Answer]) -> Answer:
    return summed(answers, layers=["layer", "block"])


def merge(answers: Sequence[Answer]) -> Answer:
    whole = combine(answers)
    rows = whole["layers"].rows()
    layers = LAYERS.table(sorted(rows, key=lambda row: (row["layer"] is None, row["layer"], _ORDER[row["block"]])))
    blocks = largest_first(totalled(BLOCKS.filled(layers.columns), ["block"]), "device_ns", "host_ns")
    blocks = BLOCKS.filled({**blocks.columns, "share": shares(blocks.columns[time_column(blocks)])})
    notes = list(whole.notes)
    if len(set(whole["model"].columns["layers"])) > 1:
        notes.append(say("The workers have different numbers of layers, and each counts its own from 0."))
    return Answer([layers, blocks, _types(rows), whole["outliers"], whole["model"]], notes)


def time_column(table: Table) -> str:
    return "host_ns" if all(time is None for time in table.columns["device_ns"]) else "device_ns"


def _types(rows: list[Row]) -> Table:
    by_layer, by_type = defaultdict(list), defaultdict(list)
    for row in rows:
        if row["layer"] is not None:
            by_layer[row["layer"]].append(row)
    for number, own in sorted(by_layer.items()):
        by_type[" + ".join(block for block in _TELLING if any(row["block"] == block for row in own))].append(number)
    types = []
    for blocks, numbers in by_type.items():
        times = {key: [row[key] for n in numbers for row in by_layer[n] if row[key] is not None] for key in _TIMES}
        totals = {key: sum(values) for key, values in times.items() if values}
        types.append(
            {"blocks": blocks or None, "layers": len(numbers), "numbers": ", ".join(number_ranges(numbers)), **totals}
        )
    return LAYER_TYPES.table(types)


def _is_pipeline_stage(subject: Subject, found: Layers) -> bool:
    """It sends or receives in each pass. An all-to-all has the same kernels, but in each layer."""
    trace, is_inside = subject.trace, found.layer[found.rows] >= 0
    names = trace.events.name[found.rows[found.block[found.rows] == Block.COMMUNICATION]]
    transfers = int(np.count_nonzero(trace.names.classify(names, cue_of) == Cue.TRANSFER))
    visits = len(np.unique(found.visit[found.rows[is_inside]]))
    return found.depth > 2 and visits / found.depth / 2 <= transfers < 0.75 * visits


def _notes(subject: Subject, found: Layers) -> Iterator[str]:
    if found.is_on_host and subject.trace.capture.missing_device_time:
        yield subject.lacks("", "device")
    if not found.depth:
        yield say(
            "No layers were found: neither modules nor kernels show a stack of attention or state-space layers. "
            "`modules` and `kernels` divide the time of any model."
        )
    elif found.is_on_host:
        yield say("This trace has no device work, so the times are those of operators on the host.")
    if _is_pipeline_stage(subject, found):
        yield say(
            "Sends and receives between passes show a pipeline. Each stage has only some of the model's layers and "
            "counts them from 0, so choose one with --rank."
        )
    for depth, count in Counter(found.other_depths).most_common(3):
        yield say(
            "Passes with a depth of {depth}, not {usual}: {count:,}. They are another model's, such as a draft model "
            "or an encoder, or kernels were lost. Their blocks count outside the layers.",
            depth=depth,
            usual=found.depth,
            count=count,
        )
