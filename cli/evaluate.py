"""Evaluate a trained model on the test set, or on other data.

It prints the model's metrics.
"""

import json
import math
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from ..common.metric_info import METRICS, describe_cases, metric_info
from ..common.settings import MachineSettings
from ..common.text import align_columns, pluralize, sanitize
from . import inference_arguments, terminal
from .help_screens import CommandHelp

if TYPE_CHECKING:
    from ..lab.inference.evaluate import Evaluation
    from ..lab.inference.load import SavedModel

GROUPS = [MachineSettings]
HELP = CommandHelp(
    usage="RUN [options]",
    examples=(
        "fedloom evaluate runs/first",
        "fedloom evaluate runs/first --round best --json",
        "fedloom evaluate results --test-data checked.csv",
    ),
    main_arguments=(
        "RUN --test-data --round --threshold --client --json --columns --model --task --device"
    ),
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fedloom evaluate`."""
    inference_arguments.add_model_arguments(parser)
    inference_arguments.add_data_arguments(parser)
    parser.add_argument(
        "--test-data",
        metavar="PATH",
        help="Data to evaluate on, instead of the run's test set. It is a table, a folder with a "
        "subfolder of images for each class, or a path for the task's `data` function.",
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Score the saved model that the arguments name, and print its metrics."""
    from ..lab.inference.evaluate import evaluate

    saved = inference_arguments.load_saved_model(arguments)
    with terminal.live_display():
        evaluation = evaluate(saved, inference_arguments.build_request(values, arguments))
    inference_arguments.print_notes(evaluation.notes)
    if arguments.json:
        _print_json(evaluation, saved.round, saved.threshold)
    else:
        _print_text(evaluation, saved, arguments.test_data or "the run's test set")


def _print_json(
    evaluation: "Evaluation", round_number: int | None, threshold: float | None
) -> None:
    # JSON has no NaN or infinity, so those are printed as null.
    metrics = {
        name: value if math.isfinite(value) else None for name, value in evaluation.metrics.items()
    }
    result: dict[str, Any] = {
        "round": round_number,
        "samples": evaluation.num_samples,
        **metrics,
        "class_accuracy": evaluation.class_accuracy,
    }
    if threshold:
        result["threshold"] = threshold
    if intervals := evaluation.intervals:
        result["intervals"] = {name: [each.low, each.high] for name, each in intervals.items()}
        if evaluation.group:
            result |= {"group": evaluation.group, "groups": evaluation.num_groups}
    print(json.dumps(result, indent=2))


def _print_text(evaluation: "Evaluation", saved: "SavedModel", data_name: str) -> None:
    positive_class = sanitize(saved.schema.positive_class) if saved.schema else ""
    samples = pluralize(evaluation.num_samples, evaluation.noun)
    terminal.say(f"Scores of {saved} on {samples} of {data_name}:", "bold")
    table = []
    for name, value in evaluation.metrics.items():
        info = metric_info(name)
        interval = evaluation.intervals.get(name)
        ends = f"95% CI {info.format_interval(interval.low, interval.high)}" if interval else ""
        table.append([info.label, info.format(value), ends, describe_cases(name, positive_class)])
    for line in align_columns(table):
        terminal.say(f"  {line}")
    if evaluation.intervals:
        counted = f"the {samples}"
        if evaluation.group:
            counted = f"{pluralize(evaluation.num_groups, 'group')} by {sanitize(evaluation.group)}"
        terminal.say(f"The confidence intervals (CI) count {counted} as independent.")
    if evaluation.decision_rule:
        terminal.say(sanitize(evaluation.decision_rule, 500))
    if evaluation.class_accuracy:
        terminal.say("Accuracy on each class:")
    for name, accuracy in evaluation.class_accuracy.items():
        terminal.say(f"{metric_info('accuracy').format(accuracy):>8}  {sanitize(name)}")
    for name in evaluation.metrics:
        if name in METRICS:
            terminal.say(f"{METRICS[name].title}: {METRICS[name].explanation}", "dim")
