"""The `fedloom` command: flags made from the settings, exit statuses, and Ctrl-C."""

import argparse
import importlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from .. import __version__
from ..common.compatibility import check_settings
from ..common.compose import reworded
from ..common.errors import FedloomError, InputError
from ..common.host import keep_freed_memory
from ..common.settings import SettingsGroup, config, setting_names
from ..common.settings.group import choices
from ..common.text import did_you_mean, replace_controls
from . import terminal

# Each is a module with a docstring, GROUPS and main(values, arguments); some add `arguments`.
COMMANDS = (
    *("run", "server", "client", "status", "invite"),
    *("simulate", "baseline", "sweep", "partition", "report"),
    *("evaluate", "predict", "export"),
)
PRECEDENCE = (
    "Each setting is also a variable (--local-epochs is FEDLOOM_LOCAL_EPOCHS) and a key in the "
    "--config file (local_epochs). A flag beats a variable, which beats the file."
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    # gRPC's own log lines would only repeat, obscurely, what fedloom explains.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Nothing forks once gRPC has started.
    keep_freed_memory()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, partial(_interrupt, os.getpid()))
    try:
        module, values, arguments = parse(sys.argv[1:] if argv is None else argv)
        module.main(values, arguments)
    except FedloomError as error:
        notes = [line for note in getattr(error, "__notes__", ()) for line in note.splitlines()]
        lines = [*map(replace_controls, notes), f"fedloom: {reworded(str(error))}"]
        _exit(error.exit_status, "\n".join(lines))
    _exit(0)


def parse(argv: Sequence[str]) -> tuple[ModuleType, dict[str, Any], argparse.Namespace]:
    """The command, its checked settings, and its other arguments."""
    parser = Parser(prog="fedloom", description="Federated learning with PyTorch, over gRPC.")
    parser.add_argument("--version", action="version", version=f"fedloom {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    modules = {name: importlib.import_module(f".{name}", __package__) for name in COMMANDS}
    for name, module in modules.items():
        summary = str(module.__doc__).splitlines()[0]
        options: dict[str, Any] = {"epilog": PRECEDENCE, "allow_abbrev": False}
        _declare(subparsers.add_parser(name, help=summary, description=summary, **options), module)
    arguments, unknown = parser.parse_known_args(argv)
    if not arguments.command:
        parser.print_help()
        sys.exit(2)
    module = modules[arguments.command]
    if unknown:
        known = [config.flag(name) for group in module.GROUPS for name in group.model_fields]
        word = unknown[0].partition("=")[0]  # Only a flag is echoed: the rest may be an invite.
        what = f"no option {word}." if word.startswith("-") else "no place for a bare argument."
        if word == "--invite" and word in known:
            raise InputError(f"Give the invite with no flag: fedloom {arguments.command} INVITE.")
        raise InputError(f"{arguments.command} has {what}{did_you_mean(word, known)}")
    flags = vars(arguments)
    if "invite" in flags:
        flags["invite"] = " ".join(flags["invite"]) or None
    file = arguments.config or os.environ.get("FEDLOOM_CONFIG")
    values = config.gather(module.GROUPS, flags, Path(file) if file else None)
    check_settings(values, setting_names(module.GROUPS))
    return module, values, arguments


def _declare(parser: argparse.ArgumentParser, module: ModuleType) -> None:
    parser.add_argument("--config", metavar="FILE", help="A TOML file of settings.")
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    groups: list[type[SettingsGroup]] = module.GROUPS
    for group in groups:
        section = parser.add_argument_group(group.title)
        for name, field in group.model_fields.items():
            text = str(field.description).replace("%", "%%")
            if name == "invite":
                section.add_argument(name, nargs="*", metavar="HOST:PORT | INVITE", help=text)
            elif field.annotation is bool:
                text += " (default: on)" if field.default else ""
                section.add_argument(
                    config.flag(name), action=argparse.BooleanOptionalAction, help=text
                )
            else:
                text += "" if field.default is None else f" (default: {field.default})"
                metavar = "|".join(choices(field.annotation)) or name.split("_")[-1].upper()
                section.add_argument(config.flag(name), metavar=metavar, help=text)


def _interrupt(pid: int, number: int, frame: object) -> None:
    """Every file is safe against SIGKILL, so the quickest way out is also a clean one."""
    if os.getpid() == pid:  # and not a child that was forked a moment ago
        _exit(130, f"Interrupted. {terminal.after_interrupt}".strip())


def _exit(status: int, message: str = "") -> NoReturn:
    try:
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
