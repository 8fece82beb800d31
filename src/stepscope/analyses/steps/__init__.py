from stepscope.model.analysis import Analysis, Lazy, Menu
from stepscope.model.message import say

ANALYSIS = Analysis(
    name="steps",
    help="each step split into compute, communication, copies and idle time",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    long_tables=("steps",),
    top=20,
    title=say("Steps"),
    menu=(Menu.TIME, 10),
    charts=Lazy(__name__, "page.draw_charts"),
)
