"""Fits a regression by Newton's method, on gradients and Hessians that are summed over the sites.

Each round takes one step on all rows. The last one also computes the standard errors, and fits a
second model without the holdout, on which it is scored.

Hessians are only ever sent for all rows. The difference between two Hessians would be that of the
holdout or the validation set, which may be small. So the fits on fewer rows use gradients alone.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..regression import choose_family, coefficients
from ..regression.families import Derivatives, Floats
from ..settings import Experiment
from ..statistics.likelihood import ROWS_PER_PARAMETER, GroupGradients, RowCounts
from ..tables.schema import Schema
from ..text import pluralize
from .method import FitState, Method, Summing
from .optimize import Minimum, line_search, minimize_by_gradients
from .regression_problem import RegressionProblem, set_up_regression

MAX_NEWTON_STEPS = 100
RIDGES = (1000, 300, 100, 30, 10, 3, 1, 0.3, 0.1, 0.03, 0.01)  # Validation chooses among these.
DEFAULT_RIDGE = 1
# Without the holdout, a rare term may have no rows or one class. This keeps its estimate finite.
MIN_SCORING_RIDGE = 1e-3
# The fields of a `RegressionProblem` that a checkpoint holds as JSON, and as tensors.
STORED_NOTES = ("rows", "has_groups", "kept", "no_hessian")
STORED_ARRAYS = ("sums", "first_hessian")


class Regression(Method):
    """A generalized linear model, with the estimates and standard errors of the pooled rows."""

    def __init__(self, experiment: Experiment, schema: Schema, sites: Mapping[int, str]) -> None:
        super().__init__(experiment, schema, sites)
        self.family = choose_family(experiment, schema)
        self._effect_sites = sites if experiment.fit.site_effect else {}

    def is_done(self, state: FitState) -> bool:
        """Return whether the fit has converged, and its coefficients are stored."""
        return coefficients.FILE in state.notes

    def step(self, state: FitState) -> Summing[FitState]:
        """Take one Newton step, or minimize by gradients if no Hessian may be sent."""
        if not state.round:
            state = yield from self._begin(state)
        problem = self._problem(state)
        ridge = state.notes["ridge"]
        if problem.no_hessian:
            objective = problem.objective("all", ridge)
            precondition = problem.preconditioner(ridge)
            minimum = yield from minimize_by_gradients(
                objective, problem.start, precondition, 1e-19
            )
            state = _at_point(problem, state, minimum.point, minimum.derivatives)
        else:
            state, reached = yield from _newton_step(problem, state)
            if not reached:
                return state
            minimum = reached
        if minimum.is_finite or ridge or self.experiment.fit.ridge is not None:
            return (yield from self._finish(problem, state, minimum))
        cause = "The outcomes are separable, so some estimates would be infinite."
        return (yield from self._penalize(problem, state, cause))

    def _begin(self, state: FitState) -> Summing[FitState]:
        """Choose the terms, and a ridge penalty if the rows are too few for them."""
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
        """Return the regression that the first round has set up."""
        stored = {name: state.notes[name] for name in STORED_NOTES}
        stored |= {name: state.tensors[name].numpy() for name in STORED_ARRAYS}
        return RegressionProblem(self.family, self._effect_sites, **stored)

    def _penalize(
        self, problem: RegressionProblem, state: FitState, cause: str
    ) -> Summing[FitState]:
        """Choose a ridge penalty on the validation rows, and start the fit again with it."""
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
        """Store the coefficients with their standard errors, and fit the model to be scored."""
        ridge = state.notes["ridge"]
        covariance, degrees_of_freedom = None, math.inf
        messages = []
        if not (ridge or minimum.is_finite):
            messages.append(
                "The outcomes are separable, so some estimates are arbitrarily large, and there "
                "are no p-values. Leave out --ridge 0 to have a penalty chosen."
            )
        elif not ridge and problem.no_hessian:
            messages.append("Without a Hessian there are no standard errors or p-values.")
        elif not ridge and problem.has_groups:
            groups, covariance = yield from _cluster_covariance(problem, minimum)
            messages.append(f"Standard errors are cluster-robust, over {groups:,} groups.")
        elif not ridge:
            covariance, degrees_of_freedom = _covariance(problem, minimum.derivatives)
        if self._effect_sites:
            messages.append("The model that is saved and scored has the sites' mean intercept.")

        holdout_weights = {}
        if (yield RowCounts("seen"))[0] < problem.rows:
            scoring_ridge = max(ridge, MIN_SCORING_RIDGE)
            objective = problem.objective("seen", scoring_ridge)
            precondition = problem.preconditioner(scoring_ridge)
            second = yield from minimize_by_gradients(objective, problem.start, precondition, 1e-10)
            holdout_weights = problem.weights(second.point, state.weights)
            messages.append(
                "The model and its coefficients use all rows. Scores on the holdouts are those of "
                "a second fit without them."
            )

        table = coefficients.coefficient_rows(
            self.family,
            problem.terms,
            problem.sums[problem.kept] / problem.rows,
            minimum.point.reshape(problem.shape),
            covariance,
            degrees_of_freedom,
        )
        notes = {"family": self.family.name, "rows": problem.rows, "ridge": ridge}
        return replace(
            state,
            tensors={},
            notes=notes | {coefficients.FILE: table},
            holdout_weights=holdout_weights,
            messages=(*state.messages, *messages),
        )


def _restart(problem: RegressionProblem, state: FitState, ridge: float) -> FitState:
    """Return the state in which Newton's method begins, with this penalty."""
    notes = {"ridge": ridge, "steps": 0, "loss": 1e300, "decrement": 1e300}
    tensors = {"point": torch.tensor(problem.start), "direction": torch.zeros(problem.size)}
    return replace(state, notes=state.notes | notes, tensors=state.tensors | tensors)


