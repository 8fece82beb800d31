"""Makes a trace of each worker in a timeline. Its operations are device work, and it has no host."""

import json
import re
from collections.abc import Iterator

import numpy as np

from stepscope.formats.builder import Builder, Coded
from stepscope.formats.bytedance import BYTEDANCE, FORMAT
from stepscope.formats.bytedance.order import Order, group_of, order_of
from stepscope.formats.bytedance.timeline import THREAD_NAME, Op, Timeline, timeline_of
from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.knowledge.collectives import ARGUMENT_KEYS, SEQUENCE_KEY
from stepscope.model.arrays import UNKNOWN, Array, Ids, Integers, group_numbers, is_any, split_by
from stepscope.model.format import Probe
from stepscope.model.kinds import Family, Kind
from stepscope.model.message import say
from stepscope.model.texts import Texts
from stepscope.model.trace import Capture, Caveat, Links, Trace, Track
from stepscope.sources.content import Content

_DATA, _PIPELINE = "DATA_PARALLEL_GROUP", "PIPELINE_MODEL_PARALLEL_GROUP"
# The description of its process group, as Megatron has it, and what it does there.
_CALLS = {
    Op.FORWARD_SEND: (_PIPELINE, "send"),
    Op.BACKWARD_SEND: (_PIPELINE, "send"),
    Op.FORWARD_RECEIVE: (_PIPELINE, "recv"),
    Op.BACKWARD_RECEIVE: (_PIPELINE, "recv"),
    Op.GATHER: (_DATA, "all_gather"),
    Op.SCATTER: (_DATA, "reduce_scatter"),
    Op.SEPARATE: (_DATA, "all_reduce"),
    Op.EMBEDDING: ("EMBEDDING_GROUP", "all_reduce"),
    Op.CLIP: ("default_pg", "all_reduce"),
}
# The groups of calls that have no peer in the file. Megatron reduces norms' gradients over its tensor-parallel ranks.
_ALONE, _TENSOR = "local", "TENSOR_MODEL_PARALLEL_GROUP"
_STREAMS = {
    Op.FORWARD: "compute",
    Op.FORWARD_SEND: "forward sends",
    Op.BACKWARD_SEND: "backward sends",
    Op.FORWARD_RECEIVE: "forward receives",
    Op.BACKWARD_RECEIVE: "backward receives",
    Op.GATHER: "collectives",
    Op.RANGE: "other",
}
_AFTER = ["after", "also after"]
_ADJUSTED = say(
    "The file leaves out waiting, and spaces its steps apart. Here communication starts when its worker was free for "
    "it, and each step starts when the one before ends."
)

_Group = tuple[str, str, list[int]]  # its name, description and ranks


def probe(content: Content) -> Probe | None:
    arguments = rb'"args": ?\{"step": ?\d+, ?"model_chunk": ?[-\w]+, ?"mb_id": ?[-\w]+, ?"seq_id"'
    return Probe(FORMAT.name, has_several_workers=True) if re.search(arguments, content.head) else None


def claims(draft: JsonDraft) -> bool:
    return draft.has_argument("mb_id") and any(THREAD_NAME.fullmatch(track.name or "") for track in draft.tracks)


def read(draft: JsonDraft) -> list[tuple[Trace, Links]]:
    if (timeline := timeline_of(draft)) is None:
        return []
    order = order_of(timeline)
    group, groups = _groups(timeline, order)
    firsts = np.searchsorted(timeline.worker, np.arange(len(timeline.workers.rank) + 1))
    return [
        _trace(draft, timeline, order, np.arange(first, last), group, groups)
        for first, last in zip(firsts[:-1].tolist(), firsts[1:].tolist(), strict=True)
    ]


def _groups(timeline: Timeline, order: Order) -> tuple[Ids, list[_Group | None]]:
    """Each operation's process group, as an index into the list. A computation's is None."""
    workers = timeline.workers
    descriptions = [None, _ALONE, _TENSOR, *dict.fromkeys(description for description, _ in _CALLS.values())]
    kind = np.array([descriptions.index(_CALLS[op][0]) if op in _CALLS else 1 for op in Op])[timeline.op]
    kind = np.where(timeline.computes | (timeline.op == Op.RANGE), 0, np.where(order.sequence < 0, 1, kind))
    kind[timeline.op == Op.OTHER_COLLECTIVE] = 2
    group, firsts = group_numbers(kind, np.where(kind <= 2, timeline.worker, group_of(timeline)) * (kind > 0))
    _, members = group_numbers(group, timeline.worker)
    ranks = split_by(workers.rank[timeline.worker[members]], group[members])
    described = (descriptions[each] for each in kind[firsts].tolist())
    return group, [
        (str(number), description, own.tolist()) if description else None
        for number, (description, own) in enumerate(zip(described, ranks, strict=True))
    ]


