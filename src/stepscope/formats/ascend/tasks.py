"""Classifies the tasks of an Ascend device, and describes its kernels and collectives."""

import re

import numpy as np

from stepscope.formats.ascend import names
from stepscope.formats.ascend.names import Task
from stepscope.formats.ascend.sidecars import Sidecars
from stepscope.formats.cells import Coded
from stepscope.formats.editing import Editor
from stepscope.knowledge import collectives
from stepscope.knowledge.kernel_names import family_of
from stepscope.model.arguments import as_integer
from stepscope.model.arrays import UNKNOWN, Array, Ids, Integers, Mask, group_numbers
from stepscope.model.kinds import Family, Kind, Operation

ENGINE_KEY, TYPE_KEY = "Engine", "OP Type"
_EITHER_CORE = "AI_CORE (cube or vector)"
_PER_RANK = (Operation.ALL_GATHER, Operation.REDUCE_SCATTER, Operation.ALL_TO_ALL, Operation.GATHER, Operation.SCATTER)


def interpret(editor: Editor, sidecars: Sidecars) -> tuple[Array, tuple[Array, Array]]:
    """Classifies the device's events. Returns all that the host can have launched, and `Links.families`."""
    draft, events = editor.draft, editor.events
    on_streams = np.flatnonzero(draft.on_tracks(lambda track: track.process_name in names.TASK_PROCESSES))
    hccl_rows = np.flatnonzero(draft.on_tracks(lambda track: track.process_name in names.COLLECTIVE_PROCESSES))
    # A collective's own tasks are listed twice more: on its planes, and on the streams that ran them.
    is_plane = np.array([(track.name or "").startswith("Plane") for track in draft.tracks], bool)
    is_part = editor.argument(hccl_rows, "task type", "notify_id", "notify id") != UNKNOWN
    whole = hccl_rows[~is_part & ~is_plane[events.track[hccl_rows]]]

    group, distinct = editor.describe(on_streams, ["Task Type"], lambda name, task_type: (name, task_type))
    task = np.array([names.task_of(*each) for each in distinct], np.int64)[group]
    events.kind[on_streams] = np.array(names.KIND_OF_TASK, np.uint8)[task]
    connection, own = (editor.integers(rows, "connection_id") for rows in (on_streams, whole))
    serves_one = np.isin(connection, own[own >= 0]) & (task != Task.OPERATOR)
    events.kind[on_streams[serves_one]] = Kind.OTHER
    if not len(whole):
        whole = on_streams[task == Task.PART_OF_COLLECTIVE]
    events.kind[whole] = Kind.KERNEL

    kernels = on_streams[task == Task.OPERATOR]
    engines = [names.engine_of(task_type) for _, task_type in distinct]
    if "AI_VECTOR_CORE" not in engines:  # older versions give both kinds of core one type
        engines = [_EITHER_CORE if engine == "AI_CORE" else engine for engine in engines]
    added = [{ENGINE_KEY: engines[at], TYPE_KEY: names.operator_type(name)} for at, (name, _) in enumerate(distinct)]
    editor.add_arguments(kernels, group[task == Task.OPERATOR], added)
    family = draft.names.classify(events.name[kernels], names.family_of_kernel)
    is_misleading = draft.names.classify(events.name[kernels], family_of) == Family.COMMUNICATION
    is_known = (family != Family.OTHER) | is_misleading
    _describe_collectives(editor, whole, _sizes_of_meshes(editor, whole, hccl_rows[is_part]), sidecars)
    families = np.append(family[is_known], np.full(len(whole), Family.COMMUNICATION, np.uint8))
    return np.union1d(on_streams[~serves_one], whole), (np.append(kernels[is_known], whole), families)


