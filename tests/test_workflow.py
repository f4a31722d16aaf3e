"""The GitHub Actions workflow, as far as it can be checked without GitHub."""

import re
import shutil
import subprocess

from fedloom.cli.main import parse
from support import ROOT, lacking

WORKFLOW = ROOT / ".github/workflows/tests.yml"


def test_actionlint_accepts_the_workflow():
    if not shutil.which("actionlint"):
        lacking("actionlint is not installed")
    linted = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout + linted.stderr


def test_the_workflows_commands_are_accepted():
    commands = re.findall(r"\\fedloom (.+)", WORKFLOW.read_text("utf-8"))
    assert commands
    for command in commands:
        parse(command.split())
