from stepscope.model.analysis import Analysis, Lazy, Menu
from stepscope.model.message import say

ANALYSIS = Analysis(
    name="comms",
    help="exposed communication, waiting against transfer, bandwidth, and the rank that comes last",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    merge=Lazy(__name__, "compute.merge"),
    long_tables=("overlap", "workers", "operations", "collectives"),
    terminal=Lazy(__name__, "terminal.draw"),
    top=10,
    title=say("Communication"),
    menu=(Menu.RESOURCES, 20),
    charts=Lazy(__name__, "page.draw_charts"),
)