def _sizes_of_meshes(editor: Editor, whole: Integers, parts: Integers) -> dict[int, int]:
    """Group sizes by track, for groups within one server (a mesh), where each rank's tasks name every peer."""
    events, tracks, values = editor.events, editor.draft.tracks, editor.draft.arguments.values

    def says(rows: Ids, key: str, pattern: str) -> Mask:
        cells = editor.argument(rows, key)
        return values.classify(np.where(cells & 1, cells >> 1, 0), lambda text: pattern in text, bool)

    # A group's planes are numbered on from its own row.
    in_order = sorted(range(len(tracks)), key=lambda at: (tracks[at].process, as_integer(tracks[at].thread) or 0))
    group_of_track, group = np.full(len(tracks), -1), -1
    for at in in_order:
        group_of_track[at] = group = group if (tracks[at].name or "").startswith("Plane") else at
    sizes = {}
    for group in editor.tracks_of(whole[says(whole, "alg_type", '"MESH')]):
        own = parts[group_of_track[events.track[parts]] == group]
        ranks = np.unique([editor.integers(own, key) for key in ("src rank", "dst rank")])
        ranks = ranks[(ranks >= 0) & (ranks < 2**32 - 1)]
        if len(ranks) > 1 and ranks[-1] == len(ranks) - 1 and not says(own, "transport type", "RDMA").any():
            sizes[group] = len(ranks)
    return sizes


def _describe_collectives(editor: Editor, rows: Ids, meshes: dict[int, int], sidecars: Sidecars) -> None:
    """Adds the arguments that PyTorch gives a collective. Each has a name of its own, and is renamed for its type."""
    if not len(rows):
        return
    draft, events, keys = editor.draft, editor.events, collectives.ARGUMENT_KEYS
    distinct, name = np.unique(events.name[rows], return_inverse=True)
    texts = draft.names.take(distinct)
    types, suffixes, numbers = zip(*map(names.collective_in, texts), strict=True)
    new_name, suffix = editor.names(types)[name], editor.cells(suffixes)[name]
    stated = [editor.argument(rows, key) for key in ("count", "data_type", "rank_size")]
    group, examples = group_numbers(new_name, suffix, events.track[rows], *stated)

    described = []
    for at in examples.tolist():
        count, dtype, size = (draft.arguments.value(cells[at]) for cells in stated)
        # The row is named for the communicator, or in older versions only counted among this rank's own.
        label = re.fullmatch(r"Group (.*\D.*|\d{5,}) Communication", draft.tracks[events.track[rows[at]]].name or "")
        ranks = sidecars.groups.get(label[1]) if label else None
        size = len(ranks) if ranks else max(as_integer(size) or 0, 0) or meshes.get(int(events.track[rows[at]]))
        word = re.sub(r"(?i)^(hcom|hccl)_?|_$", "", types[name[at]]).lower().replace("receive", "recv")
        facts = {
            "operation": word,
            "inputs": _elements(word, as_integer(count), size),
            "dtype": "BF16" if dtype == "BFP16" else dtype,
            "group": label[1] if label else suffixes[name[at]],
            "group_size": size,
            "ranks": ranks,
        }
        described.append({keys[meaning]: value for meaning, value in facts.items()})
    editor.add_arguments(rows, name, [{"Op Name": text} for text in texts])
    editor.add_arguments(rows, group, described)
    editor.add_arguments(rows, name, [{collectives.SEQUENCE_KEY: number} for number in numbers])
    events.name[rows] = new_name


def _elements(word: str, count: int | None, group_size: int | None) -> int | None:
    """The number of elements in a collective's whole array, or None. HCCL's `count` is one rank's part."""
    operation = collectives.operation_of(word)
    if not count or count < 0 or operation == Operation.SEND_RECEIVE or re.search(r"(all|gather|scatter)vc?$", word):
        return None
    if operation in _PER_RANK:
        return count * group_size if group_size else None
    return count


def name_copies(editor: Editor, copies: Ids, entries: Ids) -> None:
    """Puts the direction in the name. `entries` holds the name of each copy's entry in the task queue."""
    texts, arguments = editor.draft.names, editor.draft.arguments

    def name(own: int, entry: int, operation: int) -> str:
        direction = names.direction_in(str(arguments.value(operation))) or names.direction_in(texts[entry])
        return f"MEMCPY_ASYNC {direction}" if direction else texts[own]

    named = Coded.of_rows(name, editor.events.name[copies], entries, editor.argument(copies, "operation"))
    editor.rename(copies, named.codes, named.values)
