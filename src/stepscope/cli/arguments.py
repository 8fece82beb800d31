"""The commands and their flags. argparse, because Typer alone would add a third to the time of a cached answer."""

import argparse
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from stepscope import __version__
from stepscope.engine.registry import ANALYSES, BUILT_IN, output_of
from stepscope.model.analysis import MODEL_CONFIG, PEAK_OPTIONS, SOURCE_ROOT, Option
from stepscope.model.display import printable
from stepscope.model.errors import message_of
from stepscope.model.message import recognised, say

_EPILOG = "Exit status: 0 done, also after repairs; 1 a check failed; 2 bad usage or unreadable input."
_NO_CACHE = Option("no_cache", "neither read nor write the cache", bool, default=False)
_SCHEDULER = Option(
    "scheduler", "run on a Dask cluster: tcp://HOST:PORT, or its scheduler file NAME.json", metavar="ADDRESS"
)
_LANGUAGE = Option("lang", "en or zh (default: $STEPSCOPE_LANG, or else en)", metavar="LANG")


class _Parser(argparse.ArgumentParser):
    commands: Mapping[str, argparse.ArgumentParser]

    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)

    def format_help(self) -> str:
        lines = [super().format_help()]
        for schema in output_of(self.prog.rpartition(" ")[2]).schemas:
            lines.append(f"table {schema.name}: {schema.description}")
            lines += [*(f"  {column.name:21} {column.description}" for column in schema.columns), ""]
        return "\n".join(lines)

    def error(self, message: str) -> NoReturn:
        # argparse has made plain text of what a flag's own parser said.
        failure = sys.exception()
        if isinstance(failure, argparse.ArgumentError) and isinstance(failure.__context__, argparse.ArgumentTypeError):
            message = say("argument {name}: {cause}", name=failure.argument_name, cause=message_of(failure.__context__))
        raise _Complaint(self, message)


class _Complaint(Exception):
    """Its arguments are the parser, and what is wrong with the command line."""


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    try:
        return _parse(arguments)
    except _Complaint as complaint:
        from stepscope.cli.language import ARGPARSE_COMPLAINTS, translated

        parser, message = complaint.args
        told = printable(translated(recognised(message, ARGPARSE_COMPLAINTS), arguments))
        hint = translated(say("See `{program} --help`.", program=parser.prog), arguments)
        print(f"{parser.prog}: {told}\n{hint}", file=sys.stderr)
        raise SystemExit(2) from None


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    word = arguments[0] if arguments else ""
    parser = build_parser([word], others=False) if word in BUILT_IN else build_parser([])
    if word not in parser.commands:  # only help, a slip or a plug-in's command needs every analysis to be imported
        parser = build_parser()
    # Flags may stand between paths, or before a query. argparse allows that only to a parser without subcommands,
    # and not to one that passes the rest of the line on.
    command = parser.commands.get(word)
    if command and all(action.nargs != argparse.REMAINDER for action in command._actions):
        return command.parse_intermixed_args(arguments[1:], argparse.Namespace(command=word))
    if arguments and not word.startswith("-") and not command:
        from stepscope.model.spelling import nearest

        meant = f"summary {word}" if os.path.exists(word) else nearest(word, parser.commands, 0.6)
        hint = say("; did you mean `stepscope {meant}`?", meant=meant) if meant else ""
        parser.error(say("there is no command {word!r}{hint}", word=word, hint=hint))
    return parser.parse_args(arguments or ["--help"])


