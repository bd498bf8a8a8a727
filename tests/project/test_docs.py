"""The manual's links lead somewhere, and it mentions every option and command."""

import re

import pytest

from sdk import cli
from sdk.config.build import OPTIONS
from tests.support.programs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


def test_every_option_and_command_is_described():
    manual = "".join(page.read_text() for page in PAGES)
    commands = [f"forebay {name}" for name in cli.forebay.list_commands(None)]
    options = [name for name, field in OPTIONS.items() if field.type is not None]  # or refused
    assert [name for name in (*options, *commands) if name not in manual] == []
