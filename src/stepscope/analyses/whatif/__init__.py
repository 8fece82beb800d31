import os

from stepscope.model.analysis import Analysis, Lazy, Menu, Option
from stepscope.model.message import say

ANALYSIS = Analysis(
    name="whatif",
    help="what a change would buy, by replaying the trace with it",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    merge=Lazy(__name__, "compute.merge"),
    options=(
        Option(
            "scale",
            "multiply the durations of events whose name fits a glob, or of family:NAME",
            repeats=True,
            metavar="PATTERN=FACTOR",
        ),
        Option("without", "remove data-loading, syncs, launch-overhead or stragglers", repeats=True, metavar="WHAT"),
        Option("bandwidth", "multiply the speed of collectives' transfers", float, metavar="FACTOR"),
    ),
    long_tables=("prediction",),
    terminal=Lazy(__name__, "terminal.draw"),
    top=10,
    title=say("What if"),
    menu=(Menu.ASK, 10),
    charts=Lazy(__name__, "page.draw_charts"),
    form=os.path.join(os.path.dirname(__file__), "form.html"),
    reported_from=None,
)
