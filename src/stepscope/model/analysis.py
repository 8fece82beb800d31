"""The `Analysis` spec: everything that the command line, Python, the web app and reports know of one analysis."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from stepscope.model.errors import UsageError
from stepscope.model.inputs import TIMELINE, Input
from stepscope.model.lazy import Lazy as Lazy
from stepscope.model.message import say

if TYPE_CHECKING:
    from stepscope.model.answer import Answer, Schema
    from stepscope.model.subject import Subject
    from stepscope.render.markdown import MarkdownScreen
    from stepscope.render.page.charts import Chart
    from stepscope.render.page.context import Head, PageContext
    from stepscope.render.screen import Screen


class Menu(Enum):
    """The groups of the web app's menu, from the top."""

    FIRST = ""
    TIME = say("Where time goes")
    RESOURCES = say("Resources")
    ASK = say("Ask")
    FILES = say("Files")


class Option(NamedTuple):
    """A flag of the command, a keyword in Python and a field of the page's form."""

    name: str
    help: str
    type: type = str  # str, int, float or bool
    choices: tuple[str, ...] | None = None
    default: object = None
    repeats: bool = False
    metavar: str | None = None
    label: str = ""  # in the form; by default the name
    choice_labels: tuple[str, ...] = ()
    only_for: Input | None = None  # the form shows it only where there is this kind of input

    def check(self, value: Any) -> None:
        """Raises `UsageError` if it has choices and the value is not among them."""
        for each in value if self.repeats and isinstance(value, list | tuple) else [value]:
            if self.choices and each not in (*self.choices, self.default):
                raise UsageError(
                    say(
                        "{name} must be one of {choices}; not {each!r}",
                        name=self.name,
                        choices=", ".join(self.choices),
                        each=each,
                    )
                )


# A page never sets this one: which files may be read is for the server to say.
SOURCE_ROOT = Option("source_root", "where findings may read .py files (default: the working directory)", metavar="DIR")
# On a page this is the file's text, and never a path.
MODEL_CONFIG = Option(
    "model_config",
    "the model's config.json, in Hugging Face's format, for work that recorded no shapes",
    metavar="FILE",
    label=say("Text of config.json"),
)


