"""What on the host started each piece of device work."""

import re
from functools import cache

import numpy as np

from stepscope.formats.editing import Editor
from stepscope.formats.slices import enclosing, latest, outermost
from stepscope.formats.xla.devices import DeviceWork, device_of
from stepscope.formats.xla.host import PROGRAM
from stepscope.model.arrays import UNKNOWN, Array, Ids, Mask, Times, follow, hashed_group_numbers, latest_match, max_by
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Events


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
    # A launch often has the name of its kernel or copy, and not of the driver's function.
    is_kernel = events.kind[work] == int(Kind.KERNEL)
    unnamed = calls[events.role[calls] != int(Role.GRAPH_LAUNCH)]
    for role, rows in ((Role.COPY_CALL, work[~is_kernel]), (Role.LAUNCH, work[is_kernel])):
        events.role[unnamed[np.isin(events.name[unnamed], events.name[rows], kind="table")]] = role
    return latest(events, calls, correlation[calls], work, correlation[work], or_next=True)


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
    events, device = editor.events, device_of(editor, rows)
    owner = np.where(module >= 0, module, rows)  # the event that describes the row's run of a program
    run_id = editor.integers(owner, "run_id")
    run, examples = hashed_group_numbers(device, module, run_id, editor.argument(rows, "hlo_module"))
    owner, device, run_id = owner[examples], device[examples], run_id[examples]
    queued = _queued_by(editor, host, owner, device, run_id)
    time = np.where(queued >= 0, events.start[queued], -max_by(run, -events.start[rows], len(examples)))
    programs = _program_names(editor, owner, module[examples] >= 0, run_id)
    if (queued >= 0).any():  # then a run whose queuing is missing was queued before the recording
        programs[queued < 0] = ""
    call = _jitted_calls(editor, host, programs, device, time)
    return np.where(call >= 0, call, queued)[run]


def _program_names(editor: Editor, runs: Ids, is_module: Mask, run_id: Ids) -> Array:
    """The program of each run, from its module's event, or from an operation that has a run id. Else it is empty."""
    group, names = editor.describe(runs, ["hlo_module"], lambda name, module: (name.partition("(")[0], module))
    of_module, of_operation = np.array(names, object).reshape(-1, 2)[group].T
    return np.where(is_module, of_module, np.where(run_id == UNKNOWN, "", of_operation))


def _queued_by(editor: Editor, host: Ids, runs: Ids, device: Ids, run_id: Ids) -> Ids:
    """The event that queued each run, or -1: by flow id, which only the protobuf has, else by run id and device."""
    events = editor.events
    queuing = events.placed(editor.having(host[events.kind[host] == int(Kind.RUNTIME)], "run_id"))
    ordinal, queued_id = editor.integers(queuing, "device_ordinal"), editor.integers(queuing, "run_id")
    found = np.full(len(runs), -1)
    for usable, offered, wanted in (
        (ordinal == UNKNOWN, queued_id, run_id),
        (ordinal != UNKNOWN, queued_id * 4096 + ordinal, np.where(run_id == UNKNOWN, UNKNOWN, run_id * 4096 + device)),
        (editor.argument(queuing, "_p") != UNKNOWN, editor.argument(queuing, "_p"), editor.argument(runs, "_c")),
    ):
        match = latest(events, queuing[usable], offered[usable], runs, wanted, or_next=True)
        found = np.where((match >= 0) & (wanted != UNKNOWN), match, found)
    return found


def _jitted_calls(editor: Editor, host: Ids, programs: Array, device: Ids, time: Times) -> Ids:
    """For each run, the call of the jitted function that its program is named for, or -1."""
    events, keys = editor.events, {"": -1}

    @cache
    def key_of(name: str) -> int:
        return keys.setdefault(re.sub(r"^(p?jit|pmap)+", "", re.sub(r"[\W_]", "", name)), len(keys))

    every = editor.named(host[events.role[host] == int(Role.PROGRAM)], lambda name: re.fullmatch(PROGRAM, name))
    calls = outermost(events, every)
    key = editor.draft.names.classify(events.name[calls], lambda name: key_of(name.partition("(")[2]), np.int64)
    wanted = np.array([*map(key_of, programs)], np.int64)
    found = follow(calls, _match_in_order(key, events.start[calls], wanted, time, device))

    inner = _inner_calls(events, calls, every)
    if len(matched := found[found >= 0]):
        later = calls[(events.start[calls] > events.start[matched].max()) & np.isin(key, wanted)]
        launching = np.append(matched, later)
        events.role[inner[launching[inner[launching] != launching]]] = Role.LAUNCH
    return follow(inner, found)


def _match_in_order(key: Ids, start: Times, wanted: Ids, time: Times, device: Ids) -> Ids:
    """For each run, the index of the last call with its key, or -1. A device runs each call once, in order."""
    by_key = np.lexsort((start, key))
    place = np.where(wanted >= 0, latest_match(key[by_key], start[by_key], wanted, time), -1)
    # Where several runs on a device found one call, the earlier runs move back to earlier calls.
    order = np.lexsort((time, wanted, device))
    for part in np.split(order, np.flatnonzero((np.diff(wanted[order]) != 0) | (np.diff(device[order]) != 0)) + 1):
        count = np.arange(len(part))
        place[part] = np.minimum.accumulate((place[part] - count)[::-1])[::-1] + count
    found = follow(by_key, place.clip(-1))
    return np.where(follow(key, found, -2) == wanted, found, -1)


def _inner_calls(events: Events, outer: Ids, every: Ids) -> Ids:
    """By event, itself or its twin: JAX records a call twice, and the inner is the launch, so that lost work shows."""
    around = enclosing(events, outer, every)
    is_inner = (around != every) & (follow(events.name, around) == events.name[every])
    inner = np.arange(len(events))
    inner[around[is_inner]] = every[is_inner]
    return inner
