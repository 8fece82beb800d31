"""A cold `stepscope summary` of a generated Paddle profile in each format, beside `json.load` of its JSON."""

import multiprocessing
import tempfile
from pathlib import Path

from generate_paddle import write_twins
from measure import STEPSCOPE, WORK, interleaved, json_load, measure, report

if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        # In a process of its own: a child's peak memory starts from its parent's.
        with multiprocessing.Pool(1) as pool:
            text, binary = pool.apply(write_twins, [Path(folder)])
        print(f"Paddle: {text.stat().st_size / 1e6:.0f} MB of JSON, {binary.stat().st_size / 1e6:.0f} MB of protobuf")
        cases = {
            "json.load": lambda: json_load(text),
            "summary of the JSON": lambda: measure([STEPSCOPE, "summary", text]),
            "summary of the protobuf": lambda: measure([STEPSCOPE, "summary", binary]),
        }
        report(interleaved(cases), "json.load")
