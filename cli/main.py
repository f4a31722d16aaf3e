"""The `fedloom` command: parsing its arguments, and running a subcommand."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from ..common.combination_checks import check_settings
from ..common.docker_compose import flags_to_variables
from ..common.errors import FedloomError, InputError
from ..common.host import keep_freed_memory
from ..common.settings import config, setting_names
from ..common.text import did_you_mean, replace_controls
from .exiting import exit_now, handle_signals
from .parser import COMMANDS, CommandParser, build_parsers, load_command


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the command that `argv` names, and exit the process with its status."""
    # gRPC's own log lines would only repeat, less clearly, what fedloom explains.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Nothing forks once gRPC has started.
    keep_freed_memory()
    handle_signals()
    try:
        command, values, arguments = parse(sys.argv[1:] if argv is None else argv)
        command.main(values, arguments)
    except FedloomError as error:
        notes = [line for note in getattr(error, "__notes__", ()) for line in note.splitlines()]
        lines = [*map(replace_controls, notes), f"fedloom: {flags_to_variables(str(error))}"]
        exit_now(error.exit_status, "\n".join(lines))
    exit_now(0)


def parse(argv: Sequence[str]) -> tuple[ModuleType, dict[str, Any], argparse.Namespace]:
    """Return the command's module, its checked settings, and its other arguments."""
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        advice = did_you_mean(argv[0][:99], COMMANDS)
        raise InputError(f"That is not a command.{advice} `fedloom --help` lists the commands.")
    parser, command_parsers = build_parsers()
    arguments, unknown = parser.parse_known_args(argv)
    if not arguments.command:
        parser.print_help()
        sys.exit(2)
    command = load_command(arguments.command)
    accepted = setting_names(command.GROUPS)
    if unknown:
        _refuse_unknown_argument(unknown[0], arguments.command, command_parsers[arguments.command])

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


def _refuse_unknown_argument(argument: str, command: str, parser: CommandParser) -> NoReturn:
    """Raise an InputError for an unknown flag, and suggest a similar one.

    No argument's value is shown, since it may be a secret access code.
    """
    names = [entry.name for entry in parser.entries]
    option = argument.partition("=")[0]
    if option == "--invite" and "INVITE" in names:
        raise InputError(f"Give the invite with no flag: fedloom {command} INVITE.")
    if not option.startswith("-"):
        raise InputError(
            f"{command} got a value that belongs to no flag. Put a value with spaces in quotes. "
            f"See `fedloom {command} --help`."
        )
    advice = did_you_mean(option, parser.flags) or f" See `fedloom {command} --help-all`."
    raise InputError(f"{command} has no option {option}.{advice}")
