from stepscope.model.analysis import Analysis, Menu
from stepscope.model.message import say

ANALYSIS = Analysis.in_package(
    __name__,
    help="devices and versions; utilisation, SM efficiency, occupancy and tensor-core share",
    has=("charts",),
    long_tables=("utilisation", "environment"),
    title=say("Devices"),
    menu=(Menu.RESOURCES, 50),
)
