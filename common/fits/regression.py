"""Fits a regression by Newton's method, from derivatives that are summed over the sites.

The sites send the gradient of their loss and its Hessian, the matrix of second derivatives. Each
round takes one step on all rows. The last round takes the small steps that remain, and computes the
standard errors. It also fits a second model without the held-out rows, to be scored on them.

A site only ever sends the Hessian of all its rows. If it also sent that of its training rows, the
difference would describe its held-out or validation rows, which may be few. So the fits on fewer
rows use gradients alone.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..regression import choose_family, coefficients
from ..regression.blas import single_threaded
from ..regression.design import Term, is_indicator, reference_levels
from ..regression.families import Derivatives, Floats
from ..settings import Experiment
from ..statistics.likelihood import ROWS_PER_PARAMETER, GroupGradients, RowCounts
from ..tables.schema import Schema
from ..text import format_list, pluralize
from .method import FitState, Method, Summing
from .optimize import Minimum, line_search
from .regression_problem import RegressionProblem, describe_duplicates, set_up_regression

MAX_NEWTON_STEPS = 100
LAST_ROUND_DECREMENT = 0.01  # Steps of under a tenth of a standard error share one round.
FULL_PRECISION = 1e-19  # The tolerance of a fit by gradients whose estimates are reported.
RIDGES = (1000, 300, 100, 30, 10, 3, 1, 0.3, 0.1, 0.03, 0.01)  # Validation chooses among these.
DEFAULT_RIDGE = 1
MIN_LOSS = 0.1  # A summed loss below this means that every row is predicted without error.
# Without the holdout, a rare term may have no rows or one class. This keeps its estimate finite.
MIN_SCORING_RIDGE = 1e-3
# The fields of a `RegressionProblem` that a checkpoint holds as JSON, and as tensors.
STORED_NOTES = ("rows", "has_groups", "kept", "no_hessian")
STORED_ARRAYS = ("sums", "first_hessian")


class Regression(Method):
    """Fits a generalized linear model over several sites as if their rows were in one table."""

    def __init__(self, experiment: Experiment, schema: Schema, sites: Mapping[int, str]) -> None:
        super().__init__(experiment, schema, sites)
        self.family = choose_family(experiment, schema)
        self._effect_sites = sites if experiment.fit.site_effect else {}

    def is_done(self, state: FitState) -> bool:
        """Return whether the fit has converged, and its coefficients are stored."""
        return coefficients.FILE in state.notes

    def step(self, state: FitState) -> Summing[FitState]:
        """Do one round of fitting the regression."""
        with single_threaded():
            return (yield from self._step(state))

    def _step(self, state: FitState) -> Summing[FitState]:
        """Do one round of fitting the regression, and finish the fit if it has converged.

        A round is normally one step of Newton's method, which needs the loss's second derivatives
        (the Hessian) from the sites. If they may send only gradients, the round runs the L-BFGS
        optimizer to the end instead.
        """
        if not state.round:
            state = yield from self._begin(state)
        problem = self._problem(state)
        ridge = state.notes["ridge"]
        if problem.no_hessian:
            minimum = yield from problem.minimize("all", ridge, problem.start, FULL_PRECISION)
            if minimum.is_finite and not ridge:
                smaller = yield from _drop_undetermined_term(problem, state, minimum.point)
                if smaller:
                    return smaller
            state = _at_point(problem, state, minimum.point, minimum.derivatives)
        else:
            state, reached = yield from _newton_step(problem, state)
            while not reached and state.notes["decrement"] < LAST_ROUND_DECREMENT:
                state, reached = yield from _newton_step(problem, state)
            if not reached:
                return state
            minimum = reached
        if self._has_estimates(problem, minimum) or ridge or self.experiment.fit.ridge is not None:
            return (yield from self._finish(problem, state, minimum))
        names = _separating_terms(problem, minimum)
        cause = f"The outcomes are separable by {names}, so some estimates would be infinite."
        return (yield from self._penalize(problem, state, cause))

    def _begin(self, state: FitState) -> Summing[FitState]:
        """Set up the regression by choosing its predictors, and return the first fitting state.

        If there are too few rows for the number of coefficients, a ridge (L2) penalty is chosen
        too, unless the user has set one.
        """
        problem, messages = yield from set_up_regression(
            self.experiment, self.family, self._effect_sites
        )
        size = f"{pluralize(problem.size, 'parameter')} on {pluralize(problem.rows, 'row')}"
        messages.insert(0, f"Fitting a {self.family.title} with {size}.")
        if problem.no_hessian:
            messages.append(f"The sites send gradients alone, since {problem.no_hessian}.")
        ridge = self.experiment.fit.ridge
        if ridge:
            messages.append(f"With a ridge penalty of {ridge:g}, there are no p-values.")
        state = replace(
            state,
            notes={name: getattr(problem, name) for name in STORED_NOTES},
            tensors={name: torch.tensor(getattr(problem, name)) for name in STORED_ARRAYS},
            messages=tuple(messages),
        )
        if ridge is None and problem.rows < ROWS_PER_PARAMETER * problem.size:
            cause = "There are too few rows for the parameters."
            return (yield from self._penalize(problem, state, cause))
        return _restart(problem, state, ridge or 0)

    def _problem(self, state: FitState) -> RegressionProblem:
        """Rebuild the `RegressionProblem` from what the first round has stored in `state`."""
        stored = {name: state.notes[name] for name in STORED_NOTES}
        stored |= {name: state.tensors[name].numpy() for name in STORED_ARRAYS}
        return RegressionProblem(self.family, self._effect_sites, **stored)

    def _penalize(
        self, problem: RegressionProblem, state: FitState, cause: str
    ) -> Summing[FitState]:
        """Restart the fit with a ridge (L2) penalty on the coefficients, and tell the user why.

        The penalty's strength is chosen on the validation rows, or is `DEFAULT_RIDGE` if there are
        too few. `cause` is a sentence that says why a penalty is needed.
        """
        rows = int((yield RowCounts("validation"))[0])
        if rows:
            ridge = yield from _choose_ridge(problem)
            origin = f"chosen on {pluralize(rows, 'validation row')}"
        else:
            ridge = DEFAULT_RIDGE
            origin = "the default, as there are too few validation rows to choose one"
        message = (
            f"{cause} Using a ridge penalty of {ridge:g}, {origin}. It shrinks the estimates, so "
            "there are no standard errors, intervals or p-values."
        )
        return _restart(problem, replace(state, messages=(*state.messages, message)), ridge)

    def _finish(
        self, problem: RegressionProblem, state: FitState, minimum: Minimum
    ) -> Summing[FitState]:
        """Finish a regression: store its coefficients and, if possible, their standard errors.

        These coefficients were fitted on all rows, including the held-out ones. So a second model
        is fitted without the held-out rows, to be scored on them.
        """
        ridge = state.notes["ridge"]
        covariance, degrees_of_freedom = None, math.inf
        messages = []
        has_estimates = self._has_estimates(problem, minimum)
        if not (ridge or has_estimates):
            messages.append(
                f"The outcomes are separable by {_separating_terms(problem, minimum)}, so some "
                "estimates are arbitrarily large, and there are no p-values. Leave out --ridge 0 "
                "to have a penalty chosen."
            )
        elif not ridge and problem.no_hessian:
            messages.append("Without a Hessian there are no standard errors or p-values.")
        elif not ridge and problem.has_groups:
            groups, covariance = yield from _cluster_covariance(problem, minimum)
            messages.append(f"Standard errors are cluster-robust, over {groups:,} groups.")
        elif not ridge:
            covariance, degrees_of_freedom = _covariance(problem, minimum.derivatives)
        point = minimum.point
        if not (ridge or minimum.is_finite) and has_estimates:
            point = yield from problem.refit(point, minimum.is_infinite, DEFAULT_RIDGE)
            flags = np.flatnonzero(minimum.is_infinite)
            if covariance is not None:
                covariance[flags, flags] = np.nan
            messages.append(
                f"Some terms have no interval, because of {_separating_terms(problem, minimum)}. "
                "This happens when all rows of a group, often a small one, have the same outcome. "
                "The group may be a combination of terms, such as the few rows in which one column "
                "is missing and another is not. "
                f"Do not interpret these terms, which a ridge penalty of {DEFAULT_RIDGE} keeps "
                "finite. The other terms are valid, so you need not change anything."
            )
        if self._effect_sites:
            messages.append(
                "Each site is scored with its own intercept, and receives a model with it. The "
                "server's model has the sites' mean intercept."
            )

        holdout_weights = {}
        if (yield RowCounts("seen"))[0] < problem.rows:
            ridges = np.where(minimum.is_infinite, DEFAULT_RIDGE, MIN_SCORING_RIDGE).clip(ridge)
            second = yield from problem.minimize("seen", ridges, problem.start, 1e-7)
            holdout_weights = problem.weights(second.point, state.weights)
            holdout_weights |= problem.site_biases(second.point, state.weights)
            messages.append(
                "The model and its coefficients use all rows. Scores on the holdouts are those of "
                "a second fit without them."
            )

        table = coefficients.coefficient_rows(
            self.family,
            problem.terms,
            point.reshape(problem.shape),
            covariance,
            degrees_of_freedom,
        )
        notes = {"family": self.family.name, "rows": problem.rows, "ridge": ridge}
        references = reference_levels(problem.every_term, problem.sums)
        notes |= coefficients.describe_terms(self.family, problem.terms, references)
        return replace(
            state,
            weights=problem.weights(point, state.weights),
            tensors=problem.site_biases(point, state.weights),
            notes=notes | {coefficients.FILE: table},
            holdout_weights=holdout_weights,
            messages=(*state.messages, *messages),
        )

    def _has_estimates(self, problem: RegressionProblem, minimum: Minimum) -> bool:
        """Return whether a fit without a penalty has given usable coefficients.

        It has if all coefficients are finite. It may also have if the only infinite ones belong to
        yes-or-no predictors, such as being at one site, being in one category, or lacking a value.

        Such a coefficient grows without bound if all its rows have the same outcome. The other
        coefficients and their standard errors still converge, as if those rows were left out,
        provided that other rows remain.
        """
        terms = _infinite_terms(problem, minimum)
        if all(term.kind == "missing" for term in terms):
            return True
        has_other_rows = minimum.derivatives.loss > MIN_LOSS and not minimum.is_infinite.all()
        others = [term for term in terms if term.kind != "intercept"]
        are_indicators = bool(others) and all(is_indicator(term, self.schema) for term in others)
        return are_indicators and has_other_rows and self.experiment.fit.ridge is None


def _infinite_terms(problem: RegressionProblem, minimum: Minimum) -> list[Term]:
    """Return the predictors that have a coefficient which grows without bound in the fit.

    A model for several classes has several coefficients for each predictor. Any one of them counts.
    """
    indices = np.flatnonzero(minimum.is_infinite.reshape(problem.shape).any(0))
    terms = problem.terms
    return [terms[int(index)] for index in indices]


def _separating_terms(problem: RegressionProblem, minimum: Minimum) -> str:
    """Return a phrase that names the predictors whose coefficients grow without bound.

    That happens if a predictor gives some rows' outcome without error, as when all rows of one
    category have the same outcome.

    One category of each column, the reference level, has no coefficient of its own. If it is the
    cause, the intercept and the column's other coefficients grow instead. The phrase then names the
    reference level.
    """
    infinite = _infinite_terms(problem, minimum)
    terms = [term for term in infinite if term.kind != "intercept"]
    if len(terms) < len(infinite):
        finite = {t.column for t in problem.terms if t.kind == "level" and t not in infinite}
        references = reference_levels(problem.every_term, problem.sums)
        terms = [t if t.column in finite else references.get(t.column, t) for t in terms]
    return format_list(dict.fromkeys(term.name for term in terms or infinite))


def _restart(problem: RegressionProblem, state: FitState, ridge: float) -> FitState:
    """Return the fitting state with Newton's method reset to its start, with this ridge penalty."""
    notes = {"ridge": ridge, "steps": 0, "loss": 1e300, "decrement": 1e300}
    tensors = {"point": torch.tensor(problem.start), "direction": torch.zeros(problem.size)}
    return replace(state, notes=state.notes | notes, tensors=state.tensors | tensors)


