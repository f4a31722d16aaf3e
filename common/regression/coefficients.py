"""The rows of coefficients.csv: a regression's estimates and tests, in the columns' own units."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .design import Term
from .families import Family, Floats

FILE = "coefficients.csv"


def coefficient_rows(
    family: Family,
    terms: Sequence[Term],
    means: Floats,
    coefficients: Floats,
    covariance: Floats | None,
    degrees_of_freedom: float = math.inf,
) -> list[dict[str, Any]]:
    """Return a row for each term of each equation, with a 95% Wald interval and its p-value.

    Args:
        family: The regression's family.
        terms: The terms that the fit has kept.
        means: The mean of each term over all rows.
        coefficients: The estimates for the standardized columns.
        covariance: Their covariance. Without it, the rows have only estimates and ratios.
        degrees_of_freedom: Those of Student's t distribution. Infinity gives the normal one.
    """
    from scipy.special import stdtr, stdtrit

    to_own_units, shift = _unit_conversion(family, terms, means)
    degrees_of_freedom = min(degrees_of_freedom, 1e15)
    quantile = stdtrit(degrees_of_freedom, 0.975)
    rows = []
    for equation, prefix in enumerate(family.equations):
        estimates = to_own_units @ coefficients[equation] + shift
        errors = np.full(len(terms), np.nan)
        if covariance is not None:
            block = slice(equation * len(terms), (equation + 1) * len(terms))
            variances = (to_own_units @ covariance[block, block] * to_own_units).sum(1)
            errors = np.sqrt(variances.clip(0))
        with np.errstate(all="ignore"):
            columns = {
                "estimate": estimates,
                "std_error": errors,
                "low": estimates - quantile * errors,
                "high": estimates + quantile * errors,
                "p_value": 2 * stdtr(degrees_of_freedom, -abs(estimates / errors)),
                "ratio": np.exp(estimates) if family.has_ratios else np.full(len(terms), np.nan),
            }
        for index, term in enumerate(terms):
            cells = {name: float(values[index]) for name, values in columns.items()}
            finite = {name: cell if math.isfinite(cell) else None for name, cell in cells.items()}
            rows.append({"term": prefix + term.name} | finite)
    return rows


def _unit_conversion(family: Family, terms: Sequence[Term], means: Floats) -> tuple[Any, Floats]:
    """Return the sparse matrix A and the vector b for which A beta + b is in the columns' units.

    The coefficient of `age missing` compares with a row whose age is the mean of the known ages.
    """
    from scipy.sparse import lil_array

    matrix = lil_array((len(terms), len(terms)))
    matrix.setdiag(1)
    flags = {term.column: index for index, term in enumerate(terms) if term.kind == "missing"}
    for index, term in enumerate(terms):
        if term.kind != "number":
            continue
        column = family.schema.columns[term.column]
        matrix[index, index] = 1 / column.scale
        if family.has_intercept:
            matrix[0, index] = -column.mean / column.scale
        if (flag := flags.get(term.column)) is not None:  # The schema's mean is rounded.
            matrix[flag, index] = -means[index] / (1 - means[flag])
    shift = np.zeros(len(terms))
    if not family.has_dispersion:
        return matrix.tocsr(), shift
    shift[0] = family.schema.target.mean
    return matrix.tocsr() * family.schema.target.scale, shift
