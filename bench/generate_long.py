"""Writes a synthetic trace of many gigabytes quickly, by repeating a few of generate.py's steps with new times and ids.

python bench/generate_long.py OUT.json GIGABYTES
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from generate import Job, closing, opening

_STEPS = 4
_ID_BASE = 10**8  # every id starts here, so that it keeps its width
_NUMBERS = re.compile(
    rb'("ts": )(\d+)|("(?:External id|correlation|Ev Idx|Sequence number|id)": )(\d+)|(Step#)(\d+)|("Seq": )(\d+)'
)


def repeated(text: bytes, count: int, period_us: int) -> Iterator[bytes]:
    pieces, fields, at, length = [], {1: [], 3: [], 5: [], 7: []}, 0, 0
    for match in _NUMBERS.finditer(text):
        kind = match.lastindex - 1
        value = int(match[kind + 1]) + {1: 0, 3: _ID_BASE, 5: 99_999, 7: _ID_BASE}[kind]
        pieces.append(text[at : match.start(kind + 1)] + str(value).encode())
        at, length = match.end(), length + len(pieces[-1])
        fields[kind].append((length, value))
    block = np.frombuffer(b"".join(pieces) + text[at:], np.uint8).copy()
    strides = {1: period_us, 3: 30_000, 5: _STEPS, 7: len({value for _, value in fields[7]})}
    columns = [(*np.array(found).T, strides[kind]) for kind, found in fields.items() if found]
    for turn in range(count):
        for ends, values, stride in columns:
            left = values + turn * stride
            for place in range(1, len(str(values[0])) + 1):
                left, digit = np.divmod(left, 10)
                block[ends - place] = digit + ord("0")
        yield block.tobytes()


def write_repeated(
    path: Path, size_bytes: float, runs: list[list[str]], began: int, ended: int, head: str = opening()
) -> None:
    """Each run of records is repeated on its own, one after the other, as Kineto writes the host's and the device's."""
    sides, period_us = ["".join(run).encode() for run in runs], (ended - began) // 1000 + 1
    count = max(round(size_bytes / sum(len(next(repeated(side, 1, 0))) for side in sides)), 1)
    with path.open("wb") as file:
        file.write(head.encode())
        for side in sides:
            file.writelines(repeated(side, count, period_us))
        file.write(closing(began + count * period_us * 1000).encode())


def write_long_trace(path: Path, size_bytes: float, rank: int = 0) -> None:
    job = Job(rank)
    began = job.now
    for number in range(_STEPS):
        job.step(number + 1)
    write_repeated(path, size_bytes, [job.host, job.device], began, job.now, opening(rank))


if __name__ == "__main__":
    write_long_trace(Path(sys.argv[1]), float(sys.argv[2]) * 1e9)
