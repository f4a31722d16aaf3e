"""A table's answers as text to print: a few rows for a person, or JSON for a program."""

import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
from rich.cells import cell_len

from ...common.text import count, plain
from .answers import Answers, added_names
from .cells import as_bytes, as_text, blocks, joined

MOST_ROWS, LONGEST_CELL = 40, 24


def preview(cells: pa.Table, answers: Answers, width: int) -> list[str]:
    """The first rows, with the answer and as many of their own columns as fit in `width`."""
    first, names = answers.numbers[:MOST_ROWS], added_names(answers.classes, cells.column_names)
    added = [[names[0], *(f"{number:.6g}" for number in first[:, 0])]]
    if classes := answers.classes:
        added = [
            [names[0], *(classes[place] for place in first.argmax(1))],
            ["probability", *(f"{chance:.1%}" for chance in first.max(1))],
        ]
    shown = list(map(_padded, added))
    for name, column in zip(cells.column_names, cells[:MOST_ROWS].columns, strict=True):
        own = _padded([name, *as_text(column.combine_chunks()).to_pylist()])
        if sum(cell_len(each[0]) + 2 for each in [*shown, own]) > width:
            break
        shown.insert(-len(added), own)
    lines = ["  ".join(row).rstrip() for row in zip(*shown, strict=True)]
    rest = {
        "row": cells.num_rows - len(first),
        "column": cells.num_columns + len(added) - len(shown),
    }
    if hidden := " and ".join(count(number, noun) for noun, number in rest.items() if number):
        lines.append(f"Not shown: {hidden}. --out predictions.csv writes all.")
    return lines


def json_blocks(answers: Answers) -> Iterator[bytes]:
    """One list, with a line for each row. The first row of data is row 1."""
    names = [json.dumps(name) for name in answers.classes]
    columns = [np.arange(len(answers.numbers)) + 1, *replace(answers, classes=names).columns()]
    for index, block in enumerate(blocks(pa.table(columns, [""] * len(columns)))):
        number, prediction, *chances = map(as_text, block.columns)
        parts = [',\n  {"row": ', number, ', "prediction": ', prediction]
        if chances:
            pairs = (joined(name, ": ", each) for name, each in zip(names, chances, strict=True))
            parts += [', "probabilities": {', joined(*pairs, by=", "), "}"]
        lines = as_bytes(joined(*parts, "}"))
        yield lines if index else b"[" + lines.removeprefix(b",")
    yield b"\n]\n"


def _padded(column: list[str]) -> list[str]:
    cells = [
        plain(c) if len(c) <= LONGEST_CELL else f"{plain(c, LONGEST_CELL - 3)}..." for c in column
    ]
    widest = max(map(cell_len, cells))
    return [cell + " " * (widest - cell_len(cell)) for cell in cells]
