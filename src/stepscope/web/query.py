"""A request's parameters, as checked values."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import overload

from stepscope.model.errors import UsageError
from stepscope.render.messages import LANGUAGES


class Query:
    """An empty parameter counts as absent, as forms send those."""

    def __init__(self, pairs: Iterable[tuple[str, str]], language: str = "en") -> None:
        self._values: dict[str, list[str]] = defaultdict(list)
        for name, value in pairs:
            if value != "":
                self._values[name].append(value)
        self.language = asked if (asked := self.text("lang", "")) in LANGUAGES else language

    def pairs(self) -> list[tuple[str, str]]:
        return [(name, value) for name, values in self._values.items() for value in values if name != "token"]

    def every(self, name: str) -> list[str]:
        return self._values.get(name, [])

    @overload
    def text(self, name: str) -> str | None: ...
    @overload
    def text(self, name: str, default: str) -> str: ...
    def text(self, name: str, default: str | None = None) -> str | None:
        return values[-1] if (values := self.every(name)) else default

    @overload
    def integer(self, name: str) -> int | None: ...
    @overload
    def integer(self, name: str, default: int) -> int: ...
    def integer(self, name: str, default: int | None = None) -> int | None:
        if (text := self.text(name)) is None:
            return default
        if not re.fullmatch(r"-?[0-9]{1,19}", text) or abs(int(text)) >= 2**63:
            raise UsageError(f"{name} must be a whole number, not {text[:40]!r}")
        return int(text)

    def number(self, name: str) -> float | None:
        if (text := self.text(name)) is None:
            return None
        try:
            if math.isfinite(value := float(text)):
                return value
        except ValueError:
            pass
        raise UsageError(f"{name} must be a number, not {text[:40]!r}")
