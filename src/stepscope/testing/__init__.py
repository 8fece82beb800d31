"""Assertions for your own tests: on the order of events or text, and on `~~~ <--- HERE` highlights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepscope.testing.file_check import FileCheck
    from stepscope.testing.highlights import assert_highlighted, raises_with_highlight
    from stepscope.testing.plugin import stepscope_profile

__all__ = ["FileCheck", "assert_highlighted", "raises_with_highlight", "stepscope_profile"]

# Names load on first use, since every start of pytest imports this package.
_HOMES = {
    "FileCheck": "file_check",
    "assert_highlighted": "highlights",
    "raises_with_highlight": "highlights",
    "stepscope_profile": "plugin",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
