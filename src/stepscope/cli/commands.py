"""What each command does with its parsed flags."""

import sys
from argparse import Namespace
from dataclasses import replace

from stepscope.api.registry import ANALYSES
from stepscope.api.result import Result
from stepscope.api.run import Run
from stepscope.api.shaping import shaped
from stepscope.cli.progress import ReadProgress
from stepscope.render import data
from stepscope.sources.source import Source


def execute(options: Namespace) -> int:
    with ReadProgress() as progress:
        result = _answer(options, progress)
    _print(result, options)
    return int(bool(getattr(options, "strict", False) and result.rows("damage")))


def _answer(options: Namespace, progress: ReadProgress) -> Result:
    source = Source(options.path)
    progress.total = source.size
    if options.command == "repair":
        from stepscope.api.repair import repair_source

        return repair_source(source, options.output, progress)
    run = Run(source, not options.no_cache, progress)
    if options.command == "sql":
        return Result(shaped(run.sql(options.query)._answer, ["result"], None, None, options.top), "sql")
    analysis = ANALYSES[options.command]
    settings = {option.name: getattr(options, option.name) for option in analysis.options}
    has_own_layout = options.format == "table" and not options.table
    if options.command == "health" and has_own_layout and not (options.sort or options.search):
        settings["limit"] = options.top or analysis.top  # a damaged file can need a million excerpts
    return run._analyse(
        options.command, options.sort, options.search, None if has_own_layout else options.top, **settings
    )


def _print(result: Result, options: Namespace) -> None:
    if options.format == "table":
        result._draw(sys.stdout, options.table, options.top)
    elif options.format == "csv":
        sys.stdout.write(result.to_csv(options.table))
    elif options.command == "sql":
        print(data.as_json(result.rows(options.table)))
    else:
        answer = replace(result._answer, tables=[result._table(options.table)]) if options.table else result._answer
        print(data.as_json(data.as_dict(answer)))
