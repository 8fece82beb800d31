"""Plain functions as routes."""

import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stepscope.model.display import printable
from stepscope.model.errors import StepscopeError, UsageError
from stepscope.model.message import say
from stepscope.render.messages import LANGUAGES, in_language
from stepscope.sources.cache_paths import cache_folder
from stepscope.sources.memory_bound import within_memory
from stepscope.web.query import Query
from stepscope.web.workspace import Workspace

_MOST_BODY_BYTES = 1 << 20


Handler = Callable[[Workspace, Query], Any]


def json_response(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value, allow_nan=False, separators=(",", ":")), status, media_type="application/json")


def route(path: str, handler: Handler, methods: Sequence[str] = ("GET",)) -> Route:
    """`handler` runs on a thread, and returns a response or a value for JSON."""

    def respond(workspace: Workspace, query: Query) -> Response:
        with within_memory(cache_folder()):
            outcome = handler(workspace, query)
        return outcome if isinstance(outcome, Response) else json_response(outcome)

    async def endpoint(request: Request) -> Response:
        remembered, workspace = request.cookies.get("stepscope-lang"), request.app.state.workspace
        language = remembered if remembered in LANGUAGES else request.app.state.language
        pairs = request.query_params.multi_items()
        try:
            pairs += await _posted(request) if request.method == "POST" else ()
            return await run_in_threadpool(respond, workspace, Query(pairs, language, workspace.kept_texts))
        except StepscopeError as error:
            cause, status = error.message, 400
        except MemoryError:
            cause, status = say("there is not enough memory for this; choose fewer steps or workers"), 503
        except Exception as error:
            logging.getLogger("stepscope").exception("a request to %s failed", path)
            cause, status = say("stepscope failed here ({kind}); its log says more", kind=type(error).__name__), 500
        wording = Query([pair for pair in pairs if pair[0] == "lang"], language).wording
        return json_response({"error": printable(in_language(cause, wording), keep="\n")}, status)

    return Route("/" + path.lstrip("/"), endpoint, methods=list(methods))


async def _posted(request: Request) -> list[tuple[str, str]]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MOST_BODY_BYTES:
            raise UsageError(say("the request is larger than 1 MiB"))
    try:
        fields = json.loads(body or b"{}").items()
    except (ValueError, RecursionError, AttributeError):
        raise UsageError(say("the request's body must be a JSON object")) from None
    return [(name, each if isinstance(each, str) else json.dumps(each)) for name, each in fields if each is not None]
