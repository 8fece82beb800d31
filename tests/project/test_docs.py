"""The manual keeps up with the product."""

import re

import pytest
from public_surface import promised
from support import ROOT, cli
from write_reference import pages

import stepscope.testing
from stepscope.cli.arguments import build_parser
from stepscope.model.damage import Damage

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = build_parser().commands


def test_the_reference_pages_are_current():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_and_flag_is_in_the_manual(command):
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert f"`{command}" in (ROOT / "docs/guide/commands.md").read_text(encoding="utf-8")
    flags = {flag for action in COMMANDS[command]._actions for flag in action.option_strings[-1:]}
    assert {flag for flag in flags if flag not in manual} == set()
    assert cli(command, "--help").status == 0


def test_every_kind_of_damage_is_in_the_manual():
    manual = (ROOT / "docs/formats/damage.md").read_text(encoding="utf-8")
    assert [kind.label for kind in Damage if f"`{kind.label}`" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text(encoding="utf-8")
    pages = [page.relative_to(ROOT / "docs") for page in PAGES if page.name != "README.md"]
    assert [page for page in pages if f"({page})" not in index] == []


def test_every_public_name_and_variable_is_in_the_manual():
    manual, promises = "".join(page.read_text(encoding="utf-8") for page in PAGES), promised()
    names = [*stepscope.__all__, *stepscope.testing.__all__, *promises["python"]["stepscope.Result"]]
    names += promises["values"]["environment"] + promises["values"]["finding.code"]
    assert [name for name in names if not re.search(f"[` ]{name}[`(=]", manual) and not name.startswith("_")] == []
