from stepscope.model.analysis import Analysis, Lazy, Menu, Option
from stepscope.model.message import say

ANALYSIS = Analysis(
    name="kernels",
    help="kernels' times and launch shapes, launch delays, sequences worth fusing, and copies",
    tables=Lazy(__name__, "compute.TABLES"),
    per_trace=Lazy(__name__, "compute.per_trace"),
    merge=Lazy(__name__, "compute.merge"),
    options=(
        Option(
            "by",
            "what to group by",
            choices=("name", "family", "operator", "launch"),
            default="name",
            label=say("Group by"),
            choice_labels=(say("name"), say("family"), say("operator"), say("launch shape")),
        ),
    ),
    long_tables=("kernels", "sequences", "copies"),
    title=say("Kernels"),
    menu=(Menu.TIME, 40),
    charts=Lazy(__name__, "page.draw_charts"),
)
