"""The names under which our own recordings mark requests, their iterations, and the time between them."""

import re
from typing import NamedTuple

CALL_NAME = "served model call"
IDLE_NAME = "idle between requests"
ITERATION_PATTERN = r"generate\[(prefill|decode|whole)( .*)?\]"
REQUEST_PATTERN = rf"generate\[request( .*)?\]|{CALL_NAME}"


class RequestCounts(NamedTuple):
    batch: int | None
    prompt_tokens: int | None
    new_tokens: int | None


class IterationCounts(NamedTuple):
    batch: int | None
    tokens: int | None  # of all rows together, as servers count them
    kv_length: int | None  # of each row, these tokens included


def iteration_name(mode: str, rows: int | None = None, tokens: int | None = None, kv_length: int | None = None) -> str:
    """`tokens` are those of each row."""
    return _name(mode, bs=rows, toks=rows * tokens if rows and tokens else None, kv=kv_length)


def request_name(rows: int | None, prompt: int | None, new: int | None) -> str:
    return _name("request", bs=rows, prompt=prompt, new=new)


def request_counts(name: str) -> RequestCounts:
    return RequestCounts(*(_count(name, key) for key in ("bs", "prompt", "new")))


def iteration_counts(name: str) -> IterationCounts:
    """SGLang's names have the same keys."""
    return IterationCounts(*(_count(name, key) for key in ("bs", "toks", "kv")))


def _name(what: str, **counts: int | None) -> str:
    return f"generate[{what}{''.join(f' {key}={count}' for key, count in counts.items() if count is not None)}]"


def _count(name: str, key: str) -> int | None:
    found = re.search(rf" {key}=([0-9]{{1,12}})[ \]]", name[:1000])
    return int(found[1]) if found else None
