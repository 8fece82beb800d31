"""Which workers ran the same batches. Tensor and pipeline ranks do, so their tokens count once."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from stepscope.analyses.inference.worker import Worker

_EDGE_ITERATIONS = 2  # ranks start and stop recording at slightly different times


def replicas_of(workers: Sequence[Worker]) -> list[list[Worker]]:
    """Each replica's workers, starting with the one whose record is fullest."""
    replicas: list[list[Worker]] = []
    joinable = defaultdict[int | None, list[list[Worker]]](list)  # by the place along `dp`
    batches = {id(each): Counter((r["mode"], r["requests"], r["tokens"]) for r in each.rows) for each in workers}

    def share_batches(one: Worker, other: Worker) -> bool:
        if place(one, "dp") is not None and any(place(one, axis) != place(other, axis) for axis in ("tp", "pp")):
            return True
        shared, fewest = (batches[id(one)] & batches[id(other)]).total(), min(len(one.rows), len(other.rows))
        return shared >= max(fewest - _EDGE_ITERATIONS, 0.6 * fewest)

    for worker in sorted(workers, key=lambda each: -sum(row["set_aside"] != "partial" for row in each.rows)):
        others = [] if worker.is_alone else joinable[place(worker, "dp")]
        if replica := next((each for each in others if share_batches(each[0], worker)), None):
            replica.append(worker)
        else:
            replicas.append([worker])
            others.append(replicas[-1])
    return sorted(replicas, key=lambda replica: replica[0].identity.trace_id)


def place(worker: Worker, axis: str) -> int | None:
    """Its number along `dp`, `tp` or `pp`, which vLLM and SGLang put in the names of files."""
    found = re.search(rf"(?<![a-z]){axis}-?([0-9]{{1,9}})", worker.identity.worker.lower())
    return int(found[1]) if found else None