def _at_point(
    problem: RegressionProblem, state: FitState, point: Floats, derivatives: Derivatives
) -> FitState:
    """Return a copy of the fitting state whose model has the coefficients in `point`.

    The state's training loss is updated too. It is taken from `derivatives`, which holds the loss
    at these or nearby coefficients.
    """
    loss = derivatives.loss / problem.rows
    if problem.family.has_dispersion:  # Scores use the squared error, and not half of it.
        loss *= 2
    weights = problem.weights(point, state.weights)
    return replace(state, weights=weights, metrics={"train_loss": loss})


def _newton_step(
    problem: RegressionProblem, state: FitState
) -> Summing[tuple[FitState, Minimum | None]]:
    """Take a step of Newton's method, and compute the direction of the next one.

    Returns the new fitting state, and the minimum if the method has ended, or else None.

    Progress is measured by the Newton decrement, gradient @ inverse(Hessian) @ gradient. It is the
    squared length of the next step, in standard errors. Near a true minimum, each step squares this
    small number. If a coefficient grows without bound instead, each step only divides it by about e
    = 2.72, which is how that case is recognized.
    """
    from scipy.linalg import LinAlgError, cho_factor, cho_solve

    notes = state.notes
    objective = problem.objective("all", notes["ridge"], order=2)
    point, direction = (state.tensors[name].numpy() for name in ("point", "direction"))
    point, derivatives = yield from line_search(objective, point, notes["loss"], direction)
    try:
        direction = -cho_solve(cho_factor(derivatives.hessian), derivatives.gradient)
    except LinAlgError:  # Some direction has no curvature left.
        everything = np.ones(problem.size, bool)
        return state, Minimum(point, derivatives, is_infinite=everything)
    decrement, previous = float(-derivatives.gradient @ direction), notes["decrement"]

    progress: dict[str, Any] = {
        "steps": notes["steps"] + 1,
        "loss": float(derivatives.loss),
        "decrement": decrement,
    }
    tensors = {"point": torch.tensor(point), "direction": torch.tensor(direction)}
    state = replace(state, notes=notes | progress, tensors=state.tensors | tensors)
    is_finite = decrement < 1e-14 or previous < 1e-10
    is_infinite = previous / 100 < decrement < 1e-10 or notes["steps"] == MAX_NEWTON_STEPS
    if not (is_finite or is_infinite):
        return _at_point(problem, state, point, derivatives), None
    is_moving = (abs(direction) >= 1e-3 * abs(direction).max(initial=0)) & (not is_finite)
    minimum = Minimum(point + direction, derivatives, is_infinite=is_moving)
    return _at_point(problem, state, point, derivatives), minimum


