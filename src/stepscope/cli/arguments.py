"""The commands and their flags. argparse, because Typer alone would add a third to the time of a cached answer."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from stepscope import __version__
from stepscope.api.registry import ANALYSES
from stepscope.model.display import printable

_EPILOG = "Exit status: 0 done, also after repairs; 1 a check failed; 2 bad usage or unreadable input."


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)

    def format_help(self) -> str:
        analysis = ANALYSES.get(self.prog.rpartition(" ")[2])
        lines = [super().format_help()]
        for schema in analysis.module.TABLES if analysis else ():
            lines.append(f"table {schema.name}: {schema.description}")
            lines += [*(f"  {column.name:22}{column.description}" for column in schema.columns), ""]
        return "\n".join(lines)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\nSee `{self.prog} --help`.\n")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    return build_parser().parse_args(arguments or ["--help"])


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="stepscope", description="Opens profiler traces, and says where the step's time goes.", epilog=_EPILOG
    )
    parser.add_argument("--version", action="version", version=f"stepscope {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=_EPILOG
        )

    for analysis in ANALYSES.values():
        each = command(analysis.name, analysis.help)
        _add_input(each)
        for option in analysis.options:
            each.add_argument(
                f"--{option.name.replace('_', '-')}",
                type=option.type,
                choices=option.choices,
                default=option.default,
                help=option.help,
            )
        if analysis.name == "health":
            each.add_argument("--strict", action="store_true", help="exit with 1 if there is any damage")
        _add_output(each, shaping=True)

    each = command("sql", "a DuckDB query over the trace's tables")
    _add_input(each)
    each.add_argument("query", metavar="QUERY", help="for example 'select kind, count(*) from events group by 1'")
    _add_output(each)

    each = command("repair", "write a damaged trace again as strictly valid JSON")
    each.add_argument("path", metavar="IN", help="a JSON trace, compressed or not")
    each.add_argument(
        "-o", "--output", metavar="OUT", required=True, help="the file to write, with gzip if it ends in .gz"
    )
    _add_output(each)
    return parser


def _add_input(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a trace file")
    parser.add_argument("--no-cache", action="store_true", help="neither read nor write the cache")


def _add_output(parser: argparse.ArgumentParser, *, shaping: bool = False) -> None:
    group = parser.add_argument_group("output")
    group.add_argument(
        "--format", choices=("table", "json", "csv"), default="table", help="how to print (default: table)"
    )
    group.add_argument("--table", metavar="NAME", help="print only this table; CSV defaults to the first")
    group.add_argument(
        "--top", metavar="N", type=_positive, help="keep N rows; otherwise only a terminal cuts long tables"
    )
    if shaping:
        group.add_argument(
            "--sort", metavar="COLUMN", help="sort by a column; add :asc or :desc to choose the direction"
        )
        group.add_argument("--search", metavar="TEXT", help="keep the rows that contain TEXT, in any case")


def _positive(text: str) -> int:
    if not text.isdecimal() or len(text) > 18 or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)
