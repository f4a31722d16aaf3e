"""Answer for a table's rows, or label images, with a run's model."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..common.errors import InputError
from ..common.files import user_path
from ..common.settings import Machine
from ..common.text import count, plain
from . import kept, terminal

if TYPE_CHECKING:
    from ..lab.reports.stored import Stored

GROUPS = [Machine]
TOP = 3


def add_arguments(parser: ArgumentParser) -> None:
    kept.add_arguments(parser)
    parser.add_argument(
        "inputs",
        nargs="+",
        type=user_path,
        metavar="TABLE | IMAGE",
        help="A CSV, Excel or Parquet file. Or an image, or a folder of them.",
    )
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="FILE",
        help="Write the rows with their answers to this .csv, .tsv, .xlsx or .parquet file.",
    )
    parser.add_argument("--top", type=int, help=f"How many classes for an image. (default: {TOP})")


def main(values: dict[str, Any], arguments: Namespace) -> None:
    if arguments.top is not None and arguments.top < 1:
        raise InputError(f"--top is {arguments.top}, and should be 1 or more.")
    stored = kept.find(arguments)
    if arguments.out:
        from ..lab.models.destination import check_destination
        from ..lab.models.saving import check_format

        check_destination(arguments.out, stored, arguments.inputs)
        check_format(arguments.out)
    (_table if stored.schema else _images)(stored, values, arguments)


def _table(stored: "Stored", values: dict[str, Any], arguments: Namespace) -> None:
    from ..lab.models.csv_file import csv_blocks, dialect_for
    from ..lab.models.printing import json_blocks, preview
    from ..lab.models.saving import save

    path, *others = arguments.inputs
    if others:
        raise InputError(f"predict takes one table, and got {len(others) + 1}. Run it for each.")
    model = kept.open_table_model(stored, values, arguments)
    table, answers, notes = model.predict(path, kept.columns(arguments))
    cells = table.cells()
    kept.remark(notes)
    if arguments.out:
        save(cells, answers, path, arguments.out)
    if arguments.json:
        _pour(json_blocks(answers))
    elif arguments.out:
        added = answers.beside(cells).column_names[cells.num_columns :]
        terminal.say(
            f"Wrote {count(len(table), 'row')} to {arguments.out}, with {stored}. The answers "
            f"are in the column {added[0]}."
        )
    elif sys.stdout.isatty():
        for line in preview(cells, answers, terminal.console.width):
            print(line)
    else:
        _pour(csv_blocks(answers.beside(cells), dialect_for(".csv", path, cells), printable=True))


def _pour(blocks: Iterable[bytes]) -> None:
    try:
        sys.stdout.buffer.writelines(blocks)
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # Its reader, such as `head`, has enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _images(stored: "Stored", values: dict[str, Any], arguments: Namespace) -> None:
    from ..common.data.folder_layout import images_in
    from ..common.data.folders import scale_for
    from ..common.data.image_files import read_images
    from ..common.tables.reading import PARQUET, WORKBOOKS

    files = [f for path in arguments.inputs for f in (images_in(path) if path.is_dir() else [path])]
    if not files:
        raise InputError(f"There is no image in {arguments.inputs[0]}.")
    model = kept.open_model(stored, values, arguments)
    if not model.dataset:
        raise InputError("This run's task reads its own data. Use its model in Python.")
    if tables := [f for f in files if f.suffix.lower() in {".csv", ".tsv", *PARQUET, *WORKBOOKS}]:
        raise InputError(f"{tables[0]} is a table, and this run was trained on images. Name those.")
    classes, top = model.dataset.classes, arguments.top or TOP
    scale = scale_for(files, model.dataset.root or model.experiment.files.test_data)
    chances = model.probabilities(read_images(files, model.dataset.shape, scale))
    answers = [
        dict(sorted(zip(classes, row, strict=True), key=lambda pair: -pair[1])[:top])
        for row in chances.tolist()
    ]
    if arguments.out:
        from ..lab.models.answers import Answers
        from ..lab.models.saving import names_table, save

        save(names_table(files), Answers(classes, chances.double().numpy()), None, arguments.out)
    if arguments.json:
        pairs = zip(files, answers, strict=True)
        print(json.dumps([{"image": str(f), "probabilities": a} for f, a in pairs], indent=2))
        return
    for line in scale.notes:
        terminal.say(line)
    if arguments.out:
        terminal.say(f"Wrote the answers for {count(len(files), 'image')} to {arguments.out}.")
        return
    for file, answer in zip(files, answers, strict=True):
        listed = ", ".join(f"{plain(name)} {chance:.1%}" for name, chance in answer.items())
        terminal.say(f"{plain(str(file))}: {listed}")
