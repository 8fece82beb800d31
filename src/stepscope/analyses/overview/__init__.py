from stepscope.model.analysis import Analysis, Lazy, Menu
from stepscope.model.message import say

ANALYSIS = Analysis(
    name="overview",
    help="devices and versions; utilisation, SM efficiency, occupancy and tensor-core share",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    long_tables=("utilisation", "environment"),
    title=say("Devices"),
    menu=(Menu.RESOURCES, 50),
    charts=Lazy(__name__, "page.draw_charts"),
)
