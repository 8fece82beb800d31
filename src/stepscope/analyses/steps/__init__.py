from stepscope.model.analysis import Analysis, Menu
from stepscope.model.message import say

ANALYSIS = Analysis.in_package(
    __name__,
    help="each step split into compute, communication, copies and idle time",
    has=("charts",),
    long_tables=("steps",),
    top=20,
    title=say("Steps"),
    menu=(Menu.TIME, 10),
)
