"""Find the predictors of a regression that are collinear with earlier ones, and have no estimate.

Both functions map each such predictor's index to the indices of those that it depends on.
"""

import numpy as np

from .families import Floats

TOLERANCE = 1e-10  # The share of a term's sum of squares that the earlier terms must leave.


def duplicates_in_hessian(hessian: Floats) -> dict[int, list[int]]:
    """Find the regression's predictors that are linear combinations of earlier ones.

    The result maps each such predictor's index to the indices of the predictors that it combines.
    They are found by a Cholesky factorization of the Hessian, in which such a predictor's diagonal
    entry comes out as nearly zero. The factorization skips that predictor and goes on.
    """
    from scipy.linalg import solve_triangular

    factor = np.zeros_like(hessian)
    kept: list[int] = []
    duplicates: dict[int, list[int]] = {}
    for term in range(len(hessian)):
        remainder = hessian[term:, term] - factor[term:, :term] @ factor[term, :term]
        if remainder[0] > TOLERANCE * max(hessian[term, term], 1):
            factor[term:, term] = remainder / np.sqrt(remainder[0])
            kept.append(term)
            continue
        duplicates[term] = []
        if kept:
            shares = solve_triangular(factor[np.ix_(kept, kept)].T, factor[term, kept])
            duplicates[term] = [kept[index] for index in np.flatnonzero(abs(shares) > 1e-5)]
    return duplicates


def duplicates_in_gradients(gradients: Floats) -> dict[int, list[int]]:
    """Find the regression's predictors that are always zero, or a multiple of an earlier one.

    The result maps each such predictor's index to a list with the earlier one's index, or to [].

    `gradients` has a row for each predictor. The row holds the loss's derivative by that
    predictor's coefficient, at a few unrelated values of the coefficients. If one predictor is a
    multiple of another, its row is the same multiple of the other's row.
    """
    first_with: dict[tuple[float, ...], int] = {}
    duplicates: dict[int, list[int]] = {}
    for term, row in enumerate(gradients):
        largest = row[abs(row).argmax()]
        if abs(largest) < TOLERANCE:
            duplicates[term] = []
        elif (first := first_with.setdefault(tuple((row / largest).round(8)), term)) != term:
            duplicates[term] = [first]
    return duplicates
