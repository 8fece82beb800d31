"""Records one side of a pair: python -m emulator NAME before|after FOLDER"""

import argparse
from pathlib import Path

from .launcher import run
from .pairs import PAIRS
from .spec import Change

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", choices=PAIRS, metavar="NAME")
parser.add_argument("side", choices=("before", "after"))
parser.add_argument("folder", type=Path)
options = parser.parse_args()
pair = PAIRS[options.name]
run(pair.job, Change(**pair.whatif) if options.side == "after" else Change(), pair.name, options.folder)
