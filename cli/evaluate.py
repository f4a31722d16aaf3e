"""Score a run's model on the test set, or on other data."""

import json
import math
from argparse import ArgumentParser, Namespace
from typing import Any

from ..common.settings import Machine
from ..common.text import count, plain
from . import kept, terminal

GROUPS = [Machine]


def add_arguments(parser: ArgumentParser) -> None:
    kept.add_arguments(parser)
    parser.add_argument(
        "--test-data",
        metavar="PATH",
        help="Images by class, or a path for the task's data. Unset: the run's own test set.",
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    model = kept.open_model(values, arguments)
    with terminal.live_display():
        size, scores = model.evaluate(
            (lambda *_: None) if arguments.json else terminal.show_progress
        )
    columns = {name: f"accuracy_{name}" for name in model.task.classes}
    by_class = {name: scores.pop(column) for name, column in columns.items() if column in scores}
    scores.pop("classes_never_predicted", None)
    scores = dict(sorted(scores.items(), key=lambda pair: pair[0] != "accuracy"))
    if arguments.json:
        finite = {name: score if math.isfinite(score) else None for name, score in scores.items()}
        result = {"round": model.round, "samples": size} | finite
        print(json.dumps(result | {"class_accuracy": by_class}, indent=2))
        return
    forms = {"accuracy": ".2%", "loss": ".3f"}
    listed = ", ".join(f"{name} {score:{forms.get(name, '.4g')}}" for name, score in scores.items())
    on = count(size, "image" if model.dataset else "sample")
    terminal.say(f"Round {model.round}: {listed}, on {on}.", "bold")
    for name, score in by_class.items():
        terminal.say(f"{score:>8.1%}  {plain(name)}")
