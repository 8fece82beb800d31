from stepscope.model.analysis import Analysis, Menu
from stepscope.model.message import say

ANALYSIS = Analysis.in_package(
    __name__,
    help="data loading, forward, backward, optimizer, evaluation and checkpoints; event types; your annotations",
    has=("merge", "terminal", "charts"),
    long_tables=("host_steps", "device_steps", "event_types", "event_phases", "annotations"),
    top=10,
    title=say("Phases"),
    menu=(Menu.TIME, 20),
)
