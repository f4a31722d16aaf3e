"""The manual says what the product does."""

import re
import runpy
import shlex

import pytest

from fedloom.cli.main import parse
from fedloom.lab.studies.sweep import read_sweep
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    """Each fedloom command that stands in a code block or in backticks."""
    text = page.read_text(encoding="utf-8").replace("\\\n", "")
    return re.findall(r"(?:^|`)fedloom ([a-z][^`#\n]*)", "\n".join(code(text)), re.M)


def code(text):
    blocks = text.split("```")
    return blocks[1::2] + re.findall(r"`[^`\n]+ -[^`\n]+`", "".join(blocks[::2]))


def test_the_settings_page_is_current():
    written = runpy.run_path(str(ROOT / "docs/write_settings.py"))["page"]()
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == written, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("command", commands(ROOT / "docs/tutorial.md"))
@pytest.mark.slow
def test_the_tutorials_commands_run(fedloom, tmp_path, command):
    shortened = "" if command.startswith("partition") else "--rounds 1 --local-epochs 1"
    shortened += " --clients 2" * ("resnet18" in command)
    fedloom.start(f"{command} {shortened}").wait()
    assert list(tmp_path.glob("runs/*/*.csv"))


def test_every_command_in_the_manual_is_accepted(monkeypatch):
    monkeypatch.chdir(ROOT)
    found = [command for page in PAGES for command in commands(page)]
    assert len(found) > 20
    for command in found:
        parse(shlex.split(command))


def test_each_study_states_its_time_and_has_a_short_variant_that_is_shorter():
    def epochs(file, flags):
        _, values, _ = parse(["sweep", str(file), *flags.split()])
        return sum(e.schedule.rounds * e.training.local_epochs for e in read_sweep(file, values))

    page = (ROOT / "docs/studies.md").read_text(encoding="utf-8")
    rows = re.findall(r"\| `(\S+\.toml)` \| (\d+) \|.*\| `(--.*)` \|", page)
    assert len(rows) == page.count(".toml` |") > 0
    for name, minutes, flags in rows:
        file = ROOT / "examples" / name
        assert f"About {minutes} minutes" in file.read_text(encoding="utf-8"), name
        assert epochs(file, flags) <= epochs(file, "") / 4, name
