"""Writes four long ranks of generate_3d.py's job: two stages of a pipeline, each split between two ranks.

python bench/generate_long_job.py FOLDER GIGABYTES
"""

import re
import sys
from pathlib import Path

from generate_3d import Layout, write_job
from generate_long import write_repeated

_LAYOUT = Layout(data=1, tensor=2, pipeline=2, microbatches=8, layers=4)


def write_long_job(folder: Path, size_bytes: float) -> None:
    """`size_bytes` is that of all ranks together."""
    write_job(folder, _LAYOUT)
    texts = {path: path.read_text() for path in sorted(folder.iterdir())}
    times = [[int(time) * 1000 for time in re.findall(r'"ts": (\d+)', text)] for text in texts.values()]
    period = max(max(each) - min(each) for each in times) + 1000
    for (path, text), began in zip(texts.items(), map(min, times), strict=True):
        head, opens, rest = text.partition('"traceEvents": [\n')
        events = rest[: rest.rindex("}},\n") + 4]
        # Ranks differ a little in size, and all must have the same number of steps.
        share = size_bytes * len(text) / sum(map(len, texts.values()))
        write_repeated(path, share, [[events]], began, began + period, head + opens)


if __name__ == "__main__":
    write_long_job(Path(sys.argv[1]), float(sys.argv[2]) * 1e9)
