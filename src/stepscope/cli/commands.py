"""What each command does with its parsed flags. Flags are checked before any trace is read."""

import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext

from stepscope.api.result import Result
from stepscope.api.run import Run
from stepscope.api.shaping import shaped
from stepscope.cli.printing import print_answer, warn_of_unread
from stepscope.cli.progress import ReadProgress
from stepscope.cli.reading import Reader, roots_of
from stepscope.engine.dask_executor import DaskExecutor, connected
from stepscope.engine.registry import ANALYSES
from stepscope.engine.trace_set import per_trace_function
from stepscope.model.analysis import Lazy
from stepscope.model.answer import Answer
from stepscope.model.errors import UsageError
from stepscope.model.message import say
from stepscope.render.messages import chosen_language
from stepscope.sources.cache import Cache
from stepscope.sources.listing import open_source
from stepscope.sources.memory_bound import streaming

_DRAWN = ("table", "markdown")


def execute(options: Namespace) -> int:
    options.lang = chosen_language(options.lang)
    cache = None if getattr(options, "no_cache", True) else Cache(writes_behind=True)
    address = getattr(options, "scheduler", None)
    with connected(address) if address else nullcontext() as client, ReadProgress() as progress:
        reader = Reader(options, cache, progress, client and DaskExecutor(client))
        answer = _COMMANDS.get(options.command, _analysis)(options, reader)
    has_unread = warn_of_unread(answer, options.lang)
    try:
        with streaming():
            print_answer(answer, options)
        sys.stdout.flush()
    finally:
        if cache:  # also after `| head`
            cache.flush()
    is_damaged = getattr(options, "strict", False) and (
        has_unread or len(answer[ANALYSES[options.command].strict_table or ""])
    )
    return int(answer.passed is False or bool(is_damaged))


def _analysis(options: Namespace, reader: Reader) -> Answer:
    analysis = ANALYSES[options.command]
    settings = {option.name: getattr(options, option.name) for option in analysis.options}
    is_drawn = options.format in _DRAWN
    if analysis.terminal_limit and is_drawn and not (options.table or options.sort or options.search):
        settings["limit"] = max(options.top or 0, analysis.terminal_limit)
    flags = {"sort": options.sort, "search": options.search, "top": None if is_drawn else options.top}
    module = analysis.per_trace.module if isinstance(analysis.per_trace, Lazy) else None
    traces = reader.load(
        precompute=per_trace_function(analysis, settings), needs=_modules_after_reading(options, module)
    )
    return Run(traces)._analyse(options.command, flags, **settings)._answer


def _sql(options: Namespace, reader: Reader) -> Answer:
    traces = reader.load(needs=_modules_after_reading(options, "stepscope.sql.query"))
    return _cut(Run(traces).sql(options.query), options)


def _check(options: Namespace, reader: Reader) -> Answer:
    from stepscope.api.checking import check

    result = check(reader.load, options.budget, options.junit, options.lang)
    return result._answer if options.format in _DRAWN else _cut(result, options)


def _diff(options: Namespace, reader: Reader) -> Answer:
    from stepscope.analyses.diff.profile import profile_of
    from stepscope.api.diffing import diff, gate_of
    from stepscope.api.reporting import report_diff, report_form

    sides = options.sides[:1] + options.before, options.sides[1:] + options.after
    if len(options.sides) not in (0, 2) or not all(sides):
        raise UsageError(say("diff takes BEFORE and AFTER; for several runs, quote a glob or use --before and --after"))
    gate = gate_of(options.fail_above, options.allow_inconclusive, options.fail_if_unsure)
    if options.output:
        report_form(options.output)
    before, after = (reader.load(paths, precompute=profile_of) for paths in sides)
    answer = diff(before, after, gate)
    if options.output:
        report_diff(answer, options.output, options.lang, before, after)
    moved = [table.schema.name for table in answer.tables if table.schema.name.startswith("moved_")]
    return shaped(answer, moved, None, None, options.top if options.format in ("json", "csv") else None)


def _ls(options: Namespace, reader: Reader) -> Answer:
    from stepscope.api.browsing import list_traces

    return _cut(list_traces(roots_of(options.paths), reader.selection, reader.cache), options)


def _find(options: Namespace, reader: Reader) -> Answer:
    from stepscope.api.browsing import find_traces

    wanted = (options.name, options.contains, options.all_files)
    return _cut(find_traces(roots_of(options.paths), reader.selection, reader.cache, *wanted), options)


def _export(options: Namespace, reader: Reader) -> Answer:
    from stepscope.api.exporting import export, form_of, kinds_of

    form, _ = form_of(options.output, options.form, options.time), kinds_of(options.kind)
    return _cut(export(reader.load(), options.output, form, options.kind, options.time), options)


def _report(options: Namespace, reader: Reader) -> Answer:
    from stepscope.api.reporting import report, report_form

    report_form(options.output)
    given = {key: getattr(options, key) for key in ("model_config", "peak_tflops", "peak_gbps")}
    return report(reader.load(), options.output, options.lang, options.source_root, **given)._answer


def _repair(options: Namespace, reader: Reader) -> Answer:
    from stepscope.api.repair import repair_source

    source = open_source(options.path)
    return _cut(repair_source(source, options.output, reader.progress.start(source.size)), options)


_COMMANDS: dict[str, Callable[[Namespace, Reader], Answer]] = {
    "sql": _sql,
    "check": _check,
    "diff": _diff,
    "ls": _ls,
    "find": _find,
    "export": _export,
    "report": _report,
    "repair": _repair,
}


def _modules_after_reading(options: Namespace, own: str | None) -> list[str]:
    drawing = "stepscope.render.screen" if options.format in _DRAWN else None
    return [module for module in ("numpy.ma", own, drawing) if module]


def _cut(result: Result, options: Namespace) -> Answer:
    """Markdown cuts for itself, and says so."""
    return shaped(result._answer, (), None, None, None if options.format == "markdown" else options.top)
