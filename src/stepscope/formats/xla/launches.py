"""What on the host started each piece of device work."""

import re

import numpy as np

from stepscope.formats.editing import Editor
from stepscope.formats.xla.devices import DeviceWork, device_of
from stepscope.formats.xla.host import PROGRAM
from stepscope.formats.xla.slices import enclosing, outermost
from stepscope.model.arrays import UNKNOWN, Array, Ids, follow, hashed_group_numbers, is_any, latest_match, max_by
from stepscope.model.kinds import Kind, Role


def launches_of(editor: Editor, host: Ids, work: DeviceWork) -> tuple[Ids, Ids]:
    """The launch of each of `work.rows`, or -1; and every event's correlation id."""
    events = editor.events
    calls = editor.having(host, "correlation_id")
    correlation = np.full(len(events), UNKNOWN)
    for rows in (calls, work.rows):
        found = editor.integers(rows, "correlation_id")
        correlation[rows] = np.where(found > 0, found, UNKNOWN)
    launch = _by_correlation(editor, calls[correlation[calls] != UNKNOWN], work.rows, correlation)
    _mark_lost_modules(editor, host, launch[launch >= 0])
    rest = np.flatnonzero((correlation[work.rows] == UNKNOWN) & (events.start[work.rows] != UNKNOWN))
    launch[rest] = _by_program(editor, host, work.rows[rest], work.module[rest])
    return launch, correlation


def _by_correlation(editor: Editor, calls: Ids, work: Ids, correlation: Ids) -> Ids:
    events = editor.events
    found = latest_match(correlation[calls], events.start[calls], correlation[work], events.start[work], or_next=True)
    launch = follow(calls, found)
    # A launch often has the name of its kernel or copy, and not of the driver's function.
    is_kernel = events.kind[work] == int(Kind.KERNEL)
    unnamed = calls[events.role[calls] != int(Role.GRAPH_LAUNCH)]
    for role, rows in ((Role.COPY_CALL, work[~is_kernel]), (Role.LAUNCH, work[is_kernel])):
        events.role[unnamed[np.isin(events.name[unnamed], events.name[rows], kind="table")]] = role
    return launch


def _mark_lost_modules(editor: Editor, host: Ids, calls: Ids) -> None:
    """Marks a module's run that launched nothing as a launch without work: the GPU's tracer dropped its records."""
    events = editor.events
    runs = outermost(events, editor.named(host, lambda name: name.endswith(":XLA GPU module")))
    is_recorded = np.isin(runs, enclosing(events, runs, calls))
    if not is_recorded.any():  # some versions give the driver's calls rows of their own
        times = np.sort(events.start[calls])
        is_recorded = np.searchsorted(times, events.end(runs)) > np.searchsorted(times, events.start[runs])
    lost = runs[~is_recorded & np.isin(events.name[runs], events.name[runs[is_recorded]])]
    events.kind[lost], events.role[lost] = Kind.RUNTIME, Role.LAUNCH


def _by_program(editor: Editor, host: Ids, rows: Ids, module: Ids) -> Ids:
    """The launch of each row on a TPU or the CPU: the jitted call of its program, else the event that queued it."""
    events, names = editor.events, editor.draft.names
    device, cell = device_of(editor, rows), editor.argument(rows, "hlo_module")
    owner = np.where(module >= 0, module, rows)
    run_id = editor.integers(owner, "run_id")
    run, examples = hashed_group_numbers(device, module, run_id, cell)
    owner, device, run_id = owner[examples], device[examples], run_id[examples]
    titles = [
        names[events.name[module[at]]].partition("(")[0]
        if module[at] >= 0
        else str(editor.draft.arguments.value(cell[at]) or "") * bool(run_id[index] != UNKNOWN)
        for index, at in enumerate(examples.tolist())
    ]
    began = -max_by(run, -events.start[rows], len(examples))

    queuing = events.placed(editor.having(host[events.kind[host] == int(Kind.RUNTIME)], "run_id"))
    queued = _queued_by(editor, queuing, owner, device, run_id)
    # Where the queuing of programs was recorded, one without it was queued before the recording.
    is_known = queued >= 0 if (queued >= 0).any() else np.ones(len(queued), bool)
    time = np.where(queued >= 0, events.start[queued], began)
    call = _jitted_calls(editor, host, np.where(is_known, np.array(titles, object), ""), device, time)
    return np.where(call >= 0, call, queued)[run]


def _queued_by(editor: Editor, queuing: Ids, runs: Ids, device: Ids, run_id: Ids) -> Ids:
    """The event that queued each run, or -1: by flow id, which only the protobuf has, else by run id and device."""
    ordinal, queued_id = editor.integers(queuing, "device_ordinal"), editor.integers(queuing, "run_id")
    found = np.full(len(runs), -1)
    for usable, offered, wanted in (
        (ordinal == UNKNOWN, queued_id, run_id),
        (ordinal != UNKNOWN, queued_id * 4096 + ordinal, np.where(run_id == UNKNOWN, UNKNOWN, run_id * 4096 + device)),
        (editor.argument(queuing, "_p") != UNKNOWN, editor.argument(queuing, "_p"), editor.argument(runs, "_c")),
    ):
        starts = editor.events.start
        match = latest_match(offered[usable], starts[queuing[usable]], wanted, starts[runs], or_next=True)
        found = np.where((match >= 0) & (wanted != UNKNOWN), follow(queuing[usable], match), found)
    return found


def _jitted_calls(editor: Editor, host: Ids, titles: Array, device: Array, time: Array) -> Array:
    """For each run, the call of the jitted function in its title, or -1. A device runs each call once, in order."""
    events, keys = editor.events, {"": -1}

    def key_of(name: str) -> int:
        return keys.setdefault(re.sub(r"^(p?jit|pmap)+", "", re.sub(r"[\W_]", "", name)), len(keys))

    every = editor.named(host[events.role[host] == int(Role.PROGRAM)], lambda name: re.fullmatch(PROGRAM, name))
    calls = outermost(events, every)
    key = editor.draft.names.classify(events.name[calls], lambda name: key_of(name.partition("(")[2]), np.int64)
    order = np.lexsort((events.start[calls], key))
    calls, key = calls[order], key[order]
    known = {title: key_of(title) for title in set(titles.tolist())}
    wanted = np.array([known[title] for title in titles.tolist()], np.int64)
    place = np.where(wanted >= 0, latest_match(key, events.start[calls], wanted, time), -1)
    # Where several runs on a device found one call, the earlier runs move back to earlier calls.
    order = np.lexsort((time, wanted, device))
    for part in np.split(order, np.flatnonzero((np.diff(wanted[order]) != 0) | (np.diff(device[order]) != 0)) + 1):
        count = np.arange(len(part))
        place[part] = np.minimum.accumulate((place[part] - count)[::-1])[::-1] + count
    found = follow(calls, np.where(follow(key, place.clip(-1), -2) == wanted, place, -1))

    # JAX records a call twice, one within the other. The inner stands for the launch, so that lost work shows.
    outer = enclosing(events, calls, every)
    is_inner = (outer != every) & (follow(events.name, outer) == events.name[every])
    inner = np.arange(len(events))
    inner[outer[is_inner]] = every[is_inner]
    if (found >= 0).any():
        last = events.start[found[found >= 0]].max()
        launching = np.append(
            found[found >= 0], calls[(events.start[calls] > last) & is_any(key, *set(wanted.tolist()))]
        )
        events.role[inner[launching[inner[launching] != launching]]] = Role.LAUNCH
    return follow(inner, found)
