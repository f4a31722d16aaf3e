"""The manual says what the product does."""

import os
import re
import runpy
import shlex
import shutil
import sys

import pytest

from fedloom.cli.main import parse
from fedloom.lab.studies.sweep_file import SweepFile
from support import ROOT, metrics

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# "Target" may still mean a label or an accuracy to stop at, and a request may be "met".
GOAL_WORDS = re.compile(
    r"\bgoals?\b|\bwe miss\b|\bfalls? short\b|(?<!does )(?<!do )(?<!will )\bnot run\b"
    r"|\b(?:our|the|its) targets?\b(?! accuracy)|[#|] targets?\b(?! accuracy)"
    r"|[|*] ?(?:met|missed)\b|\b(?:is|was|are|were) (?:met|missed)\b",
    re.I,
)


def commands(page):
    """Each fedloom command that stands in a code block or in backticks."""
    text = page.read_text(encoding="utf-8").replace("\\\n", "")
    return re.findall(r"(?:^|`)fedloom ([a-z][^`#\n]*)", "\n".join(code(text)), re.M)


def code(text):
    blocks = text.split("```")
    return blocks[1::2] + re.findall(r"`[^`\n]+ -[^`\n]+`", "".join(blocks[::2]))


def test_the_settings_page_is_current():
    written = runpy.run_path(str(ROOT / "scripts/write_settings.py"))["page"]()
    assert (ROOT / "docs/reference/settings.md").read_text("utf-8") == written, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_manual_states_no_goals(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    assert not GOAL_WORDS.findall(" ".join(prose.split()))


@pytest.mark.parametrize(  # test_tutorial.py runs the simulations, in full.
    "command", [c for c in commands(ROOT / "docs/tutorial.md") if not c.startswith("simulate")]
)
@pytest.mark.slow
def test_the_tutorials_commands_run(fedloom, tmp_path, command):
    shortened = "" if command.startswith("partition") else "--rounds 1"
    fedloom.start(f"{command} {shortened}").wait()
    assert list(tmp_path.glob("runs/*/*.csv"))


def test_every_command_in_the_manual_is_accepted(monkeypatch):
    monkeypatch.chdir(ROOT)
    pages = [page for page in PAGES if page.name != "architecture.md"]  # It adds parts first.
    found = [command for page in pages for command in commands(page)]
    assert len(found) > 20
    for command in found:
        parse(shlex.split(command))


def test_each_recipe_for_a_new_part_takes_one_file_and_one_name(fedloom, tmp_path):
    page, package = ROOT / "docs/architecture.md", tmp_path / "copy/fedloom"
    shutil.copytree(ROOT / "api", package)
    for folder in "cli", "client", "common", "lab", "proto", "server":
        shutil.copytree(ROOT / folder, package / folder)
    text = page.read_text("utf-8").partition("### A strategy")[2]
    for path, code in re.findall(r"```python\n# (\S+)\n(.*?)```", text, re.S):
        (package / path).write_text(code)
    for name, setting, path in re.findall(r'`("\w+")` to `(\w+)`\s+in `(\S+)`', text):
        before = (package / path).read_text()
        (package / path).write_text(
            before.replace(f"{setting}: Literal[", f"{setting}: Literal[{name},")
        )

    flags = [word for line in re.findall(r"^fedloom .*", text, re.M) for word in line.split()[4:]]
    assert flags[::2] == ["--strategy", "--compress", "--aggregator"]
    words = [
        "-m",
        "fedloom",
        "run",
        "--dataset",
        "digits",
        "--clients",
        "3",
        "--batch-size",
        "16",
        "--out",
        "run",
    ]
    path = {"PYTHONPATH": str(package.parent)}
    fedloom.execute(sys.executable, *words, *flags, env=os.environ | path).wait()
    assert float(metrics(tmp_path / "run")[-1]["test_accuracy"]) > 0.6


def test_each_study_states_its_time_and_has_a_short_variant_that_is_shorter():
    def epochs(file, flags):
        _, values, _ = parse(["sweep", str(file), *flags.split()])
        return sum(
            e.schedule.rounds * e.training.local_epochs
            for e in SweepFile.read(file, values).first_experiments()
        )

    page = (ROOT / "docs/reference/studies.md").read_text(encoding="utf-8")
    rows = re.findall(r"\| `(\S+\.toml)` \| (\d+) \|.*\| `(--.*)` \|", page)
    assert len(rows) == page.count(".toml` |") > 0
    for name, minutes, flags in rows:
        file = ROOT / "examples" / name
        assert f"About {minutes} minutes" in file.read_text(encoding="utf-8"), name
        assert epochs(file, flags) <= epochs(file, "") / 4, name
