from stepscope.model.analysis import Analysis, Lazy, Menu
from stepscope.model.message import say

ANALYSIS = Analysis(
    name="stragglers",
    help="which rank the others wait for, how often, at what cost, and why",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    merge=Lazy(__name__, "compute.merge"),
    long_tables=("ranks",),
    title=say("Stragglers"),
    menu=(Menu.RESOURCES, 30),
    charts=Lazy(__name__, "page.draw_charts"),
    reported_from=2,
)
