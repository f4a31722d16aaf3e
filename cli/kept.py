"""What `evaluate`, `predict` and `export` share: naming a run, and one of its models."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..common.errors import InputError
from ..common.files import user_path
from ..common.settings import Machine, config
from ..common.settings.table import names_in
from ..common.text import printable

if TYPE_CHECKING:
    from ..lab.models.table_model import TableModel
    from ..lab.models.text_model import TextModel
    from ..lab.reports.kept import KeptModel
    from ..lab.reports.stored import Stored


def add_arguments(parser: ArgumentParser, reads_data: bool = True) -> None:
    parser.add_argument(
        "run", type=user_path, metavar="RUN", help="A run folder, or a site's from client --out."
    )
    parser.add_argument(
        "--round", default="last", help="last, best, or a round that was kept. (default: last)"
    )
    parser.add_argument(
        "--client", type=int, metavar="SHARD", help="With personal models: the one of this client."
    )
    parser.add_argument(
        "--model", metavar="FILE.py:FUNCTION", help="Your own model, if it is elsewhere by now."
    )
    parser.add_argument("--task", metavar="FILE.py", help="Your task, if it is elsewhere by now.")
    if reads_data:
        parser.add_argument("--json", action="store_true", help="Print JSON.")
        parser.add_argument(
            "--columns",
            metavar="NAMES",
            help="The columns, in order, of a table with no header. Unset: the run's, with or "
            "without the target.",
        )


def find(arguments: Namespace) -> "Stored":
    from ..lab.reports.stored import open_stored

    stored = open_stored(arguments.run, arguments.round, arguments.client)
    for name in "model", "task":
        if stored.tuning and getattr(arguments, name):
            raise InputError(f"{stored.folder} has a pretrained model. Leave out --{name}.")
    return stored


def open_model(stored: "Stored", values: dict[str, Any], arguments: Namespace) -> "KeptModel":
    from ..lab.reports.kept import open_kept

    if given(arguments, "columns"):
        raise InputError(f"{stored.folder} was not trained on a table. Leave out --columns.")
    names = "model", "task", "test_data"
    overrides = {name: value for name in names if (value := given(arguments, name))}
    return open_kept(stored, overrides, Machine.pick(values))


def open_table_model(
    stored: "Stored", values: dict[str, Any], arguments: Namespace
) -> "TableModel":
    import torch

    from ..lab.models.table_model import TableModel

    if stored.tuning:
        return open_text_model(stored, values)
    for name in "model", "task", "top":
        if getattr(arguments, name, None) is not None:
            raise InputError(f"{stored.folder} was trained on a table. Leave out --{name}.")
    torch.set_num_threads(Machine.pick(values).threads)
    return TableModel.of(stored)


def open_text_model(stored: "Stored", values: dict[str, Any]) -> "TextModel":
    from ..lab.models.text_model import open_text

    return open_text(stored, Machine.pick(values))


def given(arguments: Namespace, name: str) -> Any:
    """The checked value of a flag that is also a run's setting, or None."""
    value = getattr(arguments, name, None)
    return config.check(name, value, config.flag(name)) if value else None


def columns(arguments: Namespace) -> list[str]:
    return names_in(given(arguments, "columns"))


def remark(lines: Iterable[str]) -> None:
    """Apart from the results, which a program may be reading."""
    for line in lines:
        print(printable(line), file=sys.stderr)
