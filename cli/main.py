"""The `fedloom` command: parsing its arguments, running a subcommand, and exiting."""

import argparse
import importlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from .. import __version__
from ..common.combination_checks import check_settings
from ..common.docker_compose import flags_to_variables
from ..common.errors import FedloomError, InputError
from ..common.host import keep_freed_memory
from ..common.settings import SettingsGroup, config, setting_names
from ..common.settings.group import choices, split_names
from ..common.text import did_you_mean, replace_controls
from . import terminal

# Each command is a module in this folder. It has a docstring, which is its help, a list GROUPS of
# the settings that it takes, main(values, arguments), and optionally add_arguments(parser).
COMMANDS = (
    "run",
    "server",
    "client",
    "status",
    "invite",
    "simulate",
    "baseline",
    "sweep",
    "partition",
    "report",
    "evaluate",
    "predict",
    "export",
)
HELP_EPILOG = (
    "Each setting is also a variable (--local-epochs is FEDLOOM_LOCAL_EPOCHS) and a key in the "
    "--config file (local_epochs). A flag overrides a variable, which overrides the file."
)


class CommandParser(argparse.ArgumentParser):
    """An argument parser that raises a one-line InputError instead of printing its usage."""

    def error(self, message: str) -> NoReturn:
        """Raise an InputError that points to the command's help."""
        raise InputError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the command that `argv` names, and exit the process with its status."""
    # gRPC's own log lines would only repeat, less clearly, what fedloom explains.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Nothing forks once gRPC has started.
    keep_freed_memory()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, partial(_exit_on_signal, os.getpid()))
    try:
        command, values, arguments = parse(sys.argv[1:] if argv is None else argv)
        command.main(values, arguments)
    except FedloomError as error:
        notes = [line for note in getattr(error, "__notes__", ()) for line in note.splitlines()]
        lines = [*map(replace_controls, notes), f"fedloom: {flags_to_variables(str(error))}"]
        _exit(error.exit_status, "\n".join(lines))
    _exit(0)


def parse(argv: Sequence[str]) -> tuple[ModuleType, dict[str, Any], argparse.Namespace]:
    """Return the command's module, its checked settings, and its other arguments."""
    commands = {name: importlib.import_module(f".{name}", __package__) for name in COMMANDS}
    parser = _build_parser(commands)
    arguments, unknown = parser.parse_known_args(argv)
    if not arguments.command:
        parser.print_help()
        sys.exit(2)
    command = commands[arguments.command]
    accepted = setting_names(command.GROUPS)
    if unknown:
        _refuse_unknown_argument(unknown[0], arguments.command, accepted)

    flags = vars(arguments)
    if "invite" in flags:
        flags["invite"] = " ".join(flags["invite"]) or None
    config_file = arguments.config or os.environ.get("FEDLOOM_CONFIG")
    config_path = Path(config_file) if config_file else None
    values = config.gather(command.GROUPS, flags, config_path)
    arguments.superseded = {}
    if "recipe" in accepted:  # The command trains.
        arguments.superseded = config.superseded_defaults(command.GROUPS, flags, config_path)
    values = {name: value for name, value in values.items() if name not in arguments.superseded}
    check_settings(values, accepted)
    return command, values, arguments


def _build_parser(commands: Mapping[str, ModuleType]) -> CommandParser:
    """Build the parser, with a subcommand for each module and a flag for each of its settings."""
    parser = CommandParser(
        prog="fedloom", description="Federated learning with PyTorch, over gRPC."
    )
    parser.add_argument("--version", action="version", version=f"fedloom {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in commands.items():
        summary = str(command.__doc__).splitlines()[0]
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, epilog=HELP_EPILOG, allow_abbrev=False
        )
        subparser.add_argument("--config", metavar="FILE", help="A TOML file of settings.")
        if hasattr(command, "add_arguments"):
            command.add_arguments(subparser)
        for group in command.GROUPS:
            _add_settings(subparser, group)
    return parser


def _add_settings(parser: argparse.ArgumentParser, group: type[SettingsGroup]) -> None:
    """Add one flag for each setting in a group of settings, as a section of the command's help."""
    section = parser.add_argument_group(group.title)
    for name, field in group.model_fields.items():
        text = str(field.description).replace("%", "%%")
        if name == "invite":
            section.add_argument(name, nargs="*", metavar="HOST:PORT | INVITE", help=text)
        elif field.annotation is bool:
            if field.default:
                text += " (default: on)"
            section.add_argument(
                config.flag(name), action=argparse.BooleanOptionalAction, help=text
            )
        else:
            if field.default is not None:
                text += f" (default: {field.default})"
            metavar = "|".join(choices(field.annotation)) or name.split("_")[-1].upper()
            if name == "missing":  # It may be given once for each column.
                section.add_argument("--missing", action="extend", type=split_names, help=text)
            elif name == "option":
                section.add_argument("--option", action="append", metavar="NAME=VALUE", help=text)
            else:
                section.add_argument(config.flag(name), metavar=metavar, help=text)


def _refuse_unknown_argument(argument: str, command: str, accepted: Sequence[str]) -> NoReturn:
    """Raise an InputError for an unknown flag, and suggest a similar one.

    No argument's value is shown, since it may be a secret access code.
    """
    flags = [config.flag(name) for name in accepted]
    option = argument.partition("=")[0]
    if option == "--invite" and option in flags:
        raise InputError(f"Give the invite with no flag: fedloom {command} INVITE.")
    problem = f"no option {option}" if option.startswith("-") else "no place for a bare argument"
    raise InputError(f"{command} has {problem}.{did_you_mean(option, flags)}")


def _exit_on_signal(pid: int, number: int, frame: object) -> None:
    """Exit at once on Ctrl-C or SIGTERM. That is clean, as every file is safe against SIGKILL."""
    if os.getpid() == pid:  # A child that was forked a moment ago still has this handler.
        _exit(130, f"Interrupted. {terminal.after_interrupt}".strip())


def _exit(status: int, message: str = "") -> NoReturn:
    """Kill the child processes, restore the terminal, print the message, and exit."""
    try:
        # A daemon process cannot start children. Without this, a pool's thread could replace a
        # worker that is killed here, and the new one would print a traceback when we are gone.
        multiprocessing.current_process().daemon = True
        children = multiprocessing.active_children()
        for child in children:
            child.kill()
        for child in children:
            child.join(2)
        terminal.restore()
        if message:
            print(message, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)  # An ordinary exit would wait for a thread that is training.
