"""What `evaluate` and `predict` share: naming a run, and one of its models."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from ..common.files import user_path
from ..common.settings import Machine, config

if TYPE_CHECKING:
    from ..lab.reports.kept import KeptModel


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=user_path, metavar="RUN", help="A run folder.")
    parser.add_argument(
        "--round", default="last", help="last, best, or a round that was kept. (default: last)"
    )
    parser.add_argument(
        "--model", metavar="FILE.py:FUNCTION", help="Your own model, if it is elsewhere by now."
    )
    parser.add_argument("--task", metavar="FILE.py", help="Your task, if it is elsewhere by now.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def open_model(values: dict[str, Any], arguments: Namespace) -> "KeptModel":
    from ..lab.reports.kept import open_kept

    overrides = {
        name: config.check(name, value, config.flag(name))
        for name in ("model", "task", "test_data")
        if (value := getattr(arguments, name, None))
    }
    return open_kept(arguments.run, arguments.round, overrides, Machine.pick(values))
