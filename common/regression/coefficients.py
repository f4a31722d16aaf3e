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
    coefficients: Floats,
    covariance: Floats | None,
    degrees_of_freedom: float = math.inf,
) -> list[dict[str, Any]]:
    """Return a regression's coefficients as table rows, with 95% Wald intervals and p-values.

    Args:
        family: The regression's family.
        terms: The terms that the fit has kept.
        coefficients: The estimates for the standardized columns.
        covariance: Their covariance. A term without a variance has only an estimate and a ratio.
        degrees_of_freedom: Those of Student's t distribution. Infinity gives the normal one.
    """
    from scipy.special import stdtr, stdtrit

    to_own_units, shift = _unit_conversion(family, terms)
    degrees_of_freedom = min(degrees_of_freedom, 1e15)
    quantile = stdtrit(degrees_of_freedom, 0.975)
    rows = []
    for equation, prefix in enumerate(family.equations):
        estimates = to_own_units @ coefficients[equation] + shift
        errors = np.full(len(terms), np.nan)
        if covariance is not None:
            block = slice(equation * len(terms), (equation + 1) * len(terms))
            variances = (to_own_units @ covariance[block, block] * to_own_units).sum(1)
            errors = np.sqrt(np.where(variances > 0, variances, np.nan))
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


def _unit_conversion(family: Family, terms: Sequence[Term]) -> tuple[Any, Floats]:
    """Return A and b such that A beta + b converts standardized coefficients to original units.

    A is a sparse matrix, and b is a vector.
    """
    from scipy.sparse import lil_array

    matrix = lil_array((len(terms), len(terms)))
    matrix.setdiag(1)
    for index, term in enumerate(terms):
        if term.kind != "number":
            continue
        column = family.schema.columns[term.column]
        matrix[index, index] = 1 / column.scale
        if family.has_intercept:
            matrix[0, index] = -column.mean / column.scale
    shift = np.zeros(len(terms))
    if not family.has_dispersion:
        return matrix.tocsr(), shift
    shift[0] = family.schema.target.mean
    return matrix.tocsr() * family.schema.target.scale, shift
