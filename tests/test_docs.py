"""The manual keeps up with the product."""

import re

import pytest
from support import ROOT, cli
from write_reference import pages

from stepscope.cli.arguments import build_parser
from stepscope.model.damage import Damage

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = build_parser().commands


def test_the_reference_pages_are_current():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_and_flag_is_in_the_manual(command):
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert f"`{command}" in (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    flags = {flag for action in COMMANDS[command]._actions for flag in action.option_strings[-1:]}
    assert {flag for flag in flags if flag not in manual} == set()
    assert cli(command, "--help").status == 0


def test_every_kind_of_damage_is_in_the_manual():
    manual = (ROOT / "docs/damage.md").read_text(encoding="utf-8")
    assert [kind.label for kind in Damage if f"`{kind.label}`" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
