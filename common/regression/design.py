"""Defines a regression's predictors, and converts its coefficients to a linear layer's weights.

The *design matrix* has a row for each table row, and a column for each predictor, or *term*. A
numeric column such as age gives two terms, `age` and `age missing`. A categorical column gives one
term for each category (*level*), one for values that the table's schema does not list, and one for
missing cells. A fit keeps only some of these terms.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..tables.cell_syntax import PLAIN_NUMBER, normalize_key
from ..tables.feature_encoding import UNKNOWN_CATEGORY
from ..tables.schema import Schema
from .families import Floats

SITE = -1  # Stands for the site where a term names its column.
INTERCEPT = -2


class Term(NamedTuple):
    """One column of a regression's design matrix."""

    name: str
    kind: Literal["intercept", "number", "level", "missing"]
    column: int  # Its place among the schema's columns, or SITE, or INTERCEPT.
    level: int = 0  # The index of the category or the site.


def all_terms(schema: Schema, has_intercept: bool, sites: Sequence[str] = ()) -> list[Term]:
    """Return all candidate columns of a regression's design matrix. `sites` get intercepts."""
    terms = [Term("intercept", "intercept", INTERCEPT)] if has_intercept else []
    terms += [Term(f"site={name}", "level", SITE, level) for level, name in enumerate(sites)]
    for index, column in enumerate(schema.columns):
        if column.kind == "number":
            terms.append(Term(column.name, "number", index))
        else:
            levels = sorted(enumerate(column.categories), key=lambda pair: level_order(pair[1]))
            for level, name in *levels, (UNKNOWN_CATEGORY, "(other)"):
                terms.append(Term(f"{column.name}={name}", "level", index, level))
        terms.append(Term(f"{column.name} missing", "missing", index))
    return terms


def level_order(name: str) -> tuple[bool, float, str]:
    """Return the key that sorts a category's levels: numbers by value, and then words."""
    is_number = bool(PLAIN_NUMBER.fullmatch(name))
    return not is_number, float(name) if is_number else 0, normalize_key(name)


def design_matrix(terms: Sequence[Term], values: NDArray[Any], site: int) -> Floats:
    """Build a regression's design matrix from some encoded rows of a table.

    A missing number becomes 0, which is the mean of its standardized column.
    """
    matrix = np.empty((len(terms), len(values)))
    columns = np.ascontiguousarray(values.T)
    for row, term in zip(matrix, terms, strict=True):
        if term.column < 0:
            row[:] = term.column == INTERCEPT or term.level == site
        elif term.kind == "number":
            row[:] = np.where(np.isnan(columns[term.column]), 0, columns[term.column])
        elif term.kind == "level":
            row[:] = columns[term.column] == term.level
        else:
            row[:] = np.isnan(columns[term.column])
    return matrix.T


def without_references(terms: Sequence[Term], sums: Floats) -> list[int]:
    """Return the indices of the predictors that a regression keeps.

    A category or a missing-value flag is dropped if no row has it. The first remaining category of
    each table column is dropped too. It becomes the *reference*, with which that column's other
    categories are compared. `sums` has each predictor's sum over all rows.
    """
    kept = []
    has_reference = set()
    for index, term in enumerate(terms):
        if term.kind in ("level", "missing") and not sums[index]:
            continue
        if term.kind == "level" and term.column not in has_reference:
            has_reference.add(term.column)
        else:
            kept.append(index)
    return kept


def reference_levels(terms: Sequence[Term], sums: Floats) -> dict[int, Term]:
    """Return the reference category of each categorical column, keyed by the column's index.

    The reference is the first category that occurs in the data. A regression's coefficients compare
    the column's other categories with it.
    """
    occurring = [t for t, rows in zip(terms, sums, strict=True) if t.kind == "level" and rows]
    return {term.column: term for term in reversed(occurring)}


def is_indicator(term: Term, schema: Schema) -> bool:
    """Return whether a regression's predictor takes only the values 0 and 1.

    A numeric column is judged by its mean and variance, since a column of zeros and ones has the
    variance mean * (1 - mean). The intercept does not count.
    """
    if term.kind != "number":
        return term.kind != "intercept"
    column = schema.columns[term.column]
    return math.isclose(column.scale**2, column.mean * (1 - column.mean), rel_tol=0.02)


def linear_layer(
    schema: Schema, terms: Sequence[Term], sums: Floats, coefficients: Floats
) -> tuple[Floats, Floats]:
    """Convert a regression's coefficients to the weight and bias of a PyTorch linear layer.

    The regression may have an intercept for each site, but the layer does not know a row's site.
    Its bias therefore uses the mean of those intercepts, weighted by the sites' numbers of rows.

    A category that no row had gets a coefficient of 0. It then gives the same prediction as the
    column's reference category, with which the others are compared.
    """
    widths = np.array([column.num_features for column in schema.columns])
    starts = widths.cumsum() - widths
    weight = np.zeros((len(coefficients), schema.num_features))
    bias = np.zeros(len(coefficients))
    by_column: dict[int, list[int]] = {}
    for index, term in enumerate(terms):
        by_column.setdefault(term.column, []).append(index)

    for column, indices in by_column.items():
        if column < 0:
            bias += coefficients[:, indices] @ sums[indices] / sums[indices].sum()
            continue
        # A category that the schema lacks has no feature, so the bias holds its effect.
        unlisted = [index for index in indices if terms[index].level == UNKNOWN_CATEGORY]
        baseline = coefficients[:, unlisted].sum(1)
        bias += baseline
        for index in indices:
            term = terms[index]
            if term.level != UNKNOWN_CATEGORY:
                offset = widths[column] - 1 if term.kind == "missing" else term.level
                weight[:, starts[column] + offset] = coefficients[:, index] - baseline
    return weight, bias