def check_range(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not 1e-9 <= value <= 1e9:
            raise UsageError(say("--{flag} must be above 0, and at most 10^9", flag=name.replace("_", "-")))


def _count(name: str, description: str, label: str) -> Option:
    return Option(name, description, int, metavar="N", label=label)


SIZE_OPTIONS = (
    MODEL_CONFIG,
    _count("tensor_parallel", say("with a model config: the ranks that share each layer"), say("TP ranks")),
    _count("batch_size", say("with a model config and no serving marks: sequences a step"), say("Batch size")),
    _count("sequence_length", say("the tokens of each, in training or prefill"), say("Sequence length")),
    _count("kv_length", say("a decoding request's mean KV length, where no mark gives it"), say("KV length")),
)
PEAK_OPTIONS = (
    Option(
        "peak_tflops",
        "the device's arithmetic peak, in 10^12 operations a second",
        float,
        metavar="N",
        label=say("Peak TFLOP/s"),
    ),
    Option("peak_gbps", "the device's memory peak, in 10^9 bytes a second", float, metavar="N", label=say("Peak GB/s")),
)
_COMMON_FLAGS = {"run", "worker", "rank", "span", "steps", "top", "sort", "search", "table", "format", "lang", "limit"}
_COMMON_FLAGS |= {"paths", "command", "help", "no_cache", "scheduler", "strict", "page", "part"}
_USUAL_PLACES = {
    "tables": "compute.TABLES",
    "per_trace": "compute.per_trace",
    "merge": "compute.merge",
    "combine": "compute.combine",
    "split_replay": "compute.split_replay",
    "terminal": "terminal.draw",
    "gist": "terminal.gist",
    "doubt": "terminal.doubt",
    "gather": "other_inputs.gather",
    "charts": "page.draw_charts",
    "head": "page.draw_head",
}


@dataclass(frozen=True, kw_only=True)
class Output:
    """The tables that a command answers with, and how they are printed."""

    tables: "Sequence[Schema] | Lazy" = ()
    terminal: "Callable[[Screen, Answer, int | None], None] | None" = None  # by default, the tables in order
    top: int | None = None  # rows that a terminal shows
    markdown: "Callable[[MarkdownScreen, Answer, int | None], None] | None" = None  # by default, as in a terminal
    tables_in_notebook: bool = False  # a notebook shows HTML tables, even though there is a terminal layout
    json_is_rows: bool = False  # JSON holds the rows of its one table, and nothing around them

    @property
    def schemas(self) -> "list[Schema]":
        tables = self.tables.load() if isinstance(self.tables, Lazy) else self.tables
        return list(tables) if isinstance(tables, Sequence) else [tables]


@dataclass(frozen=True, kw_only=True)
class Analysis(Output):
    """`per_trace(subject, **options)` runs on each trace, and `merge(results, **options)` on each recording's results.

    Without `merge`, `per_trace` returns an `Answer`, and the traces' tables are concatenated.

    Many results are merged as a tree, if there is a `combine(results, **options)`. It turns those of neighbouring
    traces into one result of the same type, and must be associative: `merge` answers the same with it as without.
    """

    name: str
    help: str
    per_trace: Callable[..., Any]
    merge: "Callable[..., Answer] | None" = None
    combine: Callable[..., Any] | None = None
    # For one that replays: takes a result, and gives it without its graph, its `Rank` or None, and `Outline.traits`. In
    # a large job only some results then reach `merge` whole, and it is told which by the keyword `representatives`.
    split_replay: Callable[[Any], tuple[Any, Any, dict[str, float]]] | None = None
    options: tuple[Option, ...] = ()
    reads: tuple[Input, ...] = (TIMELINE,)  # it is given no other kind of input
    # For the command of an input that is not a timeline: its answer in a sentence, and why that may be incomplete.
    gist: "Callable[[Answer], str] | None" = None
    doubt: "Callable[[Answer], str | None] | None" = None
    # Adds to a recording's answer those of the commands that read its other inputs.
    gather: "Callable[[Answer, Sequence[tuple[Input, Analysis, Answer]]], Answer] | None" = None
    long_tables: tuple[str, ...] = ()  # those that --sort, --search and --top apply to; by default all
    top: int | None = 15
    strict_table: str | None = None  # with --strict, a row in it fails the command

    # Where a table can have millions of rows: how many a drawing needs. It is passed as the option `limit`.
    terminal_limit: int | None = None
    page_limit: int | None = None

    title: str = ""  # of its page and its section in reports; by default the name
    menu: tuple[Menu, int] = (Menu.RESOURCES, 1000)  # the group, and the place in it; ours are 10 apart
    needs: "Callable[[Subject], str | None] | None" = None  # if every trace gives a reason, the menu folds its page
    charts: "Callable[[Answer, PageContext], Iterable[Chart | None]] | None" = None
    head: "Callable[[Answer, PageContext], Head] | None" = None
    form: str | None = None  # the path of a template that replaces the form made from the options
    is_live: bool = False  # its page is drawn again whenever its files change
    reported_from: int | None = 1  # reports and workbooks hold it from this many traces; None for never

    @classmethod
    def in_package(cls, package: str, /, *, has: Iterable[str] = (), **fields: Any) -> Self:
        """The analysis named after `package`, laid out as `_USUAL_PLACES` says. `has` lists its optional parts.

        `needs` may be the name of a function in `analyses/needs.py`.
        """
        parts: dict[str, Any] = {part: Lazy(package, _USUAL_PLACES[part]) for part in ("tables", "per_trace", *has)}
        if isinstance(needs := fields.get("needs"), str):
            fields["needs"] = Lazy("stepscope.analyses", f"needs.{needs}")
        return cls(name=package.rpartition(".")[2], **parts, **fields)

    def check(self) -> None:
        """Raises `ValueError` for a spec that no front could show."""
        if not (self.name.replace("-", "_").isidentifier() and self.help and self.tables):
            raise ValueError(f"the analysis {self.name!r} needs a one-word name, help and tables")
        if taken := _COMMON_FLAGS.intersection(option.name for option in self.options):
            raise ValueError(f"every command already has the option {min(taken)!r}")

    def takes(self, kind: Input) -> bool:
        return bool(self.gather) or kind in self.reads

    @property
    def page_title(self) -> str:
        return self.title or self.name.replace("_", " ").capitalize()

    def page_options(self, source_root: str | None) -> dict[str, Any]:
        """The options of a page or a report on which the user has chosen nothing."""
        options = {each.name: source_root if each == SOURCE_ROOT else each.default for each in self.options}
        return options | ({"limit": self.page_limit} if self.page_limit else {})
