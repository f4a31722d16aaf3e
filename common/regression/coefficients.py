"""The rows of coefficients.csv: a regression's estimates and tests, in the columns' own units."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..tables.schema import POSITIVE_CLASSES
from .design import Term, is_indicator
from .families import Family, Floats

FILE = "coefficients.csv"


def coefficient_rows(
    family: Family,
    terms: Sequence[Term],
    coefficients: Floats,
    covariance: Floats | None,
    degrees_of_freedom: float = math.inf,
) -> list[dict[str, Any]]:
    """Return a regression's coefficients as table rows, with confidence intervals and p-values.

    Each 95% interval is the estimate plus or minus a multiple of its standard error (a Wald
    interval). The values are converted to the table's original units.

    Args:
        family: The kind of regression, such as logistic or Poisson.
        terms: The predictors that the fit has kept.
        coefficients: The estimates for the standardized columns.
        covariance: The covariance matrix of the estimates. A coefficient without a variance gets
            no standard error, interval or p-value.
        degrees_of_freedom: The parameter of Student's t distribution, from which the intervals and
            p-values are computed. Infinity gives the normal distribution.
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


def describe_terms(
    family: Family, terms: Sequence[Term], references: Mapping[int, Term]
) -> dict[str, Any]:
    """Return the details that a reader needs to interpret coefficients.csv, as a JSON object.

    Returns:
        A dict with three keys. `outcome` says what the regression predicts. `references` maps the
        coefficient of each category to the category that it is compared with. `units` maps the
        coefficient of a column with a very small or large scale to a readable unit. That unit is
        the column's standard deviation, rounded down to a power of ten.
    """
    against: dict[str, str] = {}
    units: dict[str, float] = {}
    for term in terms:
        names = [prefix + term.name for prefix in family.equations]
        if term.kind == "level":
            against |= dict.fromkeys(names, references[term.column].name)
        elif term.kind == "number" and not is_indicator(term, family.schema):
            power = math.floor(math.log10(family.schema.columns[term.column].scale))
            if abs(power) > 1:
                units |= dict.fromkeys(names, 10.0**power)
    return {"outcome": _outcome(family), "references": against, "units": units}


def _outcome(family: Family) -> str:
    """Return a phrase for what a regression models, such as "ill=yes against no"."""
    target, classes = family.schema.target.name, family.schema.target.categories
    if len(classes) > 2:
        return f"each class of {target} against {classes[0]}"
    if family.schema.time:
        return f"the event that {family.schema.event}"
    if family.schema.target.positive and classes == POSITIVE_CLASSES:
        return f"{family.schema.positive_class} against other values"
    return f"{target}={classes[1]} against {classes[0]}" if classes else target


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
