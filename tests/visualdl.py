"""VisualDL's own answers for the Paddle traces of the corpus. Its times are in microseconds, and its sizes in KiB."""

import gzip
import json
from functools import cache

from support import CORPUS

import stepscope


@cache
def answers(folder, source=None):
    """Those that VisualDL gave for the protobuf file where it could read it, else for the JSON."""
    names = [source] if source else ["from_pb", "from_json_keyfixed"]
    paths = (CORPUS / "paddle-answers" / folder / f"{name}.json.gz" for name in names)
    return json.loads(gzip.decompress(next(path for path in paths if path.exists()).read_bytes()))


def profiles(folder, source=None):
    """For each worker and span: our run of its protobuf file, and VisualDL's data by route."""
    run = stepscope.load(CORPUS / "paddle" / folder / "*.pb", cache=False)
    for key, routes in answers(folder, source)["profiles"].items():
        worker, span = key.split("/")
        data = {route: answer.get("data") for route, answer in routes.items() if isinstance(answer, dict)}
        yield run.select(worker=worker, span=int(span)), data
