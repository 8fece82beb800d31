from stepscope.model.analysis import Analysis, Lazy, Menu
from stepscope.model.message import say

ANALYSIS = Analysis(
    name="phases",
    help="data loading, forward, backward and optimizer, in total and per step; event types; your annotations",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    merge=Lazy(__name__, "compute.merge"),
    long_tables=("host_steps", "device_steps", "event_types", "event_phases", "annotations"),
    terminal=Lazy(__name__, "terminal.draw"),
    top=10,
    title=say("Phases"),
    menu=(Menu.TIME, 20),
    charts=Lazy(__name__, "page.draw_charts"),
)
