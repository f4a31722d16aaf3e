"""The likelihoods of logistic, multinomial, linear and Poisson regression, with derivatives.

With the linear predictor eta = X beta, a mean mu and a variance v for each row, the negative
log-likelihood of each has the gradient X'(mu - y) and the Hessian X' diag(v) X. Both are sums over
the rows, and so over the sites.

`coefficients` has a row for each equation and a column for each term. Only the multinomial family
has several equations. Gradients and Hessians follow the order of `coefficients.ravel()`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.catalog import Indices
from ..tables.schema import Schema
from ..tables.source import TableSource

Floats = NDArray[np.floating[Any]]


class Derivatives(NamedTuple):
    """The negative log-likelihood of some rows, up to a constant, and its derivatives."""

    loss: float
    gradient: Floats
    hessian: Floats | None = None


class Family(ABC):
    """The distribution that a generalized linear model assumes for its target, such as Poisson."""

    name: ClassVar[str]
    title: ClassVar[str]  # What a run calls the model.
    has_intercept: ClassVar[bool] = True
    has_ratios: ClassVar[bool] = True  # Whether exp(coefficient) is a ratio, as of odds or rates.
    # Whether the variance is estimated from the residuals. The target is then standardized.
    has_dispersion: ClassVar[bool] = False
    # Whether a site may compute the likelihood block by block, which bounds its memory.
    adds_over_rows: ClassVar[bool] = True
    # Whether cluster-robust variances are inflated, as Stata's regress and statsmodels do.
    corrects_for_few_groups: ClassVar[bool] = True
    invalid_outcome: ClassVar[str] = ""  # What is wrong with an outcome that is NaN.

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    @property
    def equations(self) -> Sequence[str]:
        """Return a prefix for the coefficients' names in each of the model's linear predictors.

        Only a multinomial regression has more than one linear predictor.
        """
        return [""]

    @property
    def first_intercept(self) -> float:
        """Return the intercept from which a fit starts."""
        return 0.0

    def outcomes(self, source: TableSource, rows: Indices) -> Floats:
        """Return the target values of these rows, in the form that the likelihood takes."""
        return source.targets[rows].astype(np.float64)

    @abstractmethod
    def derivatives(
        self, terms: Floats, outcomes: Floats, coefficients: Floats, with_hessian: bool
    ) -> Derivatives:
        """Return the regression's loss on some rows, its gradient and, if requested, its Hessian.

        `terms` holds the predictors of at least one row. It may be a sparse matrix if no Hessian is
        requested and the loss is a plain sum over the rows (`adds_over_rows`).
        """

    @abstractmethod
    def row_gradients(self, terms: Floats, outcomes: Floats, coefficients: Floats) -> Floats:
        """Return each row's share of the gradient, for cluster-robust standard errors."""


class SingleOutputFamily(Family):
    """A regression family with one linear predictor for each row, unlike the multinomial one."""

    @abstractmethod
    def moments(self, eta: Floats, outcomes: Floats) -> tuple[Floats, Floats, Floats]:
        """Return each row's loss, its residual mu - y, and its variance."""

    def derivatives(
        self, terms: Floats, outcomes: Floats, coefficients: Floats, with_hessian: bool
    ) -> Derivatives:
        """Return the summed loss, X'(mu - y) and, if it is wanted, X' diag(v) X."""
        losses, residuals, variances = self.moments(terms @ coefficients[0], outcomes)
        hessian = (terms.T * variances) @ terms if with_hessian else None
        return Derivatives(float(losses.sum()), residuals @ terms, hessian)

    def row_gradients(self, terms: Floats, outcomes: Floats, coefficients: Floats) -> Floats:
        """Return each row's share of the gradient: its predictors times its residual."""
        _, residuals, _ = self.moments(terms @ coefficients[0], outcomes)
        return terms * residuals[:, None]


class BinomialFamily(SingleOutputFamily):
    """Logistic regression, in which eta is the log-odds of the second class."""

    name = "binomial"
    title = "logistic regression"

    def moments(self, eta: Floats, outcomes: Floats) -> tuple[Floats, Floats, Floats]:
        """Return each row's logistic loss, its residual and its variance.

        They are computed from the probability of the wrong class, so that tiny values keep their
        precision.
        """
        sign = 1 - 2 * outcomes
        losses = np.logaddexp(0, sign * eta)
        wrong = -np.expm1(-losses)
        return losses, sign * wrong, wrong * np.exp(-losses)


