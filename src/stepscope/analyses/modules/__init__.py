from stepscope.model.analysis import Analysis, Lazy, Menu, Option
from stepscope.model.message import say

ANALYSIS = Analysis(
    name="modules",
    help="the tree of the model's modules, with backward time credited to each",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    merge=Lazy(__name__, "compute.merge"),
    options=(
        Option(
            "depth",
            "leave out modules nested deeper than this; 0 keeps the outermost",
            int,
            metavar="N",
            label=say("Depth"),
        ),
    ),
    long_tables=("modules",),
    terminal=Lazy(__name__, "terminal.draw"),
    top=40,
    title=say("Modules"),
    menu=(Menu.TIME, 50),
    charts=Lazy(__name__, "page.draw_charts"),
)
