"""Each guide opens with commands that work, and with the output that they really print."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

from support import ROOT

PAGES = [ROOT / "docs/first-run.md", *sorted((ROOT / "docs/guides").glob("*.md"))]


def without_numbers(line):
    """Times, ports, hashes and the last digits of a score differ between machines."""
    return " ".join(re.sub(r"[\d.,a-f-]*\d[\d.,a-f-]*", " # ", line).split())


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_first_commands_print_what_the_page_shows(fedloom, tmp_path, page):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    first = [language for language, _ in blocks].index("sh")
    (_, commands), (language, shown) = blocks[first : first + 2]
    assert language == "text"
    for model in re.findall(r"--pretrained (\S+)", commands):
        if not isinstance(try_to_load_from_cache(model, "model.safetensors"), str):
            pytest.skip(f"{model} is not in the Hub's cache: run the guide's commands once")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FEDLOOM_REPORT": "1",
    }
    output = fedloom.execute("bash", "-ec", commands, env=environment).wait(timeout=350)

    printed = without_numbers(output)
    lines = [
        without_numbers(line) for line in shown.splitlines() if line.strip() not in ("", "...")
    ]
    assert lines
    assert [line for line in lines if line not in printed] == []
