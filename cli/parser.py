"""The list of commands, and their argument parsers, which have a flag for each setting."""

import argparse
import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NoReturn

from .. import __version__
from ..common.errors import InputError
from ..common.settings import SettingsGroup
from ..common.settings.group import split_names
from . import help_screens
from .help_screens import Entry

# Each command is a module in this folder. It has a docstring, which describes it in the help, a
# list GROUPS of the settings that it takes, a CommandHelp named HELP, main(values, arguments), and
# optionally add_arguments(parser).
COMMANDS_BY_PURPOSE = {
    "Train on one machine": ("run", "simulate"),
    "Train across machines": ("server", "client", "invite", "status"),
    "Run experiments": ("partition", "baseline", "sweep", "report"),
    "Use a trained model": ("evaluate", "predict", "export"),
}
COMMANDS = [name for names in COMMANDS_BY_PURPOSE.values() for name in names]


class Parser(argparse.ArgumentParser):
    """The parser of `fedloom` itself. It raises a one-line InputError for wrong arguments."""

    def error(self, message: str) -> NoReturn:
        """Raise an InputError that points to the help, instead of printing the usage."""
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def format_help(self) -> str:
        """Return the list of commands, grouped by purpose."""
        return help_screens.overview(
            {
                purpose: {name: summary_of(name) for name in names}
                for purpose, names in COMMANDS_BY_PURPOSE.items()
            }
        )


class CommandParser(Parser):
    """The parser of one command. `entries` describes its arguments for the help and the manual."""

    def __init__(self, command: ModuleType, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.command = command
        self.add_argument("--help-all", action=_PrintFullHelp, nargs=0, default=argparse.SUPPRESS)
        if hasattr(command, "add_arguments"):
            command.add_arguments(self)
        self.add_argument("--config", metavar="FILE", help="Read settings from a TOML file.")
        self.entries = [
            _describe_argument(action)
            for action in self._actions
            if action.dest not in ("help", "help_all")
        ]
        for group in command.GROUPS:
            for name in group.model_fields:
                self._add_setting(group, name)
        self.entries.sort(key=lambda entry: entry.name.startswith("-"))  # Positional ones first.

    @property
    def flags(self) -> list[str]:
        """All option names of the command, including negated ones such as `--no-augment`."""
        return [flag for action in self._actions for flag in action.option_strings]

    def format_help(self) -> str:
        """Return the help that fits on one screen."""
        description = str(self.command.__doc__)
        return help_screens.short_help(self.prog, description, self.command.HELP, self.entries)

    def format_full_help(self) -> str:
        """Return the help that lists every argument."""
        description = str(self.command.__doc__)
        return help_screens.full_help(self.prog, description, self.command.HELP, self.entries)

    def _add_setting(self, group: type[SettingsGroup], name: str) -> None:
        """Add the flag for one setting. Its value stays text, which the setting itself checks."""
        entry = help_screens.describe_setting(group, name)
        self.entries.append(entry)
        if name == "invite":
            self.add_argument(name, nargs="*")
        elif name == "missing":  # It may be given once for each column.
            self.add_argument(entry.name, action="extend", type=split_names)
        elif name == "option":
            self.add_argument(entry.name, action="append")
        elif group.model_fields[name].annotation is bool:
            self.add_argument(entry.name, action=argparse.BooleanOptionalAction)
        else:
            self.add_argument(entry.name)


class _PrintFullHelp(argparse.Action):
    """The action of --help-all. Like --help, it exits before required arguments are checked."""

    def __call__(self, parser: Any, *arguments: Any, **options: Any) -> None:
        print(parser.format_full_help(), end="")
        parser.exit()


def load_command(name: str) -> ModuleType:
    """Import the module of a command."""
    return importlib.import_module(f".{name}", __package__)


def summary_of(name: str) -> str:
    """Return the sentence that says what a command does."""
    return str(load_command(name).__doc__).splitlines()[0]


def build_parsers() -> tuple[Parser, Mapping[str, CommandParser]]:
    """Return the parser of `fedloom`, and the parsers of its commands by name."""
    parser = Parser(prog="fedloom")
    parser.add_argument("--version", action="version", version=f"fedloom {__version__}")
    subparsers = parser.add_subparsers(
        dest="command", metavar="COMMAND", prog="fedloom", parser_class=CommandParser
    )
    return parser, {
        name: subparsers.add_parser(name, command=load_command(name)) for name in COMMANDS
    }


def _describe_argument(action: argparse.Action) -> Entry:
    """Return the help entry for an argument that is not a setting."""
    placeholder = str(action.metavar or "")
    if action.option_strings:
        return Entry(action.option_strings[0], placeholder, str(action.help))
    return Entry(placeholder, "", str(action.help))
