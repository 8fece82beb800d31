"""What every Gaudi format shares once its lanes are known: kinds, families, and the join to the host."""

import numpy as np

from stepscope.formats.draft import Draft
from stepscope.formats.gaudi import names
from stepscope.formats.slices import latest
from stepscope.model.arrays import UNKNOWN, Codes, Ids, group_numbers, is_any
from stepscope.model.kinds import Family, Kind, Role
from stepscope.model.message import say
from stepscope.model.trace import Capture, Caveat, Device, Links

_SUMS = Caveat(
    "summed-engines",
    "note",
    say("A node has one event for each engine that it ran on, so totals of kernels exceed the time that passed."),
    say("`stepscope engines` counts each instant once."),
)


def describe_cards(draft: Draft) -> list[Device]:
    """A device for each card that has a track. Synapse's own files do not name the model."""
    return [Device(card, "Intel Gaudi") for card in {track.device for track in draft.tracks} if card is not None]


def interpret(draft: Draft, capture: Capture, *, per_engine: bool = True) -> Links:
    """Classifies calls and work, and links them. Engines' tracks must have their device, and calls their kind."""
    events = draft.events
    calls = events.of_kind(Kind.RUNTIME)
    events.role[calls] = draft.names.classify(events.name[calls], names.role_of_call)
    families = _classify_work(draft)

    capture.argument_keys |= names.ARGUMENT_KEYS
    capture.launch_evidence = "graph" if len(calls) else None
    if is_any(events.role, int(Role.LAUNCH), int(Role.WAIT), int(Role.COMPILATION)).any():
        capture.recorded_roles.append(int(Role.COMPILATION))
    # One switch records both, so either shows that the other would have been seen.
    if is_any(events.role, int(Role.GRAPH_CUT), int(Role.CPU_FALLBACK)).any():
        capture.recorded_roles += [int(Role.GRAPH_CUT), int(Role.CPU_FALLBACK)]
    has_work = len(events.timed(events.work))
    if has_work and per_engine:
        capture.caveats.append(_SUMS)
    capture.missing_device_time = None if has_work else say("the file holds no work of any engine")
    if draft.is_cut and not has_work:
        capture.missing_device_time = say("the file is cut before any engine finished its work")

    no_correlation = draft.scratch.full(len(events), UNKNOWN, np.int64)
    return Links(no_correlation, launches=_launches(draft), families=families)


def _classify_work(draft: Draft) -> tuple[Ids, Codes]:
    events, tracks = draft.events, draft.tracks
    engines = list(dict.fromkeys(track.engine for track in tracks))
    rows = np.flatnonzero(draft.on_tracks(lambda track: track.device is not None))
    engine = np.array([engines.index(track.engine) for track in tracks], np.int64)[events.track[rows]]
    operation = draft.arguments.cells_of(events, rows, *names.OPERATION)
    group, examples = group_numbers(engine, events.name[rows], operation)
    kinds, families = np.zeros(len(examples), np.uint8), np.zeros(len(examples), np.uint8)
    for index, example in enumerate(examples.tolist()):
        unit, name = engines[engine[example]], draft.names[events.name[rows[example]]]
        what = name if names.is_bookkeeping(name) else str(draft.arguments.value(operation[example]) or name)
        kinds[index], families[index] = names.kind_of_work(unit, what), names.family_of_work(unit, what)
    events.kind[rows], events.role[rows], events.family[rows] = kinds[group], Role.NONE, Family.NONE
    vars(events).pop("work", None)  # cached from the kinds as they were
    is_kernel = events.kind[rows] == int(Kind.KERNEL)
    return rows[is_kernel], families[group][is_kernel]


def _launches(draft: Draft) -> tuple[Ids, Ids]:
    """The work, and for each the latest launch of the same recipe, as in Intel's tools. Recipe 0 means none."""
    events = draft.events

    def with_recipes(rows: Ids) -> tuple[Ids, Ids]:
        rows = events.placed(rows)
        recipe = draft.arguments.integers(events, rows, *names.RECIPE)
        return rows[recipe > 0], recipe[recipe > 0]

    (calls, launched), (work, ran) = with_recipes(events.with_role(Role.LAUNCH)), with_recipes(events.work)
    return work, latest(events, calls, launched, work, ran)
