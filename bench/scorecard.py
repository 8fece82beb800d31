"""Public traces with device work: how often is the first finding the one that their raw events call for?

The labels in scorecard.toml are model-labelled. An answer is misleading if its first finding is neither the expected
one nor another that the label calls true, or if it says "No findings" where one was expected.
"""

import argparse
import tomllib
from collections import Counter
from pathlib import Path

import stepscope

NONE = "none"


def judged(case: dict, corpus: Path) -> tuple[str, str]:
    """What the summary leads with, and how that compares with the label."""
    try:
        summary = stepscope.load([corpus / path for path in case["paths"]]).summary()
    except stepscope.StepscopeError:
        return "not read", "agrees" if case["expected"] == NONE else "silent"
    first = next((finding["code"] for finding in summary.findings), NONE)
    if first == case["expected"]:
        return first, "agrees"
    if first in case["also_true"]:
        return first, "also true"
    if first in case.get("true_on_review", ()):
        return first, "true on review"
    return first, "silent" if first == NONE and "No findings" not in str(summary) else "misleading"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, nargs="?", default=Path(__file__).parents[2] / "shared/corpus")
    corpus = parser.parse_args().corpus
    if not corpus.is_dir():
        parser.exit(0, f"skipped: there is no corpus at {corpus}\n")
    cases, verdicts = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["case"], Counter()
    for case in cases:
        first, verdict = judged(case, corpus)
        verdicts[verdict] += 1
        if verdict != "agrees":
            print(f"{verdict:16}{case['paths'][0]}: {first}, where {case['expected']} was expected")
    print(f"Of {len(cases)} cases:", ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    label, count = Counter(case["expected"] for case in cases).most_common(1)[0]
    print(f"{verdicts['agrees'] / len(cases):.0%} agree. Always answering {label} scores {count / len(cases):.0%}.")
