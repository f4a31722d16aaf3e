"""Which figures a run's rows have. The dashboard and the report show the same ones."""

import math
from collections.abc import Iterable

from ...evaluation.scores import names_in
from ...state import Row

SOURCES = ("test", "holdout", "train")  # The first that has a figure speaks for it.
USUAL = ("accuracy", "loss")
MOST_OWN = 8  # of a user's figures, on one page
TITLES = {
    "accuracy": "Accuracy",
    "loss": "Loss",
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
}


def title_of(name: str, *, capital: bool = True) -> str:
    """A name that fedloom does not know stays as the user wrote it."""
    title = TITLES.get(name, name)
    return title.lower() if name in TITLES and not (capital or title.isupper()) else title


def column_title(column: str) -> str:
    """holdout_auc becomes "holdout AUC"."""
    source, _, name = column.partition("_")
    return f"{source} {title_of(name, capital=False)}".strip()


def has_value(row: Row, column: str) -> bool:
    """A score may be NaN, or too large for an axis to be laid around it."""
    return bool(abs(row.get(column, math.nan)) < 1e100)


def is_by_class(row: Row) -> bool:
    """If not, a column such as test_accuracy_top5 is the user's own, and names no class."""
    return "test_classes_never_predicted" in row


def figures_in(rows: Iterable[Row]) -> dict[str, list[str]]:
    """By name, the columns that ever have a value. Those with titles come first, and of the
    others, scores come before figures of training."""
    found: dict[str, None] = {}
    for row in rows:
        others = ("train_",) if is_by_class(row) else ("train_", "test_accuracy_")
        columns = *names_in(row), *(column for column in row if column.startswith(others))
        found |= {column: None for column in columns if has_value(row, column)}
    figures: dict[str, list[str]] = {name: [] for name in TITLES}
    for column in sorted(found, key=lambda column: SOURCES.index(column.partition("_")[0])):
        figures.setdefault(column.partition("_")[2], []).append(column)
    return {name: columns for name, columns in figures.items() if columns}


def own_among(names: Iterable[str]) -> list[str]:
    """Those that a page has room for, beside accuracy and loss."""
    return [name for name in names if name not in USUAL][:MOST_OWN]