def build_parser(analyses: Iterable[str] = ANALYSES, *, others: bool = True) -> _Parser:
    """With `others`, it has the commands that are not analyses too."""
    parser = _Parser(
        prog="stepscope",
        description="Opens profiler traces, and says why the step is slow. Start with `stepscope summary PATH`; "
        "to get a trace, run `stepscope record -- train.py`.",
        epilog=_EPILOG,
    )
    parser.add_argument("--version", action="version", version=f"stepscope {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parser.commands = commands.choices

    def command(name: str, summary: str, epilog: str = _EPILOG) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary.replace("%", "%%"), description=f"{summary[0].upper()}{summary[1:]}.", epilog=epilog
        )

    for analysis in (ANALYSES[name] for name in analyses):
        each = command(analysis.name, analysis.help)
        _add_input(each)
        _add_options(each, *analysis.options)
        if table := analysis.strict_table:
            each.add_argument("--strict", action="store_true", help=f"exit with 1 if there is any {table}")
        _add_options(each, _SCHEDULER)
        _add_output(each, shaping=True)
    if not others:
        return parser

    from stepscope.cli import attach, mcp, record, serve, watch

    each = command("sql", "a DuckDB query over the trace's tables")
    _add_input(each)
    example = "such as 'select kind, count(*) from events group by 1'; 'show tables' lists them"
    each.add_argument("query", metavar="QUERY", help=example)
    _add_output(each)

    each = command("check", "hold traces to a budget of limits, and fail if one is breached or cannot be measured")
    _add_input(each)
    each.add_argument("--budget", metavar="FILE", required=True, help="a TOML file of limits")
    each.add_argument("--junit", metavar="FILE", help="also write the verdicts as JUnit XML")
    _add_output(each)

    each = command("ls", "list runs, workers, spans, formats and sizes, without reading whole files")
    _add_input(each, reads=False)
    _add_output(each)

    each = command("find", "list the traces whose file name and event names match, in any case")
    _add_input(each, reads=False)
    each.add_argument("--name", metavar="PART", help="a part of the file's name")
    each.add_argument("--contains", metavar="TEXT", help="a part of some event's name")
    each.add_argument("--all-files", action="store_true", help="search logs, graph dumps and other files too, as text")
    _add_output(each)

    each = command("export", "write Chrome JSON for Perfetto, folded stacks for flame graphs, or Parquet tables")
    _add_input(each)
    _add_destination(
        each, "NAME.json or NAME.json.gz; NAME.folded or NAME.txt; for Parquet a directory, NAME/ or NAME.parquet"
    )
    each.add_argument("--as", dest="form", choices=("chrome", "folded", "parquet"), help="the form, whatever OUT is")
    each.add_argument(
        "--kind", metavar="KIND", action="append", help="only events of these kinds, such as op,kernel; may be repeated"
    )
    each.add_argument("--time", choices=("host", "device"), help="whose time folded stacks hold (default: host)")
    _add_output(each)

    each = command("diff", "how much slower or faster the step became, how surely, and why")
    _add_comparison(each)
    _add_options(each, _NO_CACHE)
    _add_selection(each)
    _add_options(each, _SCHEDULER)
    _add_output(each)

    each = command("serve", "a web app with every answer and a timeline, for traces as they appear")
    _add_paths(each)
    _add_options(each, *serve.OPTIONS, SOURCE_ROOT, _LANGUAGE)
    each.set_defaults(_handler=serve.serve)

    each = command("mcp", "every answer as a tool for coding agents: an MCP server over stdio")
    _add_paths(each)
    _add_options(each, *mcp.OPTIONS, SOURCE_ROOT)
    each.set_defaults(_handler=mcp.serve)

    each = command("report", "write every answer to one HTML page or workbook")
    _add_input(each)
    _add_destination(each, "NAME.html or NAME.xlsx")
    _add_options(each, SOURCE_ROOT, MODEL_CONFIG, *PEAK_OPTIONS, _SCHEDULER)
    _add_output(each)

    each = command("repair", "write a damaged trace again as strictly valid JSON")
    each.add_argument("path", metavar="FILE", help="a JSON trace, compressed or not; a path or URL")
    _add_destination(each, "the file to write, with gzip if it ends in .gz")
    _add_output(each)
    record.add_arguments(
        command("record", "profile a program without changing it, and summarise the result", record.EXIT_STATUS)
    )
    watch.add_arguments(
        command("watch", "log every step of a whole run, and capture a trace when it slows down", watch.EXIT_STATUS)
    )
    attach.add_arguments(
        command("attach", "take a trace from a running job, or else sample its Python stacks", attach.EXIT_STATUS)
    )
    return parser


