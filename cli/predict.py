"""Make predictions for new data with a trained model.

It predicts the rows of a table, classifies images or texts, or answers prompts.
"""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.table import Table

from ..common.errors import InputError
from ..common.files import user_path
from ..common.settings import MachineSettings
from ..common.text import pluralize, replace_controls, sanitize
from . import inference_arguments, terminal
from .help_screens import CommandHelp

if TYPE_CHECKING:
    from ..common.inference.predictions import Predictions
    from ..lab.inference.load import SavedModel

GROUPS = [MachineSettings]
HELP = CommandHelp(
    usage="RUN INPUT... [options]",
    examples=(
        "fedloom predict results new-patients.csv --out predictions.csv",
        "fedloom predict results photos --top 5",
        'fedloom predict results "Where is my card?"',
    ),
    main_arguments=(
        "RUN INPUT --out --round --top --threshold --max-tokens --client --json --columns --device"
    ),
)
DEFAULT_TOP = 3
MAX_PREVIEW_ROWS = 40
MAX_PREVIEW_CELL_LENGTH = 24
COLUMN_GAP = 2


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fedloom predict`."""
    inference_arguments.add_model_arguments(parser)
    inference_arguments.add_data_arguments(parser)
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="A table, images, or texts in quotes. A table is a CSV, Excel or Parquet file. "
        "Images are files or folders. Texts may also be in a .txt file, one on each line. A "
        "language model also takes a .jsonl file of chats.",
    )
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="FILE",
        help="Save the results as .csv, .tsv, .xlsx or .parquet. The file holds the inputs and "
        "their predictions.",
    )
    parser.add_argument(
        "--max-tokens",
        metavar="N",
        help="Maximum length of a language model's answer. By default it is the run's max_tokens.",
    )
    parser.add_argument(
        "--top",
        type=int,
        metavar="N",
        help=f"Number of classes to show for an image or a text. By default it is {DEFAULT_TOP}.",
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Run the saved model on the command's inputs, and write or print its predictions."""
    if arguments.top is not None and arguments.top < 1:
        raise InputError(f"--top is {arguments.top}, and should be 1 or more.")
    from ..common.threshold import describe_threshold, single_answer_notes
    from ..lab.inference.output_path import check_output
    from ..lab.inference.prediction_files import check_suffix, printable_csv, write_predictions

    saved = inference_arguments.load_saved_model(arguments)
    out = arguments.out
    if out:
        check_output(out, saved, inputs=arguments.inputs)
        check_suffix(out)
    request = inference_arguments.build_request(values, arguments)
    if request.max_tokens and not saved.experiment.model.chat:
        raise InputError(
            "This is no language model that was tuned on chats. Leave out --max-tokens."
        )
    task, model = saved.build(request.machine)
    with terminal.live_display():
        predictions = task.predict(model, request)
    top = _choose_top(predictions, arguments.top)
    if saved.threshold:
        rule = describe_threshold(saved.threshold, predictions.classes)
        notes = [*predictions.notes, rule]
        predictions = replace(predictions, threshold=saved.threshold, notes=notes)
    elif classes := predictions.classes:
        answers = {classes[label] for label in set(predictions.labels.tolist())}
        warnings = single_answer_notes(answers, classes, len(predictions))
        predictions = replace(predictions, notes=[*predictions.notes, *warnings])

    inference_arguments.print_notes(predictions.notes)
    if out:
        write_predictions(predictions, saved, out)
    if arguments.json and top:
        _write_stdout(_top_classes_json(predictions, top))
    elif arguments.json:
        _write_stdout(_all_outputs_json(predictions))
    elif out:
        terminal.say(_describe_file(predictions, saved, out))
    elif top:
        _print_top_classes(predictions, top)
    elif predictions.answers:
        _print_answers(predictions)
    elif sys.stdout.isatty():
        _print_preview(predictions)
    else:
        _write_stdout(printable_csv(predictions))


def _choose_top(predictions: "Predictions", requested: int | None) -> int | None:
    """Return how many of the most likely classes to print for each input.

    `requested` is the value of --top. None means that a table of all the model's outputs is printed
    instead.
    """
    if predictions.captions is None:
        if requested:
            raise InputError(
                f"This model gives every output for each {predictions.noun}. Leave out --top."
            )
        return None
    return requested if predictions.table_path else requested or DEFAULT_TOP


def _describe_file(predictions: "Predictions", saved: "SavedModel", out: Path) -> str:
    """Return the message that says what was written to the output file."""
    inputs = pluralize(len(predictions), predictions.noun)
    if not predictions.table_path:
        return f"Wrote the answers for {inputs} to {out}."
    column = predictions.output_names[0]
    return f"Wrote {inputs} to {out}, with {saved}. The answers are in the column {column}."


def _print_top_classes(predictions: "Predictions", top: int) -> None:
    """Print one line for each input, with its most likely classes."""
    captions = predictions.captions or ()
    rows = zip(captions, predictions.top_classes(top), predictions.labels, strict=True)
    for caption, classes, label in rows:
        ranking = ", ".join(f"{sanitize(name)} {share:.1%}" for name, share in classes.items())
        if predictions.threshold:
            ranking = f"{sanitize(predictions.classes[label])} ({ranking})"
        terminal.say(f"{sanitize(caption)}: {ranking}")


def _print_answers(predictions: "Predictions") -> None:
    """Print a language model's answers. If there are several, each follows its prompt."""
    blocks = list(predictions.answers)
    if len(blocks) > 1:
        blocks = [
            f"> {prompt}\n{text}" for prompt, text in zip(predictions.ids, blocks, strict=True)
        ]
    lines = "\n\n".join(blocks).replace("\r\n", "\n").split("\n")
    # A model can write a terminal's escape codes.
    safe_lines = ("\t".join(map(replace_controls, line.split("\t"))) for line in lines)
    _write_stdout(f"{line}\n".encode() for line in safe_lines)


def _top_classes_json(predictions: "Predictions", top: int) -> Iterator[bytes]:
    """Yield a JSON list that gives the most likely classes of each input."""
    records = [
        {
            predictions.noun: input_id,
            "prediction": predictions.classes[label],
            "probabilities": classes,
        }
        for input_id, label, classes in zip(
            predictions.ids, predictions.labels, predictions.top_classes(top), strict=True
        )
    ]
    yield f"{json.dumps(records, indent=2)}\n".encode()


def _all_outputs_json(predictions: "Predictions") -> Iterator[bytes]:
    """Yield a JSON list that gives every output of each input, with one line for each input."""
    from ..lab.inference.prediction_files import row_batches

    # A table can have millions of rows, so the list is never built in memory as a whole.
    rows = (
        row
        for batch in row_batches(predictions.output_table())
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)
    )
    yield b"["
    separator = ""
    for input_id, (prediction, *probabilities) in zip(predictions.ids, rows, strict=True):
        record = {predictions.noun: input_id, "prediction": prediction}
        if predictions.classes:
            record["probabilities"] = dict(zip(predictions.classes, probabilities, strict=True))
        yield f"{separator}\n  {json.dumps(record)}".encode()
        separator = ","
    yield b"\n]\n"


def _print_preview(predictions: "Predictions") -> None:
    """Print the first rows with their predictions, and as many input columns as there is room for.

    In this function, a column is a list of its heading and its cells.
    """
    from ..lab.inference.prediction_files import cells_as_text

    inputs = predictions.inputs[:MAX_PREVIEW_ROWS]
    output_columns = [_shorten_cells(column) for column in _preview_outputs(predictions)]
    free_width = terminal.console.width - sum(map(_column_width, output_columns))
    input_columns = []
    for name, cells in zip(inputs.column_names, inputs.columns, strict=True):
        column = _shorten_cells([name, *cells_as_text(cells.combine_chunks())])
        free_width -= _column_width(column)
        if free_width < 0:
            break
        input_columns.append(column)

    table = Table.grid(padding=(0, COLUMN_GAP))
    for row in zip(*input_columns, *output_columns, strict=True):
        table.add_row(*row)
    terminal.print_table(table)

    hidden_counts = {
        "row": len(predictions) - inputs.num_rows,
        "column": inputs.num_columns - len(input_columns),
    }
    if hidden := [pluralize(count, noun) for noun, count in hidden_counts.items() if count]:
        terminal.say(f"Not shown: {' and '.join(hidden)}. --out predictions.csv writes all.")


def _preview_outputs(predictions: "Predictions") -> list[list[str]]:
    """Return the preview's columns for the prediction and, for a classifier, its probability."""
    outputs = predictions.outputs[:MAX_PREVIEW_ROWS]
    heading = predictions.output_names[0]
    if not predictions.classes:
        return [[heading, *(f"{number:.6g}" for number in outputs[:, 0])]]
    labels = predictions.labels[:MAX_PREVIEW_ROWS]
    return [
        [heading, *(predictions.classes[label] for label in labels)],
        ["probability", *(f"{row[label]:.1%}" for row, label in zip(outputs, labels, strict=True))],
    ]


def _shorten_cells(cells: Sequence[str]) -> list[str]:
    """Truncate long cells for the preview, and replace the characters that cannot be printed."""
    limit = MAX_PREVIEW_CELL_LENGTH
    return [
        sanitize(cell) if len(cell) <= limit else f"{sanitize(cell, limit - 3)}..."
        for cell in cells
    ]


def _column_width(cells: Sequence[str]) -> int:
    return max(map(cell_len, cells)) + COLUMN_GAP


def _write_stdout(chunks: Iterable[bytes]) -> None:
    """Write bytes to standard output, and stop quietly if a reader such as `head` closes it."""
    try:
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # Python flushes standard output again at exit, which would raise the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
