from stepscope.model.analysis import Analysis, Lazy, Menu
from stepscope.model.message import say

PAGE_LIMIT = 100_000  # more than a terminal's, since a page's tables can be sorted and searched, and its curves zoomed

ANALYSIS = Analysis(
    name="memory",
    help="memory over time, the peak and what is alive at it, lifetimes, and growth per step",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    long_tables=("at_peak", "operators", "lifetimes"),
    terminal=Lazy(__name__, "terminal.draw"),
    top=6,
    terminal_limit=10_000,
    page_limit=PAGE_LIMIT,
    title=say("Memory"),
    menu=(Menu.RESOURCES, 10),
    charts=Lazy(__name__, "page.draw_charts"),
)
