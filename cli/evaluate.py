"""Score a run's model on the test set, or on other data."""

import json
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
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
        help="A table, images by class, or a path for the task's data. Unset: the run's own.",
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    stored = kept.find(arguments)
    classes: Sequence[str]
    if stored.schema:
        size, scores, notes = kept.open_table_model(stored, values, arguments).evaluate(
            kept.given(arguments, "test_data"), kept.columns(arguments)
        )
        kept.remark(notes)
        classes, noun = stored.schema.classes, "row"
    else:
        model = kept.open_model(stored, values, arguments)
        with terminal.live_display():
            size, scores = model.evaluate(
                (lambda *_: None) if arguments.json else terminal.show_progress
            )
        classes, noun = model.task.classes, "image" if model.dataset else "sample"
    columns = {name: f"accuracy_{name}" for name in classes}
    by_class = {name: scores.pop(column) for name, column in columns.items() if column in scores}
    scores.pop("classes_never_predicted", None)
    scores = dict(sorted(scores.items(), key=lambda pair: pair[0] != "accuracy"))
    if arguments.json:
        finite = {name: score if math.isfinite(score) else None for name, score in scores.items()}
        result = {"round": stored.round, "samples": size} | finite
        print(json.dumps(result | {"class_accuracy": by_class}, indent=2))
        return
    forms = {"accuracy": ".2%", "loss": ".3f"}
    listed = ", ".join(f"{name} {score:{forms.get(name, '.4g')}}" for name, score in scores.items())
    which = "The model" if stored.round is None else f"Round {stored.round}"
    terminal.say(f"{which}: {listed}, on {count(size, noun)}.", "bold")
    for name, score in by_class.items():
        terminal.say(f"{score:>8.1%}  {plain(name)}")