def _at_point(
    problem: RegressionProblem, state: FitState, point: Floats, derivatives: Derivatives
) -> FitState:
    """Return the state with the model for these parameters, and the mean loss near them."""
    loss = derivatives.loss / problem.rows
    if problem.family.has_dispersion:  # Scores use the squared error, and not half of it.
        loss *= 2
    weights = problem.weights(point, state.weights)
    return replace(state, weights=weights, metrics={"train_loss": loss})


def _newton_step(
    problem: RegressionProblem, state: FitState
) -> Summing[tuple[FitState, Minimum | None]]:
    """Follow the last direction and compute the next one. Also return the minimum, if it is there.

    The decrement g' H^-1 g is the squared length of the next step, in standard errors. Near a
    finite minimum it is squared by each step. If the minimum is at infinity, it falls only by a
    factor of e.
    """
    from scipy.linalg import LinAlgError, cho_factor, cho_solve

    notes = state.notes
    objective = problem.objective("all", notes["ridge"], order=2)
    point, direction = (state.tensors[name].numpy() for name in ("point", "direction"))
    point, derivatives = yield from line_search(objective, point, notes["loss"], direction)
    try:
        direction = -cho_solve(cho_factor(derivatives.hessian), derivatives.gradient)
    except LinAlgError:  # Some direction has no curvature left.
        return _at_point(problem, state, point, derivatives), Minimum(point, derivatives, False)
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
    minimum = Minimum(point + direction, derivatives, is_finite)
    return _at_point(problem, state, minimum.point, derivatives), minimum


def _choose_ridge(problem: RegressionProblem) -> Summing[float]:
    """Return the penalty whose fit on the training rows has the lowest validation loss."""
    point = problem.start
    losses: dict[float, float] = {}
    for ridge in RIDGES:
        objective = problem.objective("training", ridge)
        precondition = problem.preconditioner(ridge)
        point = (yield from minimize_by_gradients(objective, point, precondition, 1e-6)).point
        losses[ridge] = (yield from problem.objective("validation", 0)(point)).loss
        if min(list(losses.values())[-3:]) > min(losses.values()):
            break  # Weaker penalties only overfit more, and are slow to fit.
    return min(losses, key=lambda ridge: (losses[ridge], abs(math.log(ridge / DEFAULT_RIDGE))))


def _covariance(problem: RegressionProblem, derivatives: Derivatives) -> tuple[Floats, float]:
    """Return the estimates' covariance for independent rows, and the degrees of freedom."""
    assert derivatives.hessian is not None
    covariance = np.linalg.inv(derivatives.hessian)
    if not problem.family.has_dispersion:
        return covariance, math.inf
    degrees_of_freedom = problem.rows - problem.size
    return covariance * 2 * derivatives.loss / degrees_of_freedom, degrees_of_freedom


def _cluster_covariance(
    problem: RegressionProblem, minimum: Minimum
) -> Summing[tuple[int, Floats | None]]:
    """Return the number of groups, and the sandwich estimate of the covariance.

    It has the small-sample correction of Stata's regress and of statsmodels.
    """
    at = problem.likelihood("all", minimum.point)
    statistic = GroupGradients("all", at.family, at.sites, at.kept, at.coefficients)
    groups, middle = statistic.decode((yield statistic))
    if groups < 2:
        return groups, None
    assert minimum.derivatives.hessian is not None
    inverse = np.linalg.inv(minimum.derivatives.hessian)
    correction = groups / (groups - 1) * (problem.rows - 1) / (problem.rows - problem.size)
    return groups, correction * inverse @ middle @ inverse
