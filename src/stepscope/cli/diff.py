"""`diff`: its flags, and reading its two sides."""

from argparse import ArgumentParser, Namespace

from stepscope.model.errors import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] BEFORE AFTER"
    parser.add_argument(
        "sides",
        metavar="BEFORE AFTER",
        nargs="*",
        help="each a file, directory, glob or URL; every recording in one counts as a run of that side",
    )
    for side in ("before", "after"):
        parser.add_argument(
            f"--{side}",
            metavar="PATH",
            nargs="+",
            action="extend",
            default=[],
            help=f"runs for {side.upper()}, in its place or beside it",
        )
    parser.add_argument(
        "--fail-above", metavar="PERCENT", help="exit with 1 if surely slower, by more than this, such as 5%%"
    )
    parser.add_argument("--allow-inconclusive", action="store_true", help="pass the gate when there is no interval")
    parser.add_argument("-o", "--output", metavar="OUT", help="also write a report, NAME.html or NAME.xlsx")


def sides_of(options: Namespace) -> tuple[list[str], list[str]]:
    before, after = options.sides[:1] + options.before, options.sides[1:] + options.after
    if len(options.sides) not in (0, 2) or not before or not after:
        raise UsageError("diff takes BEFORE and AFTER; for several runs, quote a glob or use --before and --after")
    return before, after
