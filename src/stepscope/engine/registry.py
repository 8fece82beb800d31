"""The analyses. An entry here gives one its command, its help and its layout; modules load only when asked for."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepscope.model.answer import Schema


@dataclass(frozen=True)
class Option:
    name: str
    help: str
    type: type = str
    choices: tuple[str, ...] | None = None
    default: object = None
    repeats: bool = False
    metavar: str | None = None


@dataclass(frozen=True)
class Analysis:
    """Its module has `TABLES` and `per_trace(subject, **options)`, and may have `merge(answers, **options)`."""

    name: str
    help: str
    lists: tuple[str, ...]  # the tables that --sort, --search and --top apply to
    options: tuple[Option, ...] = ()
    layout: str | None = None  # a module of `stepscope.render`; without one, the tables are drawn in order
    top: int = 15  # rows that a terminal shows
    # Where a table can have millions of rows: how many its layout needs, passed to `per_trace` as `limit`.
    drawn_rows: int | None = None

    @property
    def module(self) -> ModuleType:
        return import_module(f"stepscope.analyses.{self.name}")


ANALYSES = {
    analysis.name: analysis
    for analysis in (
        Analysis(
            "summary",
            "what to fix, whether to trust the trace, the step time and where it goes",
            lists=("kernels", "ops"),
            options=(
                Option(
                    "source_root", "where findings may read .py files (default: the working directory)", metavar="DIR"
                ),
            ),
            layout="summary_screen",
            top=5,
        ),
        Analysis(
            "health",
            "every repair with its place in the file, and the trust checks",
            lists=("repairs",),
            layout="health_screen",
            drawn_rows=3,
            top=3,
        ),
        Analysis(
            "comms",
            "exposed communication, waiting against transfer, bandwidth, and the rank that comes last",
            lists=("overlap", "workers", "operations", "collectives"),
            layout="comms_screen",
            top=10,
        ),
        Analysis(
            "overview",
            "devices and versions; utilisation, SM efficiency, occupancy and tensor-core share",
            lists=("utilisation", "environment"),
        ),
        Analysis(
            "steps", "each step split into compute, communication, copies and idle time", lists=("steps",), top=20
        ),
        Analysis(
            "ops",
            "operators' calls and times, and the achieved rates of matmul, convolution and attention",
            lists=("ops", "roofline", "stages"),
            options=(
                Option(
                    "by",
                    "what to group by, beside the name",
                    choices=("name", "shapes", "stack"),
                    default="name",
                ),
                Option("peak_tflops", "the device's arithmetic peak, in 10^12 operations a second", float, metavar="N"),
                Option("peak_gbps", "the device's memory peak, in 10^9 bytes a second", float, metavar="N"),
            ),
        ),
        Analysis(
            "kernels",
            "kernels' times and launch shapes, launch delays, sequences worth fusing, and copies",
            lists=("kernels", "sequences", "copies"),
            options=(
                Option(
                    "by",
                    "what to group by",
                    choices=("name", "family", "operator", "launch"),
                    default="name",
                ),
            ),
        ),
        Analysis("idle", "the device's idle time, by what the host was doing", lists=("idle", "gaps")),
        Analysis(
            "phases",
            "data loading, forward, backward and optimizer, in total and per step; event types; your annotations",
            lists=("host_steps", "device_steps", "event_types", "event_phases", "annotations"),
            layout="phases_screen",
            top=10,
        ),
        Analysis(
            "modules",
            "the tree of the model's modules, with backward time credited to each",
            lists=("modules",),
            options=(
                Option("depth", "leave out modules nested deeper than this; 0 keeps the outermost", int, metavar="N"),
            ),
            layout="modules_screen",
            top=40,
        ),
        Analysis(
            "memory",
            "memory over time, the peak and what is alive at it, lifetimes, and growth per step",
            lists=("at_peak", "operators", "lifetimes"),
            drawn_rows=10_000,
            layout="memory_screen",
            top=6,
        ),
        Analysis(
            "path",
            "the critical path of a step, across ranks, by cause, operator and module",
            lists=("operators", "modules", "segments"),
        ),
        Analysis(
            "whatif",
            "what a change would buy, by replaying the trace with it",
            lists=("prediction",),
            options=(
                Option(
                    "scale",
                    "multiply the durations of events whose name fits a glob, or of family:NAME",
                    repeats=True,
                    metavar="PATTERN=FACTOR",
                ),
                Option(
                    "without", "remove data-loading, syncs, launch-overhead or stragglers", repeats=True, metavar="WHAT"
                ),
                Option("bandwidth", "multiply the speed of collectives' transfers", float, metavar="FACTOR"),
            ),
            layout="whatif_screen",
            top=10,
        ),
        Analysis("stragglers", "which rank the others wait for, how often, at what cost, and why", lists=("ranks",)),
        Analysis(
            "engines",
            "busy, overlapped and exposed time of each family of a device's engines, and of each node",
            lists=("nodes", "graphs"),
        ),
    )
}

# Where the tables of each command that answers are described: a module, and a name in it.
_TABLES = {name: (f"analyses.{name}", "TABLES") for name in ANALYSES} | {
    "diff": ("analyses.diff.tables", "TABLES"),
    "check": ("budget.verdict", "TABLES"),
    "ls": ("api.browsing", "FILES"),
    "find": ("api.browsing", "MATCHES"),
    "export": ("api.exporting", "FILES"),
    "report": ("api.exporting", "FILES"),
    "repair": ("api.repair", "REPAIRED"),
}
ANSWERING = tuple(_TABLES)


def tables_of(command: str) -> list["Schema"]:
    """For its help and the manual."""
    if command not in _TABLES:
        return []
    module, name = _TABLES[command]
    found = getattr(import_module(f"stepscope.{module}"), name)
    return list(found) if name == "TABLES" else [found]
