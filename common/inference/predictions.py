"""The inputs and results of the predict, evaluate and export commands, for any kind of data."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..data.catalog import OnProgress
from ..data.source import Source
from ..errors import InputError
from ..settings import MachineSettings
from ..tables.cell_syntax import normalize_key
from ..tables.table import Table

if TYPE_CHECKING:
    import pyarrow

DECIMALS = 8  # Predictions are rounded to this many, since float32 weights have no more digits.


@dataclass(frozen=True)
class InferenceRequest:
    """The options of one `fedloom predict` or `fedloom evaluate` command."""

    machine: MachineSettings
    inputs: Sequence[str] = ()  # the arguments of predict as typed: paths, or texts
    columns: Sequence[str] = ()  # the names in --columns, for a table without a header
    on_progress: OnProgress = lambda *_: None  # called while test data is downloaded or decoded
    max_tokens: int | None = None  # the longest answer that a language model may generate

    def refuse_columns(self) -> None:
        """Raise InputError if --columns was given for a model whose input is not a table."""
        if self.columns:
            raise InputError("This model was not trained on a table. Leave out --columns.")


@dataclass(frozen=True)
class Predictions:
    """A model's output for each input, together with the inputs to show beside it.

    Create it with `for_rows` if the inputs are a table's rows, and with `for_items` otherwise.
    """

    classes: Sequence[str]  # empty for a regression
    # One row for each input: the probability of each class, or the one predicted number.
    outputs: NDArray[np.float64]
    inputs: "pyarrow.Table"  # the columns that come before the predictions in an output file
    noun: str  # what one input is called in messages and in JSON: "row", "image" or "text"
    ids: Sequence[object]  # what identifies each input in JSON: a row number, a path or a text
    # What is printed before each input's most likely classes. None if --top does not apply.
    captions: Sequence[str] | None = None
    table_path: Path | None = None  # set if the inputs are the rows of a table file
    notes: Sequence[str] = ()  # warnings, and remarks on how the inputs were read
    threshold: float | None = None  # the probability above which the second class is predicted
    answers: Sequence[str] = ()  # a language model's text for each input, in place of outputs

    @classmethod
    def for_rows(
        cls,
        table: Table,
        classes: Sequence[str],
        outputs: ArrayLike,
        *,
        captions: Sequence[str] | None = None,
        notes: Sequence[str] = (),
    ) -> Self:
        """Return the predictions for a table's rows. The first row of data is row 1."""
        return cls(
            classes=classes,
            outputs=np.asarray(outputs, np.float64),
            inputs=table.cells(),
            noun="row",
            ids=range(1, len(table) + 1),
            captions=captions,
            table_path=table.path,
            notes=notes,
        )

    @classmethod
    def for_items(
        cls,
        noun: str,
        items: Sequence[str],
        classes: Sequence[str],
        outputs: ArrayLike,
        *,
        column: str = "",
        captions: Sequence[str] = (),
        notes: Sequence[str] = (),
    ) -> Self:
        """Return the predictions for inputs that each have a name, such as image files.

        An output file lists `items` under the heading `column`, which defaults to `noun`. The
        captions default to the items themselves.
        """
        import pyarrow

        # A file name can contain bytes that are not valid Unicode. Each becomes "?".
        cells = [item.encode(errors="replace").decode() for item in items]
        return cls(
            classes=classes,
            outputs=np.asarray(outputs, np.float64),
            inputs=pyarrow.table({column or noun: cells}),
            noun=noun,
            ids=items,
            captions=(captions or items) if classes else None,
            notes=notes,
        )

    @classmethod
    def for_answers(
        cls, prompts: Sequence[str], answers: Sequence[str], notes: Sequence[str]
    ) -> Self:
        """Return the texts that a language model has generated for some prompts."""
        no_outputs = np.empty((len(prompts), 0))
        return replace(
            cls.for_items("prompt", prompts, (), no_outputs, notes=notes), answers=answers
        )

    def __len__(self) -> int:
        return len(self.outputs)

    @property
    def output_names(self) -> list[str]:
        """Return the names of the columns that hold the prediction and the probabilities."""
        return output_names(self.classes, self.inputs.column_names)

    @property
    def labels(self) -> NDArray[np.intp]:
        """Return the index of each input's predicted class."""
        if self.threshold:
            return (self.outputs[:, 1] > self.threshold).astype(np.intp)
        return np.asarray(self.outputs.argmax(1))

    def top_classes(self, top: int) -> list[dict[str, float]]:
        """Return the `top` most likely classes of each input, with their probabilities."""
        ranking = np.argsort(-self.outputs, axis=1, kind="stable")[:, :top]
        return [
            {self.classes[index]: float(row[index]) for index in indices}
            for row, indices in zip(self.outputs, ranking, strict=True)
        ]

    def output_table(self) -> "pyarrow.Table":
        """Return a table of the prediction for each input, and the probability of each class."""
        import pyarrow

        if self.classes:
            predicted = pyarrow.array(self.classes, pyarrow.string()).take(self.labels)
            columns = [predicted, *self.outputs.round(DECIMALS).T]
        else:
            columns = [self.answers or self.outputs[:, 0]]
        return pyarrow.table(columns, self.output_names)

    def full_table(self) -> "pyarrow.Table":
        """Return a table of the input columns followed by the output columns."""
        import pyarrow

        outputs = self.output_table()
        names = [*self.inputs.column_names, *outputs.column_names]
        return pyarrow.table([*self.inputs.columns, *outputs.columns], names)


@dataclass(frozen=True)
class TestSet:
    """The labeled data on which `fedloom evaluate` scores a model."""

    source: Source
    noun: str  # what one sample is called in messages: "row", "image" or "sample"
    notes: Sequence[str] = ()  # warnings, and remarks on how the data was read
    group: str = ""  # the column that says which of a table's rows belong together


@dataclass(frozen=True)
class OnnxExport:
    """The content of an ONNX file, and the lines that tell the user how to run it."""

    content: bytes
    instructions: Sequence[str]


def output_names(classes: Sequence[str], input_names: Iterable[str] = ()) -> list[str]:
    """Return the names of the prediction column and of each class's probability column.

    If one of them is already the name of an input, all of them get the same suffix, such as `_2`,
    which shows that they belong together.
    """
    taken = set(map(normalize_key, input_names))
    plain_names = ["prediction", *(f"probability_{name}" for name in classes)]
    names = plain_names
    suffixes = itertools.count(2)
    while not taken.isdisjoint(map(normalize_key, names)):
        suffix = next(suffixes)
        names = [f"{name}_{suffix}" for name in plain_names]
    return names
