"""What each command does with its parsed flags."""

import os
import re
import sys
import threading
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import replace
from glob import glob
from importlib import import_module
from typing import Any

from stepscope.api.cluster import Cluster, connected
from stepscope.api.registry import ANALYSES
from stepscope.api.result import Result
from stepscope.api.run import Run
from stepscope.api.selection import Choices, Selection
from stepscope.api.shaping import shaped
from stepscope.api.trace_set import NOT_READ, TraceSet, question_of
from stepscope.cli.progress import ReadProgress
from stepscope.model.answer import Answer
from stepscope.model.display import printable
from stepscope.render import data
from stepscope.render.messages import chosen_language, localised
from stepscope.sources.cache import Cache
from stepscope.sources.listing import open_source

_LONG_READ_BYTES = 1 << 20


def execute(options: Namespace) -> int:
    language = chosen_language(options.lang)
    if options.command == "serve":
        from stepscope.cli.serve import serve

        return serve(options, [_root(path) for path in options.paths], language)
    cache = None if getattr(options, "no_cache", True) else Cache(writes_behind=True)
    address = getattr(options, "scheduler", None)
    with connected(address) if address else nullcontext() as client, ReadProgress() as progress:
        result = _answer(options, cache, progress, client and Cluster(client))
    unread = [note for note in result._answer.notes if note.startswith(NOT_READ)]
    for note in unread:
        print(f"stepscope: warning: {printable(note.removeprefix(NOT_READ))}", file=sys.stderr)
    _print(result._answer, options, language)
    if cache:
        sys.stdout.flush()
        cache.flush()
    is_damaged = getattr(options, "strict", False) and (unread or result.rows("damage"))
    return int(result.passed is False or bool(is_damaged))


def _root(argument: str) -> tuple[str | None, str]:
    """`NAME=PATH`, unless that is itself a path, as `lr=0.1/` and `lr=*` are."""
    named = re.fullmatch(r"([^/=]+)=(.+)", argument)
    if not named or os.path.lexists(argument) or glob(argument):
        return None, argument
    return named[1], named[2]


def _answer(options: Namespace, cache: Cache | None, progress: ReadProgress, cluster: Cluster | None) -> Result:
    if options.command == "repair":
        from stepscope.api.repair import repair_source

        source = open_source(options.path)
        return repair_source(source, options.output, progress.expect(source.size))

    choices: Any = {key: getattr(options, key, None) for key in Choices.__annotations__}
    selection = Selection.of(choices)
    if options.command == "diff":
        return _diff(options, selection, cache, progress, cluster)

    roots = [_root(path) for path in options.paths]
    if options.command in ("ls", "find"):
        from stepscope.api.browsing import find_traces, list_traces

        if options.command == "ls":
            return _cut(list_traces(roots, selection, cache), options)
        return _cut(find_traces(roots, selection, cache, options.name, options.contains, options.all_files), options)

    def expect(total_bytes: int) -> ReadProgress:
        if total_bytes > _LONG_READ_BYTES:
            threading.Thread(target=_import_ahead, args=(options,), daemon=True).start()
        return progress.expect(total_bytes)

    if options.command == "export":
        from stepscope.api.exporting import export, form_of, kinds_of

        # A slip in the flags should not cost a long read.
        form, _ = form_of(options.output, options.form, options.time), kinds_of(options.kind)
        traces = TraceSet.load(roots, selection, cache, progress.expect)
        return _cut(export(traces, options.output, form, options.kind, options.time), options)

    if options.command == "check":
        from stepscope.api.checking import check

        def load() -> TraceSet:
            return TraceSet.load(roots, selection, cache, progress.expect)

        result = check(load, options.budget, options.junit, chosen_language(options.lang))
        return result if options.format == "table" else _cut(result, options)

    if options.command == "report":
        from stepscope.api.reporting import report, report_form

        report_form(options.output)
        traces = TraceSet.load(roots, selection, cache, progress.expect, cluster=cluster)
        return report(traces, options.output, chosen_language(options.lang), options.source_root)

    if options.command == "sql":
        return _cut(Run(TraceSet.load(roots, selection, cache, expect)).sql(options.query), options)
    analysis = ANALYSES[options.command]
    settings = {option.name: getattr(options, option.name) for option in analysis.options}
    is_drawn = options.format == "table"
    if analysis.drawn_rows and is_drawn and not (options.table or options.sort or options.search):
        settings["limit"] = max(options.top or 0, analysis.drawn_rows)
    flags = {"sort": options.sort, "search": options.search, "top": None if is_drawn else options.top}
    question = question_of(analysis, settings)
    run = Run(TraceSet.load(roots, selection, cache, expect, only_question=question, cluster=cluster))
    return run._analyse(options.command, flags, **settings)


def _diff(
    options: Namespace, selection: Selection, cache: Cache | None, progress: ReadProgress, cluster: Cluster | None
) -> Result:
    from stepscope.analyses.diff.profile import profile_of
    from stepscope.api.diffing import diff, gate_of
    from stepscope.api.reporting import report_diff, report_form
    from stepscope.cli.diff import sides_of

    sides, gate = sides_of(options), gate_of(options.fail_above, options.allow_inconclusive)
    if options.output:
        report_form(options.output)
    before, after = (
        TraceSet.load(
            [*map(_root, paths)], selection, cache, progress.expect, only_question=profile_of, cluster=cluster
        )
        for paths in sides
    )
    answer = diff(before, after, gate)
    if options.output:
        report_diff(answer, options.output, chosen_language(options.lang), before, after)
    moved = [table.schema.name for table in answer.tables if table.schema.name.startswith("moved_")]
    return Result(shaped(answer, moved, None, None, options.top if options.format in ("json", "csv") else None), "diff")


def _import_ahead(options: Namespace) -> None:
    """The scan holds no lock on Python, so what comes after it can load on another core meanwhile."""
    names = ["numpy.ma", f"stepscope.analyses.{options.command}"]
    for name in [*names, "stepscope.render.screen"] if options.format == "table" else names:
        import_module(name)


def _cut(result: Result, options: Namespace) -> Result:
    names = [table.schema.name for table in result._answer.tables]
    return Result(shaped(result._answer, names, None, None, options.top), options.command)


def _print(answer: Answer, options: Namespace, language: str) -> None:
    if options.format == "table":
        answer = replace(answer, notes=[note for note in answer.notes if not note.startswith(NOT_READ)])
    result = Result(answer, options.command, language)
    if options.format == "table":
        result._draw(sys.stdout, options.table, options.top)
    elif options.format == "markdown":
        from stepscope.render.diff_markdown import as_markdown

        sys.stdout.write(as_markdown(answer, language, options.top))
    elif options.format == "csv":
        sys.stdout.write(result.to_csv(options.table))
    elif options.command == "sql":
        print(data.as_json(result.rows(options.table)))
    else:
        answer = replace(answer, tables=[result._table(options.table)]) if options.table else answer
        print(data.as_json(data.as_dict(localised(answer, language))))
