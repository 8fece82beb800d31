"""Requests as checked values, and plain functions as routes."""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stepscope.model.display import printable
from stepscope.model.errors import StepscopeError, UsageError
from stepscope.render.messages import LANGUAGES
from stepscope.sources.overflow import overflowing
from stepscope.web.workspace import Workspace

_MOST_BODY_BYTES = 1 << 20


class Query:
    """A request's parameters. An empty one counts as absent, as forms send those."""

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

    @overload
    def number(self, name: str) -> float | None: ...
    @overload
    def number(self, name: str, default: float) -> float: ...
    def number(self, name: str, default: float | None = None) -> float | None:
        if (text := self.text(name)) is None:
            return default
        try:
            if math.isfinite(value := float(text)):
                return value
        except ValueError:
            pass
        raise UsageError(f"{name} must be a number, not {text[:40]!r}")


Handler = Callable[[Workspace, Query], Any]


def json_response(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value, allow_nan=False, separators=(",", ":")), status, media_type="application/json")


def route(path: str, handler: Handler, methods: Sequence[str] = ("GET",)) -> Route:
    """`handler` runs on a thread, and returns a response or a value for JSON."""

    def respond(workspace: Workspace, query: Query) -> Response:
        with overflowing(workspace.cache_folder):
            outcome = handler(workspace, query)
        return outcome if isinstance(outcome, Response) else json_response(outcome)

    async def endpoint(request: Request) -> Response:
        try:
            pairs = [*request.query_params.multi_items(), *(await _posted(request) if request.method == "POST" else ())]
            remembered = request.cookies.get("stepscope-lang")
            query = Query(pairs, remembered if remembered in LANGUAGES else request.app.state.language)
            return await run_in_threadpool(respond, request.app.state.workspace, query)
        except StepscopeError as error:
            return json_response({"error": printable(str(error), keep="\n")}, 400)
        except MemoryError:
            return json_response({"error": "there is not enough memory for this; choose fewer steps or workers"}, 503)
        except Exception as error:
            logging.getLogger("stepscope").exception("a request to %s failed", path)
            return json_response({"error": f"stepscope failed here ({type(error).__name__}); its log says more"}, 500)

    return Route("/" + path.lstrip("/"), endpoint, methods=list(methods))


async def _posted(request: Request) -> list[tuple[str, str]]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MOST_BODY_BYTES:
            raise UsageError("the request is larger than 1 MiB")
    try:
        fields = json.loads(body or b"{}").items()
    except (ValueError, RecursionError, AttributeError):
        raise UsageError("the request's body must be a JSON object") from None
    return [(name, each if isinstance(each, str) else json.dumps(each)) for name, each in fields if each is not None]
