"""The analyses. An entry here gives one its command, its help and its layout; modules load only when asked for."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType


@dataclass(frozen=True)
class Option:
    name: str
    help: str
    type: type = str
    choices: tuple[str, ...] | None = None
    default: object = None


@dataclass(frozen=True)
class Analysis:
    """Its module has `TABLES` and `per_trace(subject, **options)`, and may have `merge(answers, **options)`."""

    name: str
    help: str
    lists: tuple[str, ...]  # the tables that --sort, --search and --top apply to
    options: tuple[Option, ...] = ()
    layout: str | None = None  # a module of `stepscope.render`; without one, the tables are drawn in order
    top: int = 15  # rows that a terminal shows

    @property
    def module(self) -> ModuleType:
        return import_module(f"stepscope.analyses.{self.name}")


ANALYSES = {
    analysis.name: analysis
    for analysis in (
        Analysis(
            "summary",
            "what was profiled, whether to trust it, the step time and where it goes",
            lists=("kernels", "ops"),
            layout="summary_screen",
            top=5,
        ),
        Analysis(
            "health",
            "every repair with its place in the file, and the trust checks",
            lists=("repairs",),
            layout="health_screen",
            top=3,
        ),
        Analysis(
            "engines",
            "busy, overlapped and exposed time of each family of a device's engines, and of each node",
            lists=("nodes", "graphs"),
        ),
    )
}