def _add_options(parser: "argparse._ActionsContainer", *options: Option) -> None:
    for option in options:
        flag, text = f"--{option.name.replace('_', '-')}", option.help.replace("%", "%%")
        if option.type is bool:
            parser.add_argument(flag, action="store_true", default=option.default, help=text)
            continue
        parser.add_argument(
            flag,
            type=option.type,
            choices=option.choices,
            default=option.default,
            help=text + " (default: %(default)s)" * bool(option.default) + "; may be repeated" * option.repeats,
            action="append" if option.repeats else "store",
            metavar=option.metavar,
        )


def _add_destination(parser: argparse.ArgumentParser, text: str, *, required: bool = True) -> None:
    parser.add_argument("-o", "--output", metavar="OUT", required=required, help=text)


def _add_comparison(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] BEFORE AFTER"
    text = "each a file, directory, glob or URL; every recording in one counts as a run of that side"
    parser.add_argument("sides", metavar="BEFORE AFTER", nargs="*", help=text)
    for side in ("before", "after"):
        text = f"runs for {side.upper()}, in its place or beside it"
        parser.add_argument(f"--{side}", metavar="PATH", nargs="+", action="extend", default=[], help=text)
    _add_options(
        parser,
        Option("fail_above", "exit with 1 if surely slower, by more than this, such as 5%", metavar="PERCENT"),
        Option("allow_inconclusive", "pass the gate when there is no interval", bool, default=False),
        Option("fail_if_unsure", "fail the gate unless such a slowdown is ruled out", bool, default=False),
    )
    _add_destination(parser, "also write a report, NAME.html or NAME.xlsx", required=False)


def _add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", metavar="PATH", nargs="+", help="a file, directory, glob or URL; NAME=PATH names its run"
    )
    _add_options(parser, _NO_CACHE)


def _add_input(parser: argparse.ArgumentParser, *, reads: bool = True) -> None:
    """Paths and selection. `reads` says that the command reads whole traces, and so takes --steps."""
    _add_paths(parser)
    _add_selection(parser, steps=reads)
    parser.set_defaults(reads_traces=reads)


def _add_selection(parser: argparse.ArgumentParser, *, steps: bool = True) -> None:
    group = parser.add_argument_group(
        "selection", "Each may be repeated. Names may be globs; numbers may be 0,2-5 or 5-."
    )
    for name, kind in (("run", "NAME"), ("worker", "NAME"), ("rank", "N"), ("span", "N")):
        group.add_argument(f"--{name}", metavar=kind, action="append", help=f"only this {name}")
    if steps:
        group.add_argument(
            "--steps", metavar="N", action="append", help="only these steps, and the events that they own"
        )


def _add_output(parser: argparse.ArgumentParser, *, shaping: bool = False) -> None:
    group = parser.add_argument_group("output")
    formats = ["table", "json", "csv", "markdown"]
    group.add_argument("--format", choices=formats, default="table", help="how to print (default: table)")
    group.add_argument("--table", metavar="NAME", help="print only this table; CSV defaults to the first")
    group.add_argument(
        "--top", metavar="N", type=_positive, help="keep N rows of long tables; without it, JSON and CSV hold every row"
    )
    _add_options(group, _LANGUAGE)
    if shaping:
        group.add_argument(
            "--sort", metavar="COLUMN", help="sort by a column; add :asc or :desc to choose the direction"
        )
        group.add_argument("--search", metavar="TEXT", help="keep the rows that contain TEXT, in any case")


def _positive(text: str) -> int:
    if not text.isdecimal() or len(text) > 18 or int(text) < 1:
        raise argparse.ArgumentTypeError(say("expected a whole number from 1, not {text!r}", text=text))
    return int(text)
