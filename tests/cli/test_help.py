"""The help screens fit a terminal, their examples work, and usage errors are one line."""

import re
import shlex
import subprocess
import sys

import pytest

from fedloom.cli.main import parse
from fedloom.cli.parser import COMMANDS, load_command
from fedloom.common.errors import InputError
from fedloom.common.settings import setting_names


def printed_help(capsys, *words):
    with pytest.raises(SystemExit) as exit:
        parse(words)
    assert exit.value.code == 0
    return capsys.readouterr().out


def assert_fits_one_screen(text):
    assert len(text.splitlines()) <= 24
    assert [line for line in text.splitlines() if len(line) > 80] == []


def test_the_overview_fits_one_screen_and_lists_every_command(capsys):
    text = printed_help(capsys, "--help")
    assert_fits_one_screen(text)
    assert re.findall(r"^  (\w+)  +\w", text, re.M) == COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_one_screen_and_has_three_examples_that_parse(capsys, command):
    text = printed_help(capsys, command, "--help")
    assert_fits_one_screen(text)
    examples = re.findall(r"^  fedloom (.*)", text, re.M)
    assert len(examples) == 3
    for example in examples:
        assert parse(shlex.split(example))[0] is load_command(command)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_all_lists_each_setting_once(capsys, command):
    text = printed_help(capsys, command, "--help-all")
    assert max(map(len, text.splitlines())) <= 80
    listed = [name.replace("-", "_") for name in re.findall(r"^  --([\w-]+)", text, re.M)]
    assert len(listed) == len(set(listed))
    assert set(setting_names(load_command(command).GROUPS)) - {"invite"} <= set(listed)


def test_help_all_shows_placeholders_choices_and_defaults(capsys):
    text = " ".join(printed_help(capsys, "server", "--help-all").split())
    for label in "--rounds N", "--out FOLDER", "--round-timeout SECONDS", "--precision fp32|bf16":
        assert f" {label} " in text
    assert "Choices: none, fp16, int8, topk. (default: none)" in text
    assert "Give either this or --dp-epsilon." in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("simulat", "Did you mean simulate? `fedloom --help` lists the commands."),
        ("run --rounds", "--rounds: expected one argument. See `fedloom run --help`."),
        ("run --zzz", "run has no option --zzz. See `fedloom run --help-all`."),
        ("run digits", "run got a value that belongs to no flag."),
        ("sweep a.toml --dryrun", "Did you mean --dry-run?"),
        ("run --no-augmnt", "Did you mean --no-augment?"),
        ("export", "required: RUN, --out. See `fedloom export --help`."),
    ],
)
def test_a_usage_error_gives_the_cause_and_a_pointer(words, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse(words.split())


@pytest.mark.slow
def test_help_all_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fedloom", "run", "--help-all"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "pydantic" in result.stderr and "torch" not in result.stderr
    assert "--dp-clip-quantile" in result.stdout
