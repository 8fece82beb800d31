from stepscope.model.analysis import Analysis, Lazy, Menu
from stepscope.model.message import say

ANALYSIS = Analysis(
    name="engines",
    help="busy, overlapped and exposed time of each family of a device's engines, and of each node",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    long_tables=("nodes", "graphs"),
    title=say("Engines"),
    menu=(Menu.RESOURCES, 40),
    charts=Lazy(__name__, "page.draw_charts"),
)