class GaussianFamily(SingleOutputFamily):
    """Linear regression by least squares, on the standardized target."""

    name = "gaussian"
    title = "linear regression"
    has_ratios = False
    has_dispersion = True

    def moments(self, eta: Floats, outcomes: Floats) -> tuple[Floats, Floats, Floats]:
        """Return half the squared residuals, the residuals, and variances of 1."""
        residuals = eta - outcomes
        return residuals**2 / 2, residuals, np.ones_like(eta)


class PoissonFamily(SingleOutputFamily):
    """Poisson regression, in which eta is the logarithm of the expected count."""

    name = "poisson"
    title = "Poisson regression"
    invalid_outcome = "a negative value, which no count has. Correct it, or use --family gaussian"

    @property
    def first_intercept(self) -> float:
        """Return the logarithm of the target's mean."""
        mean = self.schema.target.mean
        return math.log(mean) if mean > 0 else 0.0

    def outcomes(self, source: TableSource, rows: Indices) -> Floats:
        """Return the targets of these rows as the original counts, undoing their standardization.

        A negative count is invalid in a Poisson regression, and becomes NaN.
        """
        target = self.schema.target
        counts = super().outcomes(source, rows) * target.scale + target.mean
        rounding = 1e-12 * (target.scale + abs(target.mean))
        return np.where(counts < -rounding, np.nan, np.where(counts < rounding, 0, counts))

    def moments(self, eta: Floats, outcomes: Floats) -> tuple[Floats, Floats, Floats]:
        """Return each row's Poisson loss, its residual and its variance.

        The loss is half the deviance, which is small near the optimum.
        """
        means = np.exp(eta)
        log_outcomes = np.log(np.where(outcomes > 0, outcomes, 1))
        return means - outcomes + outcomes * (log_outcomes - eta), means - outcomes, means


class MultinomialFamily(Family):
    """Multinomial regression, with an equation for the log-odds of each class against the first."""

    name = "multinomial"
    title = "multinomial regression"

    @property
    def equations(self) -> Sequence[str]:
        """Return a prefix, such as "cat: ", for the names of each class's coefficients.

        The first class is left out. It has no coefficients, as the others are compared with it.
        """
        return [f"{name}: " for name in self.schema.classes[1:]]

    def derivatives(
        self, terms: Floats, outcomes: Floats, coefficients: Floats, with_hessian: bool
    ) -> Derivatives:
        """Return the multinomial loss of some rows, with its gradient and optionally its Hessian.

        The Hessian's block j, k is X' diag(p_j (d_jk - p_k)) X.
        """
        loss, residuals, probabilities = self._moments(terms, outcomes, coefficients)
        hessian = None
        if with_hessian:
            weighted = _outer_by_row(probabilities, terms)
            hessian = -weighted.T @ weighted
            width = terms.shape[1]
            for start in range(0, len(hessian), width):
                block = slice(start, start + width)
                hessian[block, block] += weighted[:, block].T @ terms
        return Derivatives(loss, (residuals.T @ terms).ravel(), hessian)

    def row_gradients(self, terms: Floats, outcomes: Floats, coefficients: Floats) -> Floats:
        """Return each row's share of the gradient: its predictors times each class's residual."""
        _, residuals, _ = self._moments(terms, outcomes, coefficients)
        return _outer_by_row(residuals, terms)

    def _moments(
        self, terms: Floats, outcomes: Floats, coefficients: Floats
    ) -> tuple[float, Floats, Floats]:
        """Return the summed cross-entropy, the residuals and the predicted class probabilities.

        A residual is a predicted probability minus 1 for the row's true class, or minus 0 for any
        other class. Both arrays have a column for each class except the first.
        """
        logits = np.column_stack([np.zeros(len(outcomes)), terms @ coefficients.T])
        logits -= logits.max(1, keepdims=True)
        log_probabilities = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        is_class = outcomes[:, None] == np.arange(logits.shape[1])
        probabilities = np.exp(log_probabilities[:, 1:])
        loss = -float(log_probabilities[is_class].sum())
        return loss, probabilities - is_class[:, 1:], probabilities


def _outer_by_row(left: Floats, right: Floats) -> Floats:
    """Return the flattened outer product of each row of `left` with that row of `right`."""
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)
