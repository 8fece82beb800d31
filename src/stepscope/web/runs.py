"""The page that lists runs and files, and the selectors of run, span, worker and step."""

import re
from collections import defaultdict
from typing import Any
from urllib.parse import urlencode

from markupsafe import Markup

from stepscope.engine.holdings import chosen_steps
from stepscope.engine.trace_set import TraceSet
from stepscope.render import messages
from stepscope.render.page.context import PageContext
from stepscope.web.endpoints import route
from stepscope.web.query import Query
from stepscope.web.workspace import NotReadyError, Workspace, digest, lasting_span, version_of

_MOST_FILES_LISTED = 200  # of one run
_MOST_STEPS_LISTED = 500
_UNSETTLED = ("pending", "loading")
_STATES = ("failed", "loading", "pending", "skipped", "ready")  # those that need attention first


def draw_runs(workspace: Workspace, query: Query, *, is_waiting: bool) -> Markup:
    context, by_run = PageContext(query.wording), defaultdict(list)
    files = workspace.catalog.listing()

    def choice(file: dict[str, Any], *names: str) -> str | None:
        """The part of an address that selects it."""
        params = {name: file[name] for name in names} | ({"lang": query.language} if query.text("lang") else {})
        return urlencode(params, errors="replace") if file["state"] == "ready" else None

    for file in files:
        by_run[file["run"]].append(file | {"choice": choice(file, "run", "span", "worker")})
    runs = []
    for run, own in by_run.items():
        first = next(filter(None, (choice(file, "run", "span") for file in own)), None)
        if len(own) > _MOST_FILES_LISTED:
            own.sort(key=lambda file: (_STATES.index(file["state"]), not file.get("warnings")))
        runs.append((run, first, own[:_MOST_FILES_LISTED], max(len(own) - _MOST_FILES_LISTED, 0)))
    notes = []
    if is_waiting and workspace.catalog.ready().members and not any(file["state"] in _UNSETTLED for file in files):
        notes.append(context.t("The run, span or worker in this page's address is not here. Choose one below."))
    return context.render(
        "runs.html",
        title=context.t("Waiting for a trace") if is_waiting else context.t("Runs"),
        runs=runs,
        notes=notes,
        told=lambda text: messages.in_language(text, context.language),
        roots=", ".join(workspace.catalog.paths),
    )


def absent_workers(workspace: Workspace, traces: TraceSet, query: Query, context: PageContext) -> list[str]:
    """Notes on the files that an answer does not include."""
    states = [file["state"] for file in workspace.unread_files(traces, query.text("worker"))]
    notes = []
    if loading := sum(state in _UNSETTLED for state in states):
        notes.append(context.t("Files still being read, and not yet in this answer: {count}.", count=loading))
    if failed := states.count("failed"):
        notes.append(context.t("Files of this run that could not be read: {count}. Runs says why.", count=failed))
    return notes


def _state(workspace: Workspace, query: Query) -> dict[str, Any]:
    """The loading state and the selectors, which a page polls every second."""
    workspace.has_looked.wait(0.5)
    files = workspace.catalog.listing()
    state = {
        "files": digest([file | {"progress": round(file["progress"], 2)} for file in files]),
        "selection": None,
        "selectors": "",
        "is_loading": not workspace.has_looked.is_set() or any(file["state"] in _UNSETTLED for file in files),
    }
    try:
        recording = workspace.recording(query)
        traces = workspace.traces(Query(pair for pair in query.pairs if pair[0] != "steps"))
    except NotReadyError:
        return state
    return state | {
        "run": next(iter(traces.members.values())).file.run,
        "span": lasting_span(recording),
        "selection": version_of(traces),
        "selectors": _selectors(workspace, recording, traces, query),
        "is_loading": any(file["state"] in _UNSETTLED for file in workspace.unread_files(traces, query.text("worker"))),
    }


def worker_choices(traces: TraceSet, context: PageContext) -> dict[str, str]:
    """The options of a selector of workers, the first of which is all of them."""
    workers = {
        worker: worker
        if rank is None or worker == f"rank{rank}"
        else f"{worker} ({context.t('rank {rank}', rank=rank)})"
        for _, worker, rank, _ in (member.place for member in traces.members.values())
    }
    count = len({member.worker for member in traces.members.values() if not member.file.aside}) or len(workers)
    return ({"": context.t("All {count}", count=count)} if len(workers) > 1 else {}) | workers


def _selectors(workspace: Workspace, recording: TraceSet, traces: TraceSet, query: Query) -> Markup:
    context = PageContext(query.language)
    t, places = context.t, [member.place for member in workspace.catalog.ready().members.values()]
    run, _, _, span = next(iter(recording.members.values())).place
    selectors = [
        ("run", t("Run"), {place[0]: place[0] for place in places}, run),
        ("span", t("Span"), {str(place[3]): str(place[3]) for place in places if place[0] == run}, str(span)),
        ("worker", t("Worker"), worker_choices(recording, context), query.text("worker", "")),
    ]
    ranges, steps = chosen_steps(traces), query.text("steps", "")
    has_many = sum(last - first + 1 for first, last in ranges) > _MOST_STEPS_LISTED
    if (ranges or steps) and not has_many:
        firsts, lasts = _step_choices([n for first, last in ranges for n in range(first, last + 1)], steps, context)
        selectors.append(("steps", t("Step"), firsts, steps))
        selectors += [("last_step", t("to"), lasts, steps)] if len(firsts) > 2 and lasts else []
    return context.render(
        "selectors.html",
        selectors=[(name, label, list(options.items()), chosen) for name, label, options, chosen in selectors],
        many_steps=f"{ranges[0][0]}-{ranges[-1][1]}" if has_many else None,
        steps=steps,
    )


def _step_choices(numbers: list[int], chosen: str, context: PageContext) -> tuple[dict[str, str], dict[str, str]]:
    """The options for a range's first step and for its last. The value of each is the range that it would give."""
    everything = {"": context.t("All {count}", count=len(numbers))}
    ends = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", chosen)
    first, last = (int(ends[1]), int(ends[2] or ends[1])) if ends else (min(numbers, default=0),) * 2
    is_range = last > first
    firsts = everything | {f"{n}-{last}" if is_range and n < last else str(n): str(n) for n in numbers}
    lasts = {f"{first}-{n}" if n > first else str(n): str(n) for n in numbers if n >= first}
    if chosen not in firsts or chosen not in lasts:  # all of them, or a choice that only an address can make: no range
        return firsts | ({chosen: chosen} if chosen else {}), {}
    return firsts, lasts


def _look(workspace: Workspace, _: Query) -> dict[str, Any]:
    workspace.catalog.look(retry=True)
    return {}


ROUTES = [route("api/state", _state), route("api/look", _look, methods=["POST"])]
