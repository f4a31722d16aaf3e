"""Answer for a table's rows, or label images or texts, with a run's model."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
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
LONGEST_TEXT = 80  # that is shown before its answer


def add_arguments(parser: ArgumentParser) -> None:
    kept.add_arguments(parser)
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="TABLE | IMAGE | TEXT",
        help="A CSV, Excel or Parquet file. Or an image, or a folder of them. Or texts in quotes, "
        "or a .txt file with one on each line.",
    )
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="FILE",
        help="Write the rows with their answers to this .csv, .tsv, .xlsx or .parquet file.",
    )
    parser.add_argument(
        "--top", type=int, help=f"How many classes for an image or a text. (default: {TOP})"
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    if arguments.top is not None and arguments.top < 1:
        raise InputError(f"--top is {arguments.top}, and should be 1 or more.")
    from ..lab.models.texts import files_among

    stored = kept.find(arguments)
    is_text = stored.schema and stored.schema.is_text
    paths = files_among(arguments.inputs) if is_text else [*map(user_path, arguments.inputs)]
    if arguments.out:
        from ..lab.models.destination import check_destination
        from ..lab.models.saving import check_format

        check_destination(arguments.out, stored, paths)
        check_format(arguments.out)
    if is_text and all(p.suffix.lower() == ".txt" and not arguments.columns for p in paths):
        _texts(stored, paths, values, arguments)
    else:
        (_table if stored.schema else _images)(stored, paths, values, arguments)


def _texts(
    stored: "Stored", paths: Sequence[Path], values: dict[str, Any], arguments: Namespace
) -> None:
    from ..lab.models.saving import names_table, save
    from ..lab.models.texts import lines_in, typed

    assert stored.schema
    if arguments.columns:
        raise InputError("--columns is for a table, and these are texts. Leave it out.")
    texts = [line for path in paths for line in lines_in(path)] or typed(arguments.inputs)
    answers = kept.open_text_model(stored, values).answer(texts)
    if arguments.out:
        save(names_table(texts, stored.schema.columns[0].name), answers, None, arguments.out)
    if arguments.json:
        _print_json("text", texts, answers.likeliest(arguments.top or TOP))
    elif arguments.out:
        terminal.say(f"Wrote the answers for {count(len(texts), 'text')} to {arguments.out}.")
    else:
        _print_lines(map(_short, texts), answers.likeliest(arguments.top or TOP))


def _table(
    stored: "Stored", paths: Sequence[Path], values: dict[str, Any], arguments: Namespace
) -> None:
    from ..common.tables.features import texts_in
    from ..lab.models.csv_file import csv_blocks, dialect_for
    from ..lab.models.printing import json_blocks, preview
    from ..lab.models.saving import save

    path, *others = paths
    if others:
        raise InputError(f"predict takes one table, and got {len(others) + 1}. Run it for each.")
    model = kept.open_table_model(stored, values, arguments)
    table, answers, notes = model.predict(path, kept.columns(arguments))
    cells = table.cells()
    kept.remark(notes)
    if arguments.out:
        save(cells, answers, path, arguments.out)
    if arguments.json and arguments.top:
        _print_json("row", range(1, len(table) + 1), answers.likeliest(arguments.top))
    elif arguments.json:
        _pour(json_blocks(answers))
    elif arguments.out:
        added = answers.beside(cells).column_names[cells.num_columns :]
        terminal.say(
            f"Wrote {count(len(table), 'row')} to {arguments.out}, with {stored}. The answers "
            f"are in the column {added[0]}."
        )
    elif arguments.top:
        texts = texts_in(table, model.schema.columns[0].name)[:, 0]
        _print_lines(map(_short, texts), answers.likeliest(arguments.top))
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


def _print_json(key: str, names: Iterable[object], answers: Iterable[dict[str, float]]) -> None:
    rows = [
        {key: name, "prediction": next(iter(answer)), "probabilities": answer}
        for name, answer in zip(names, answers, strict=True)
    ]
    _pour([json.dumps(rows, indent=2).encode(), b"\n"])


def _print_lines(names: Iterable[str], answers: Iterable[dict[str, float]]) -> None:
    for name, answer in zip(names, answers, strict=True):
        listed = ", ".join(f"{plain(label)} {chance:.1%}" for label, chance in answer.items())
        terminal.say(f"{plain(name)}: {listed}")


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= LONGEST_TEXT else f"{text[: LONGEST_TEXT - 3]}..."


def _images(
    stored: "Stored", paths: Sequence[Path], values: dict[str, Any], arguments: Namespace
) -> None:
    from ..common.data.folder_layout import images_in
    from ..common.data.folders import scale_for
    from ..common.data.image_files import read_images
    from ..common.tables.reading import PARQUET, WORKBOOKS
    from ..lab.models.answers import Answers

    files = [f for path in paths for f in (images_in(path) if path.is_dir() else [path])]
    if not files:
        raise InputError(f"There is no image in {paths[0]}.")
    model = kept.open_model(stored, values, arguments)
    if not model.dataset:
        raise InputError("This run's task reads its own data. Use its model in Python.")
    if tables := [f for f in files if f.suffix.lower() in {".csv", ".tsv", *PARQUET, *WORKBOOKS}]:
        raise InputError(f"{tables[0]} is a table, and this run was trained on images. Name those.")
    scale = scale_for(files, model.dataset.root or model.experiment.files.test_data)
    spill = model.machine.cache_dir if model.dataset.may_be_huge else None
    chances = model.probabilities(read_images(files, model.dataset.shape, scale, spill=spill))
    answers = Answers(model.dataset.classes, chances.double().numpy())
    likeliest = answers.likeliest(arguments.top or TOP)
    if arguments.out:
        from ..lab.models.saving import names_table, save

        save(names_table(files), answers, None, arguments.out)
    if arguments.json:
        pairs = zip(files, likeliest, strict=True)
        print(json.dumps([{"image": str(f), "probabilities": a} for f, a in pairs], indent=2))
        return
    for line in scale.notes:
        terminal.say(line)
    if arguments.out:
        terminal.say(f"Wrote the answers for {count(len(files), 'image')} to {arguments.out}.")
        return
    _print_lines(map(str, files), likeliest)
