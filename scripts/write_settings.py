"""Write settings.md, and Compose's list of variables, from the settings themselves: `make docs`."""

import textwrap
from pathlib import Path
from statistics import mode

from fedloom.cli.help_screens import ARGUMENTS, Entry, describe_setting
from fedloom.cli.parser import build_parsers, summary_of
from fedloom.common.settings import ALL_GROUPS, CLIENT_GROUPS, SERVER_GROUPS
from fedloom.common.settings.config import variable
from fedloom.common.settings.group import Section, setting_names

PAGE = Path(__file__).parents[1] / "docs/reference/settings.md"
VARIABLES = Path(__file__).parents[1] / "docker/variables.env"
# docker-compose.yml sets these itself, and a client's invite comes through a volume.
SET_BY_COMPOSE = {
    "host",
    "advertise",
    "invite",
    "invite_file",
    "state_dir",
    "data_dir",
    "cache_dir",
    "dashboard_host",
    "linger",
}
OPENING = """\
# Commands and settings

<!-- Written by `make docs` from common/settings/ and cli/. Do not edit it by hand. -->

This page lists every command and every setting. In a terminal, `fedloom COMMAND --help` shows
examples and the most used flags, and `fedloom COMMAND --help-all` shows all its flags.

## Commands

| Command | What it does |
| --- | --- |
{commands}

A command exits with status 0 when it succeeds, 2 when a setting or an input is wrong, 130 when it
is interrupted, and 1 after any other failure.

## How to give a setting

Every setting can be given in four ways. Its name is the same in each, apart from the spelling.

| Where | A value | On | Off |
| --- | --- | --- | --- |
| Flag | `--local-epochs 5` | `--augment` | `--no-augment` |
| Environment variable | `FEDLOOM_LOCAL_EPOCHS=5` | `FEDLOOM_AUGMENT=1` | `FEDLOOM_AUGMENT=0` |
| Config file | `local_epochs = 5` | `augment = true` | `augment = false` |
| [Python](python.md) | `local_epochs=5` | `augment=True` | `augment=False` |

A flag overrides an environment variable, which overrides the config file, which overrides the
default. The Python functions read only their arguments.

In the tables below, `N` is a whole number, `X` is any number, and `SHARE` is a number between 0
and 1. A plural such as `NAMES` is a list with commas between its items. Where the default is
blank, the setting is either not used or chosen as its description says.

### Config files

A config file is a TOML file in UTF-8. Name it with `--config FILE` or with `FEDLOOM_CONFIG`.

```toml
dataset = "digits"
rounds = 50
local_epochs = 5
out = 'C:\\runs\\first'  # Put a Windows path in single quotes.
```

Each command skips the settings of other commands, so one file can serve them all. Every run saves
its settings as `config.toml` in its folder. Pass that file to `--config` to repeat the run.

### Which settings can change when a run resumes

The settings from [Data and partitioning](#data-and-partitioning) to [Privacy](#privacy) define the
*experiment*: they determine the result. You give them to the server, which sends them to its
clients. A run resumes only with the same values, except that you can raise `--rounds`. The settings
in the later sections belong to one machine, and can change when a run resumes.
"""
ARGUMENTS_OPENING = """\
## Arguments of single commands

These are given only on the command line. The exception is `INVITE`, which can also be given as
`FEDLOOM_INVITE`, or as `invite` in a config file.

| Argument | Commands | Description |
| --- | --- | --- |"""


def page() -> str:
    """Return the text of settings.md: the commands, how to give settings, and all settings."""
    _, parsers = build_parsers()
    commands_of: dict[Entry, tuple[str, ...]] = {}
    for command, parser in parsers.items():
        for entry in parser.entries:
            commands_of[entry] = (*commands_of.get(entry, ()), command)
    settings = dict.fromkeys(
        describe_setting(group, name) for group in ALL_GROUPS for name in group.model_fields
    )

    commands = "\n".join(f"| `fedloom {name}` | {summary_of(name)} |" for name in parsers)
    lines = [OPENING.format(commands=commands)]
    for section in Section:
        entries = [entry for entry in settings if entry.section == section]
        usual = mode(commands_of[entry] for entry in entries)
        lines += [
            f"## {section}\n",
            textwrap.fill(f"These settings are for {_in_backticks(usual)}.", 100) + "\n",
            "| Flag | Default | Description |\n| --- | --- | --- |",
            *(_setting_row(entry, commands_of[entry], usual) for entry in entries),
            "",
        ]
    lines.append(ARGUMENTS_OPENING)
    for entry, users in commands_of.items():
        if entry.section == ARGUMENTS and entry.name != "--config":
            lines.append(f"| `{entry.label}` | {_in_backticks(users)} | {entry.description} |")
    return "\n".join([*lines, ""])


def _setting_row(entry: Entry, commands: tuple[str, ...], usual: tuple[str, ...]) -> str:
    """Return a setting's table row. It names the commands if they differ from its section's."""
    text = entry.description.replace("<", "&lt;")
    if entry.choices:
        text += f" Choices: {_in_backticks(entry.choices)}."
    if more := tuple(name for name in commands if name not in usual):
        text += f" Also for {_in_backticks(more)}."
    if fewer := tuple(name for name in usual if name not in commands):
        text += f" Not for {_in_backticks(fewer)}."
    # A | would end the table's cell, and MkDocs and GitHub escape it differently.
    label = f"{entry.name} NAME" if "|" in entry.placeholder else entry.label
    default = f"`{entry.default}`" if entry.default else ""
    return f"| `{label}` | {default} | {text} |"


def _in_backticks(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def variables() -> str:
    """Return the text of variables.env: the variables that Compose passes to its containers."""
    names = sorted(set(setting_names(SERVER_GROUPS + CLIENT_GROUPS)) - SET_BY_COMPOSE)
    comment = "# Written by `make docs`. Each of these passes from the shell to the containers."
    return "\n".join([comment, "HF_ENDPOINT", "HF_TOKEN", *map(variable, ["config", *names]), ""])


if __name__ == "__main__":
    VARIABLES.write_text(variables(), encoding="utf-8", newline="\n")
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
