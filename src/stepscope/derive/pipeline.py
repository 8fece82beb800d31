"""The order in which derived columns are filled."""

from stepscope.derive.edge_steps import judge_edges
from stepscope.derive.families import assign_families
from stepscope.derive.links import link
from stepscope.derive.nesting import nest
from stepscope.derive.requests import confirm_requests
from stepscope.derive.side_roles import confirm_side_work
from stepscope.derive.steps import find_steps
from stepscope.derive.trust import measure_trust
from stepscope.model.cores import side_by_side
from stepscope.model.trace import Links, Trace
from stepscope.sources.scratch import Scratch


def derive(trace: Trace, links: Links, scratch: Scratch) -> Trace:
    scratch.release_pages()
    nest(trace, links, scratch)
    scratch.release_pages()
    link(trace, links, scratch)
    confirm_side_work(trace)
    confirm_requests(trace)

    def classify_and_measure() -> None:
        assign_families(trace)
        trace.events.family[links.families[0]] = links.families[1]
        measure_trust(trace, links)

    side_by_side(lambda: find_steps(trace, links, scratch), classify_and_measure, rows=len(trace.events))
    judge_edges(trace)
    scratch.release_pages()
    return trace
