"""The text of `fedloom --help`, and of each command's --help and --help-all."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from pydantic.fields import FieldInfo

from ..common.settings.config import GROUP_OF_SETTING, flag
from ..common.settings.group import Placeholder, Section, SettingsGroup, choices, declaring_group

WIDTH = 80
DESCRIPTION_COLUMN = 26  # In --help-all.
MAX_CHOICES_LENGTH = 14  # A longer list of choices is shown as NAME, and listed in the description.
ARGUMENTS = "Arguments"  # The heading of whatever is not a flag for a setting.

OVERVIEW = """\
Usage: fedloom COMMAND [options]
Federated learning with PyTorch. To start, try: fedloom run --dataset digits

{commands}

`fedloom COMMAND --help` shows examples. `fedloom --version` shows the version.
"""
SETTINGS_NOTE = (
    "A setting can also be given as an environment variable (FEDLOOM_CACHE_DIR for --cache-dir) "
    "or as a key in the --config file (cache_dir). A flag overrides a variable, which overrides "
    "the file. To turn off a flag that takes no value, put no- before its name."
)


@dataclass(frozen=True)
class CommandHelp:
    """What a command's --help shows in addition to the docstring of the command's module."""

    usage: str  # What follows `fedloom COMMAND`.
    examples: Sequence[str]
    main_arguments: str  # The most used flags and positional arguments, separated by spaces.


@dataclass(frozen=True)
class Entry:
    """One flag or positional argument, as the help screens and the manual list it."""

    name: str  # Such as --rounds or RUN.
    placeholder: str  # Such as N. It is empty if no value follows the name.
    description: str
    section: str = ARGUMENTS
    default: str = ""  # It is empty if the description gives the default, or there is none.
    choices: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """Return the argument as it is typed, such as "--rounds N"."""
        return f"{self.name} {self.placeholder}".strip()


def describe_setting(group: type[SettingsGroup], name: str) -> Entry:
    """Return the help entry for one setting of a group."""
    field = group.model_fields[name]
    description = re.sub(r"`(\w+)`", _name_as_flag, " ".join(str(field.description).split()))
    if name == "invite":  # It is the one setting that is given without a flag.
        return Entry("INVITE", "", description)
    return Entry(
        name=flag(name),
        placeholder=_placeholder(field),
        description=description,
        section=declaring_group(group, name).section,
        default=_default(field.default),
        choices=tuple(choices(field.annotation)),
    )


def overview(summaries: Mapping[str, Mapping[str, str]]) -> str:
    """Return `fedloom --help`, given each command's summary under the heading of its purpose."""
    lines = []
    for purpose, commands in summaries.items():
        lines.append(f"{purpose}:")
        lines += [f"  {name:<11}{summary}" for name, summary in commands.items()]
    return OVERVIEW.format(commands="\n".join(lines))


def short_help(command: str, description: str, help: CommandHelp, entries: Sequence[Entry]) -> str:
    """Return a command's --help: examples, and one line for each of its main arguments."""
    by_name = {entry.name: entry for entry in entries}
    main = [by_name[name] for name in help.main_arguments.split()]
    width = max(len(entry.label) for entry in main)
    lines = [*_introduction(command, description, help), "Main options:"]
    lines += [f"  {entry.label:<{width}}  {_summary(entry)}" for entry in main]
    lines += ["", f"`{command} --help-all` describes every option in full.", ""]
    return "\n".join(lines)


def full_help(command: str, description: str, help: CommandHelp, entries: Sequence[Entry]) -> str:
    """Return a command's --help-all: every argument, in sections, with choices and defaults."""
    lines = _introduction(command, description, help)
    for section in ARGUMENTS, *Section:
        if listed := [entry for entry in entries if entry.section == section]:
            lines += [f"{section}:", *map(_full_entry, listed), ""]
    if any(entry.section != ARGUMENTS for entry in entries):
        lines += [textwrap.fill(SETTINGS_NOTE, WIDTH, break_on_hyphens=False), ""]
    return "\n".join(lines)


def _introduction(command: str, description: str, help: CommandHelp) -> list[str]:
    """Return the lines that both help screens begin with: usage, description and examples."""
    return [
        f"Usage: {command} {help.usage}",
        *textwrap.wrap(" ".join(description.split()), WIDTH, break_on_hyphens=False),
        "",
        "Examples:",
        *(f"  {example}" for example in help.examples),
        "",
    ]


def _summary(entry: Entry) -> str:
    """Return the first sentence of an entry's description, with its default if that is a value."""
    sentence = _without_backticks(entry.description).partition(". ")[0].removesuffix(".")
    if entry.default in ("", "off", "none"):
        return sentence
    has_other_defaults = "default is" in entry.description
    return f"{sentence} ({'usually' if has_other_defaults else 'default:'} {entry.default})"


def _full_entry(entry: Entry) -> str:
    """Format an entry in two columns. A long label gets a line of its own."""
    text = _without_backticks(entry.description)
    if entry.choices and entry.placeholder == "NAME":
        text += f" Choices: {', '.join(entry.choices)}."
    if entry.default == "on":
        text += f" It is on by default. Turn it off with --no-{entry.name.removeprefix('--')}."
    elif entry.default not in ("", "off"):
        text += f" (default:\N{NO-BREAK SPACE}{entry.default})"
    indent = " " * DESCRIPTION_COLUMN
    text = textwrap.fill(
        text, WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    ).replace("\N{NO-BREAK SPACE}", " ")
    label = f"  {entry.label}  "
    if len(label) > DESCRIPTION_COLUMN:
        return f"{label.rstrip()}\n{text}"
    return label + text[len(label) :]


def _without_backticks(text: str) -> str:
    """Return Markdown text for a terminal: flags stand bare, and other code is in quotes."""
    return re.sub(r"`(--[\w-]+)`", r"\1", text).replace("`", "'")


def _name_as_flag(match: re.Match[str]) -> str:
    """Turn `local_epochs` into `--local-epochs`, and leave other words in backticks alone."""
    return f"`{flag(match[1])}`" if match[1] in GROUP_OF_SETTING else match[0]


def _placeholder(field: FieldInfo) -> str:
    """Return the word that stands for a setting's value: its Placeholder, or one for its type."""
    if field.annotation is bool:
        return ""
    if listed := "|".join(choices(field.annotation)):
        return listed if len(listed) <= MAX_CHOICES_LENGTH else "NAME"
    parts = [*_type_parts(field.annotation), *field.metadata]
    if words := [part.word for part in parts if isinstance(part, Placeholder)]:
        return words[-1]
    if int in parts:
        return "N"
    return "X" if float in parts else "NAME"


def _type_parts(annotation: object) -> Iterable[object]:
    """Yield a type annotation and everything that is nested in it."""
    yield annotation
    for member in get_args(annotation):
        yield from _type_parts(member)


def _default(value: object) -> str:
    """Return a setting's default as text, or "" if it has none that is the same for every user."""
    if value is None or isinstance(value, Path):
        return ""
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:g}" if isinstance(value, float) else str(value)
