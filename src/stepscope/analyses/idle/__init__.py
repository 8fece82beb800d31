from stepscope.model.analysis import Analysis, Lazy, Menu
from stepscope.model.message import say

ANALYSIS = Analysis(
    name="idle",
    help="the device's idle time, by what the host was doing",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    long_tables=("idle", "gaps"),
    title=say("Idle time"),
    menu=(Menu.TIME, 60),
    charts=Lazy(__name__, "page.draw_charts"),
)
