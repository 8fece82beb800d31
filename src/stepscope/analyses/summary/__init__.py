from stepscope.model.analysis import SOURCE_ROOT, Analysis, Lazy, Menu
from stepscope.model.message import say

ANALYSIS = Analysis(
    name="summary",
    help="what to fix, whether to trust the trace, the step time and where it goes",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    merge=Lazy(__name__, "compute.merge"),
    options=(SOURCE_ROOT,),
    long_tables=("kernels", "ops"),
    terminal=Lazy(__name__, "terminal.draw"),
    top=5,
    title=say("Verdict"),
    menu=(Menu.FIRST, 10),
    charts=Lazy(__name__, "page.draw_charts"),
    head=Lazy(__name__, "page.draw_head"),
)
