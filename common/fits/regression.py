"""Fits a regression by Newton's method, on gradients and Hessians that are summed over the sites.

Each round takes one step on all rows. The last one takes the small steps that remain, computes the
standard errors, and fits a second model without the holdout, on which it is scored.

Hessians are only ever sent for all rows. The difference between two Hessians would be that of the
holdout or the validation set, which may be small. So the fits on fewer rows use gradients alone.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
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
        """Take one Newton step, or use L-BFGS if the sites may not send their Hessians."""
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
        """Set up the regression: choose its predictors, and a ridge penalty if rows are too few."""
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
                f"The outcome of some rows follows from {_separating_terms(problem, minimum)} "
                "alone. Only the terms that would be infinite get a ridge penalty of "
                f"{DEFAULT_RIDGE}, and so have no p-values."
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
        """Return whether the estimates are finite, apart from those of some indicators.

        If the rows of one site or level, or those that lack some value, all have one outcome, that
        term grows without bound. The other estimates and their standard errors still converge, to
        those without these rows, provided that other rows remain.
        """
        terms = _infinite_terms(problem, minimum)
        if all(term.kind == "missing" for term in terms):
            return True
        has_other_rows = minimum.derivatives.loss > MIN_LOSS and not minimum.is_infinite.all()
        others = [term for term in terms if term.kind != "intercept"]
        are_indicators = bool(others) and all(is_indicator(term, self.schema) for term in others)
        return are_indicators and has_other_rows and self.experiment.fit.ridge is None


def _infinite_terms(problem: RegressionProblem, minimum: Minimum) -> list[Term]:
    """Return the terms whose estimate is infinite in any equation."""
    return list(compress(problem.terms, minimum.is_infinite.reshape(problem.shape).any(0)))


def _separating_terms(problem: RegressionProblem, minimum: Minimum) -> str:
    """Return a phrase that names the terms which predict some outcomes without error.

    If that is a reference level, it shows in the intercept and in all other levels of its column.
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
    """Return the fitting state with the model's weights set to the parameters `point`.

    The training loss in its metrics comes from `derivatives`, which were computed near that point.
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

    If the method has converged, the minimum is returned too.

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
    """Drop a predictor that is a linear combination of others, or return None if none is.

    Without a Hessian, such a predictor is found by fitting again from another starting point, which
    then gives other coefficients.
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
    """Return the penalty whose fit on the training rows has the lowest validation loss."""
    point = problem.start
    losses: dict[float, float] = {}
    for ridge in RIDGES:
        point = (yield from problem.minimize("training", ridge, point, 1e-3)).point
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
    if not problem.family.corrects_for_few_groups:
        correction = 1
    return groups, correction * inverse @ middle @ inverse
