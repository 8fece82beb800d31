from stepscope.model.analysis import Analysis, Lazy, Menu
from stepscope.model.message import say

ANALYSIS = Analysis(
    name="path",
    help="the critical path of a step, across ranks, by cause, operator and module",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    merge=Lazy(__name__, "compute.merge"),
    long_tables=("operators", "modules", "segments"),
    title=say("Critical path"),
    menu=(Menu.TIME, 70),
    charts=Lazy(__name__, "page.draw_charts"),
    head=Lazy(__name__, "page.draw_head"),
)
