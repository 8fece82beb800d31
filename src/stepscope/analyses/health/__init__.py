from stepscope.model.analysis import Analysis, Lazy, Menu
from stepscope.model.message import say

ANALYSIS = Analysis(
    name="health",
    help="every repair with its place in the file, and the trust checks",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    merge=Lazy(__name__, "compute.merge"),
    long_tables=("repairs",),
    strict_table="damage",
    terminal=Lazy(__name__, "terminal.draw"),
    top=3,
    terminal_limit=3,
    title=say("Health"),
    menu=(Menu.FILES, 20),
)
