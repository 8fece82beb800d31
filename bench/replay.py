"""The replay error of every GPU trace in the corpus. A small one is necessary for a good prediction, not sufficient."""

import csv
import statistics
from pathlib import Path

import stepscope

CORPUS = Path(__file__).resolve().parents[2] / "shared/corpus"

if __name__ == "__main__" and CORPUS.is_dir():
    with (CORPUS / "kineto-answers.tsv").open() as table:
        paths = [row["path"] for row in csv.DictReader(table, delimiter="\t") if row["kernels"] != "0"]
    paths += [str(path.relative_to(CORPUS)) for path in CORPUS.glob("hta/mtia*/*.json.gz")]
    errors = []
    print("| Trace | Steps | Error | Why it is not trusted |\n|---|--:|--:|---|")
    for path in sorted(set(paths)):
        [row] = stepscope.load(CORPUS / path, cache=False).whatif().rows("replay")
        errors.append(row["error"])
        folder, name = str(Path(path).parent), Path(path).name.split(".")[0][:24]
        cause = (row["cause"] or "").rpartition("%: ")[2]
        print(f"| {folder} `{name}` | {row['steps']} | {row['error']:.2%} | {cause} |")
    print(f"\n{len(errors)} traces: median {statistics.median(errors):.2%}, mean {statistics.mean(errors):.1%}")
