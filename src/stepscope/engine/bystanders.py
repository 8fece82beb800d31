"""Sets aside the traces that lie beside a job without being its workers: front ends, graph captures, merged copies."""

from collections import defaultdict

from stepscope.engine.clocks import start_times, time_apart
from stepscope.engine.discovered_file import DiscoveredFile
from stepscope.engine.spans import assign_spans
from stepscope.model.message import say

_TOGETHER_S = 60
_OTHER_DAY_S = 86400

_FRONT_END = say("a front end or coordinator, not a rank")
_CAPTURE = say("a capture of graphs, which explains their replays and is not the run")
_MERGED = say("a merged copy of the ranks beside it")
_EXTRA = say("a process with no rank, beside a job whose ranks are all here")


def set_captures_aside(traces: list[DiscoveredFile]) -> None:
    """A capture is evidence only if there is a run for it to explain, in its folder or the one above."""
    folders = {file.folder for file in traces if file.role is None}
    for file in traces:
        if file.role == "graph capture" and {file.folder, file.folder.rpartition("/")[0]} & folders:
            file.aside = _CAPTURE


def place_in_run(traces: list[DiscoveredFile]) -> None:
    """Sets `span` and `aside` on the traces of one run."""
    has_ranks = any(file.rank[0] is not None and file.role is None for file in traces)
    has_workers = any(file.role is None for file in traces)
    for file in traces:
        # Python frames alone make a front end only beside ranks; its name does beside any worker.
        if file.role == "front end" and (has_ranks or (has_workers and file.name.role)):
            file.aside = _FRONT_END
    merged = [file for file in traces if file.role == "merged"]
    workers = [file for file in traces if not file.aside and file.role != "merged"]
    strangers = _strangers(workers)
    assign_spans([file for file in workers if id(file) not in strangers])
    jobs = defaultdict(list)
    for file in workers:
        if id(file) not in strangers:
            jobs[file.span].append(file)

    for file in strangers.values():
        if (gap := _nearest(file, jobs)[1]) is not None and gap <= _TOGETHER_S:
            file.aside = _EXTRA
        else:
            file.apart = say("some have ranks and others none")
    for file in merged:
        span, gap = _nearest(file, jobs)
        if span in jobs and _is_whole(jobs[span], file) and (gap is None or gap <= _TOGETHER_S * 10):
            file.aside = _MERGED

    apart = []
    for file in traces:
        if file.aside in (_FRONT_END, _EXTRA):
            span, gap = _nearest(file, jobs)
            if gap is not None and gap > _OTHER_DAY_S:
                file.aside = say("{what}, and recorded {time} apart", what=file.aside, time=time_apart(gap))
            file.set_span(span, "file name")
        elif id(file) in strangers or file.aside or file.role == "merged":
            apart.append(file)
    _add_spans(apart, max(jobs, default=-1) + 1)


def _strangers(workers: list[DiscoveredFile]) -> dict[int, DiscoveredFile]:
    """The files with no rank, if every rank is there. Otherwise they may be ranks that lost their header."""
    ranks = defaultdict(set)
    for file in workers:
        if file.rank[0] is not None:
            ranks[file.world_size].add(file.rank[0])
    if not ranks or any(size is None or len(there) < size for size, there in ranks.items()):
        return {}
    return {id(file): file for file in workers if file.rank[0] is None}


def _nearest(file: DiscoveredFile, jobs: dict[int, list[DiscoveredFile]]) -> tuple[int, float | None]:
    """The span that was recorded closest in time, and how far apart that is, if known."""
    times = start_times([file, *(job[0] for job in jobs.values())])
    if len(times) < 2:
        return min(jobs, default=0), None
    gap, span = min((abs(time - times[0]), span) for span, time in zip(jobs, times[1:], strict=True))
    return span, gap


def _is_whole(job: list[DiscoveredFile], merged: DiscoveredFile) -> bool:
    """Whether nothing is lost by reading these files in place of the merged one."""
    size = job[0].world_size
    if size and merged.world_size not in (None, size):
        return False
    return len(job) >= size if size else len(job) > 1


def _add_spans(files: list[DiscoveredFile], first: int) -> None:
    """Spans after the job's own, so that choosing these files never pools them with it."""
    captures = [file for file in files if file.role == "graph capture"]
    for group in ([file for file in files if file.role not in ("merged", "graph capture")], captures):
        assign_spans(group)
        for file in group:
            file.set_span(first + file.span, file.span_source)
        first = max((file.span + 1 for file in group), default=first)
    for span, file in enumerate((file for file in files if file.role == "merged"), first):
        file.set_span(span, "file name")
