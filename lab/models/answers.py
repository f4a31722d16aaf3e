"""A model's answers, and the columns that they add to a table."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...common.tables.table import fold

DECIMALS = 8  # The weights have no more digits than that.


@dataclass(frozen=True)
class Answers:
    classes: Sequence[str]  # empty for a regression
    numbers: NDArray[np.float64]  # for each row its probabilities, or its one predicted number

    def columns(self) -> list[pa.Array]:
        """The prediction, then each class's probability."""
        if not self.classes:
            return [pa.array(self.numbers[:, 0])]
        chosen = pa.array(self.classes, pa.string()).take(self.numbers.argmax(1))
        return [chosen, *(pa.array(column.round(DECIMALS)) for column in self.numbers.T)]

    def likeliest(self, top: int) -> list[dict[str, float]]:
        """For each row, so many classes with their probabilities."""
        places = np.argsort(-self.numbers, axis=1, kind="stable")[:, :top]
        return [
            {self.classes[place]: float(row[place]) for place in best}
            for row, best in zip(self.numbers, places, strict=True)
        ]

    def beside(self, cells: pa.Table) -> pa.Table:
        names = [*cells.column_names, *added_names(self.classes, cells.column_names)]
        return pa.table([*cells.columns, *self.columns()], names)


def added_names(classes: Sequence[str], taken: Iterable[str]) -> list[str]:
    """If one name is taken, all get a number, so that it shows which belong together."""
    names, keys = ["prediction", *(f"probability_{c}" for c in classes)], set(map(fold, taken))
    numbered = ([f"{name}_{number}" for name in names] for number in itertools.count(2))
    return next(n for n in itertools.chain([names], numbered) if keys.isdisjoint(map(fold, n)))
