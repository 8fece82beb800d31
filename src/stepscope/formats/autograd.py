"""Links the backward operators of PyTorch's autograd to their forward ones, whichever profiler recorded them."""

import numpy as np

from stepscope.formats.draft import Draft
from stepscope.formats.slices import latest
from stepscope.model.arguments import Scope
from stepscope.model.arrays import Ids, follow, latest_match, present
from stepscope.model.kinds import Role


def forward_operators(draft: Draft, operators: Ids) -> tuple[Ids, Ids]:
    """Backward operators and their forward ones: by sequence number, and then by flows, which are surer."""
    events, marks, arguments = draft.events, draft.marks, draft.arguments
    sequence = arguments.integers(events, operators, "Sequence number")
    numbered, sequence = operators[sequence >= 0], sequence[sequence >= 0]
    is_backward = (events.role[numbered] == Role.BACKWARD) | (arguments.integers(events, numbered, "Fwd thread id") > 0)
    backward, forward = numbered[is_backward], numbered[~is_backward]
    # Several operators can carry one number. The last of them made the autograd node.
    partner = latest(events, forward, sequence[~is_backward], backward, sequence[is_backward])

    # Each thread counts for itself, so only with several forward threads can a number mislead.
    if len(present(events.track[forward], len(draft.tracks))) > 1:
        flows = np.flatnonzero(marks.category == draft.names.find("fwdbwd"))
        flow_id = arguments.cells_of(marks, flows, "id", scope=Scope.OUTER)
        under = latest_match(events.track[numbered], events.start[numbered], marks.track[flows], marks.start[flows])
        at = follow(numbered, under)
        starts, ends = marks.phase[flows] == ord("s"), (marks.phase[flows] == ord("f")) & (at >= 0)
        source = latest_match(flow_id[starts], marks.start[flows[starts]], flow_id[ends], marks.start[flows[ends]])
        return np.concatenate([backward, at[ends]]), np.concatenate([partner, follow(at[starts], source)])
    return backward, partner