def _drop_undetermined_term(
    problem: RegressionProblem, state: FitState, point: Floats
) -> Summing[FitState | None]:
    """Look for a predictor that is a linear combination of the others, and drop it.

    Returns the fitting state without that predictor, or None if there is no such predictor.

    This check is for fits that have only gradients, and no second derivatives. It fits the model
    again from another starting point. If the coefficients come out differently, a predictor is
    redundant.
    """
    start = point + np.random.RandomState(0).normal(size=problem.size) / math.sqrt(problem.size)
    other = yield from problem.minimize("all", 0, start, FULL_PRECISION)
    moved = np.flatnonzero(abs(other.point - point)[: len(problem.kept)] > 1e-5).tolist()
    if not (moved and other.is_finite):
        return None
    *sources, term = moved
    messages = describe_duplicates(problem.terms, {term: sources})
    kept = problem.kept[:term] + problem.kept[term + 1 :]
    return replace(state, notes=state.notes | {"kept": kept}, messages=(*state.messages, *messages))


def _choose_ridge(problem: RegressionProblem) -> Summing[float]:
    """Choose the strength of the ridge (L2) penalty on a regression's coefficients.

    Candidate strengths are fitted on the training rows, and the lowest validation loss wins.
    """
    point = problem.start
    losses: dict[float, float] = {}
    for ridge in RIDGES:
        point = (yield from problem.minimize("training", ridge, point, 1e-3)).point
        losses[ridge] = (yield from problem.objective("validation", 0)(point)).loss
        if min(list(losses.values())[-3:]) > min(losses.values()):
            break  # Weaker penalties only overfit more, and are slow to fit.
    return min(losses, key=lambda ridge: (losses[ridge], abs(math.log(ridge / DEFAULT_RIDGE))))


