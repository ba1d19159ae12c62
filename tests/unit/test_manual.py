"""The manual's links lead somewhere, and its commands and options exist."""

import re
import shlex

import click
import pytest

from harness import ROOT
from rankwarden.commands import cli
from rankwarden.commands.options import JobCommand
from rankwarden.plan.settings import read_flags

PAGES = {str(path.relative_to(ROOT)): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands_of(page):
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
    lines = re.findall(r"(?:^|\$\()rankwarden ([^|&>)\n]*)", blocks.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("name", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    assert [name for name in PAGES if f"]({name})" not in PAGES["README.md"].read_text()] == ["README.md"]


def test_every_command_is_one_that_rankwarden_takes():
    lines = [words for page in PAGES.values() for words in commands_of(page)]
    assert len(lines) > 25
    for words in lines:
        command = cli
        while isinstance(command, click.Group):
            command = command.get_command(None, words.pop(0))
        given = command.make_context(command.name, words).params
        if isinstance(command, JobCommand):
            arguments = {"script", "arguments", "job_file", "command", "srun_args"}
            read_flags({name: value for name, value in given.items() if name not in arguments}, {})