def _trace(
    draft: JsonDraft, timeline: Timeline, order: Order, rows: Ids, group: Ids, groups: list[_Group | None]
) -> tuple[Trace, Links]:
    workers, worker, op = timeline.workers, int(timeline.worker[rows[0]]), timeline.op[rows]
    rank, builder, count = int(workers.rank[worker]), Builder(draft.scratch), len(workers.rank)
    label = f"DP {workers.replica[worker]}, PP {workers.stage[worker]}, TP {workers.shard[worker]}"

    def track(thread: object, name: str) -> Track:
        return Track(str(rank), str(thread), name, label, device=0, nests=False)

    used, own = np.unique(group[rows], return_inverse=True)
    own_groups = [groups[index] for index in used.tolist()]
    start, is_work = order.arrival[rows], op != Op.RANGE
    events = builder.add_events(
        start,
        dict(_arguments(timeline, order, rows, own, own_groups)),
        duration=timeline.end[rows] - start,
        track=builder.tracks_for("", lambda first: track(first, _STREAMS[first]), timeline.stream[rows]),
        name=builder.names_for(draft.names.__getitem__, draft.events.name[timeline.event[rows]]),
        kind=np.where(is_work, Kind.KERNEL, Kind.OTHER),
        offset=draft.events.offset[timeline.event[rows]],
    )
    steps = np.unique(timeline.step[rows])
    numbers = timeline.numbers[steps].tolist()
    names, edges = builder.names(f"step {number}" for number in numbers), timeline.step_edges
    marked = builder.add_track(track("steps", "steps"))
    builder.add_events(edges[steps], duration=np.diff(edges)[steps], track=marked, name=names, kind=Kind.STEP)

    # With tensor parallelism, a file has one worker of each group.
    size = count if workers.rank[-1] == count - 1 else None
    capture = Capture(FORMAT.name, BYTEDANCE.name, rank=rank, rank_source="header", world_size=size)
    capture.process, capture.launch_evidence, capture.is_aligned = f"rank{rank}", None, True
    capture.is_in_time_order, capture.argument_keys = False, {"place": ["place"], "after": _AFTER}
    capture.caveats.append(Caveat("adjusted-times", "note", _ADJUSTED))
    part = builder.draft()
    part.is_cut, part.lost_bytes = draft.is_cut, draft.lost_bytes
    part.faults = draft.faults if worker == 0 else part.faults
    declared = [
        {"pg_name": name, "pg_desc": description, "pg_size": len(ranks), "ranks": ranks}
        for name, description, ranks in filter(None, own_groups)
        if description not in (_ALONE, _TENSOR)
    ]
    part.header = Texts.of([f'"distributedInfo": {json.dumps({"rank": rank, "pg_config": declared})}'])
    kinds = [op == Op.OPTIMIZER, timeline.computes[rows]]
    family = np.select(kinds, [Family.OPTIMIZER, Family.OTHER], Family.COMMUNICATION).astype(np.uint8)
    links = Links(np.full(len(part.events), UNKNOWN), families=(events[is_work], family[is_work]))
    links.step_numbers = dict(zip(names.tolist(), numbers, strict=True))
    return part.finish(capture, []), links


def _arguments(
    timeline: Timeline, order: Order, rows: Ids, group: Ids, groups: list[_Group | None]
) -> Iterator[tuple[str, Array | Coded]]:
    """Those of communication have PyTorch's names."""

    def where(has: Array, values: Integers) -> Integers:
        return np.where(has, values, UNKNOWN)

    op, peer, sequence = timeline.op[rows], order.peer[rows], order.sequence[rows]
    is_pass = is_any(op, Op.FORWARD, Op.BACKWARD)
    yield "stage", where(is_pass, timeline.model_stage[rows])
    yield "microbatch", where(is_pass, order.microbatch[rows])
    yield "place", rows
    for key, after in zip(_AFTER, order.after[:, rows], strict=True):
        yield key, where(after >= 0, after)
    yield "transfer_ns", where(sequence >= 0, timeline.end[rows] - timeline.start[rows])
    yield SEQUENCE_KEY, where(sequence >= 0, sequence)
    operations = [_CALLS[each][1] if each in _CALLS else None for each in Op]
    yield ARGUMENT_KEYS["operation"], Coded(np.where(sequence >= 0, op, Op.RANGE), operations)
    yield ARGUMENT_KEYS["group"], Coded(group, [each and each[0] for each in groups])
    yield "Process Group Description", Coded(group, [each and each[1] for each in groups])
    yield ARGUMENT_KEYS["ranks"], Coded(group, [each and str(each[2]) for each in groups])
    yield ARGUMENT_KEYS["destination"], where((peer >= 0) & (op < Op.FORWARD_RECEIVE), timeline.workers.rank[peer])
    yield ARGUMENT_KEYS["source"], where((peer >= 0) & (op >= Op.FORWARD_RECEIVE), timeline.workers.rank[peer])