def _covariance(problem: RegressionProblem, derivatives: Derivatives) -> tuple[Floats, float]:
    """Return the covariance matrix of the fitted coefficients, and the degrees of freedom.

    The matrix's diagonal holds the squared standard errors. It assumes that the rows are
    independent. The degrees of freedom are needed for p-values. They are the number of rows minus
    the number of parameters if the model estimates a noise variance, and infinite otherwise.
    """
    assert derivatives.hessian is not None
    covariance = np.linalg.inv(derivatives.hessian)
    if not problem.family.has_dispersion:
        return covariance, math.inf
    degrees_of_freedom = problem.rows - problem.size
    return covariance * 2 * derivatives.loss / degrees_of_freedom, degrees_of_freedom


def _cluster_covariance(
    problem: RegressionProblem, minimum: Minimum
) -> Summing[tuple[int, Floats | None]]:
    """Estimate the uncertainty of the coefficients when rows come in groups, such as patients.

    Returns the number of groups and the coefficients' covariance matrix, which is None if there are
    fewer than two groups. The estimate allows the rows of a group to be correlated, and is known as
    the cluster-robust or sandwich estimate. If the kind of model calls for it, it is corrected for
    small samples as in Stata's regress and in statsmodels.
    """
    at = problem.likelihood("all", minimum.point)
    statistic = GroupGradients("all", at.family, at.sites, at.kept, at.coefficients)
    groups, middle = statistic.decode((yield statistic))
    if groups < 2:
        return groups, None
    assert minimum.derivatives.hessian is not None
    inverse = np.linalg.inv(minimum.derivatives.hessian)
    correction = groups / (groups - 1) * (problem.rows - 1) / (problem.rows - problem.size)
    if not problem.family.corrects_for_few_groups:
        correction = 1
    return groups, correction * inverse @ middle @ inverse
