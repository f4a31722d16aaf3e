"""The arguments that evaluate, predict and export share, which name a run and one of its models."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..common.errors import InputError
from ..common.files import user_path
from ..common.settings import MachineSettings, config
from ..common.settings.group import split_names
from ..common.text import replace_controls
from . import terminal

if TYPE_CHECKING:
    from ..common.inference.predictions import InferenceRequest
    from ..lab.inference.load import SavedModel


def add_model_arguments(parser: ArgumentParser) -> None:
    """Add the arguments that choose a run, a round and a client."""
    parser.add_argument(
        "run", type=user_path, metavar="RUN", help="A run folder, or the --out folder of a client."
    )
    parser.add_argument(
        "--round",
        default="last",
        metavar="ROUND",
        help="last (the default), best, or a saved round.",
    )
    parser.add_argument(
        "--client",
        type=int,
        metavar="N",
        help="Use the personal model of this client. Give the number of its shard.",
    )
    parser.add_argument(
        "--model", metavar="FILE.py:FUNCTION", help="Your own model's code, if its file has moved."
    )
    parser.add_argument("--task", metavar="FILE.py", help="Your task file, if it has moved.")


def add_data_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of the commands that read data: predict and evaluate."""
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    parser.add_argument(
        "--columns",
        metavar="NAMES",
        help="Column names, in order, if the table has no header. By default the run's columns "
        "are assumed, with or without the --target column.",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="X",
        help="Decision threshold for a model with two classes. The second class is predicted if "
        "its probability is above this. By default it is the threshold that the run chose "
        "for a rare class, or else 0.5.",
    )


def load_saved_model(arguments: Namespace) -> "SavedModel":
    """Load the saved model that the command's arguments name."""
    from ..lab.inference.load import load

    overrides = {
        name: value
        for name in ("model", "task", "test_data")
        if (value := _setting(arguments, name))
    }
    saved = load(arguments.run, overrides).select(arguments.round, arguments.client)
    print_notes(saved.baseline_notes())
    if (threshold := getattr(arguments, "threshold", None)) is None:
        return saved
    if not 0 < threshold < 1:
        raise InputError(f"--threshold is {threshold:g}, and should be between 0 and 1, as in 0.1.")
    return replace(saved, threshold=threshold)


def build_request(values: dict[str, Any], arguments: Namespace) -> "InferenceRequest":
    """Collect the input files, columns and machine settings for `predict` or `evaluate`."""
    from ..common.inference.predictions import InferenceRequest

    return InferenceRequest(
        machine=MachineSettings.from_values(values),
        inputs=getattr(arguments, "inputs", ()),
        columns=split_names(_setting(arguments, "columns")),
        max_tokens=_setting(arguments, "max_tokens"),
        # Progress goes to standard output, where it would corrupt the JSON.
        on_progress=(lambda *_: None) if arguments.json else terminal.show_progress,
    )


def print_notes(notes: Iterable[str]) -> None:
    """Print warnings to standard error, since a program may be reading the results."""
    for note in notes:
        print(replace_controls(note), file=sys.stderr)


def _setting(arguments: Namespace, name: str) -> Any:
    """Return the validated value of a flag such as --columns, or None if it is unset.

    The flag must also be a setting of training runs, and is checked by that setting's rules.
    """
    value = getattr(arguments, name, None)
    return config.check(name, value, config.flag(name)) if value else None
