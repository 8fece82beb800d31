"""The order in which derived columns are filled."""

from stepscope.derive.edge_steps import judge_edges
from stepscope.derive.families import assign_families
from stepscope.derive.links import link
from stepscope.derive.nesting import nest
from stepscope.derive.side_roles import confirm_side_work
from stepscope.derive.steps import find_steps
from stepscope.derive.trust import measure_trust
from stepscope.model.trace import Links, Trace
from stepscope.sources.scratch import Scratch


def derive(trace: Trace, links: Links, scratch: Scratch) -> Trace:
    scratch.release_pages()
    nest(trace, links, scratch)
    scratch.release_pages()
    link(trace, links, scratch)
    assign_families(trace)
    trace.events.family[links.families[0]] = links.families[1]
    confirm_side_work(trace)
    find_steps(trace, links, scratch)
    measure_trust(trace, links)
    judge_edges(trace)
    scratch.release_pages()
    return trace
