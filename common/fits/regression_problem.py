"""Set up a regression: choose its predictors, and decide whether sites may send Hessians.

A *term* is one column of the design matrix, such as a number or one level of a category.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import FedloomError, InputError
from ..privacy.mechanisms import hides_site_sums
from ..regression.design import SITE, Term, all_terms, level_order, linear_layer, without_references
from ..regression.duplicates import duplicates_in_gradients, duplicates_in_hessian
from ..regression.families import Derivatives, Family, Floats
from ..settings import Experiment
from ..statistics import fixed_point
from ..statistics.likelihood import ROWS_PER_PARAMETER, Likelihood, RowCounts, TermSums
from ..statistics.table_rows import Part
from ..tables.feature_encoding import UNKNOWN_CATEGORY
from ..text import format_list
from ..updates.layout import EXTRA, SITE_BIASES
from ..updates.weights import Weights
from .method import Summing
from .optimize import Minimum, Objective, minimize_by_gradients

Ridge = float | Floats  # One penalty for all parameters, or one for each.

MAX_HESSIAN_PARAMETERS = 2000  # A Hessian of this size is an upload of 48 MB.


@dataclass(frozen=True)
class RegressionProblem:
    """A regression that is ready to be fitted.

    A *term* is one input of the regression, such as a numeric column or one category of a column.
    The Hessian is the loss's matrix of second derivatives.

    Attributes:
        family: The kind of regression, such as linear or logistic, which defines the loss.
        sites: The name of each site that gets its own intercept, by shard number.
        rows: The number of rows at all sites.
        has_groups: Whether any site's rows belong to groups, such as the visits of one patient.
        sums: For every term, kept or not, the sum of its values over all rows.
        kept: The indices of the terms that get a coefficient.
        no_hessian: Why the sites send only gradients, or "" if they may send Hessians.
        first_hessian: The Hessian at the initial coefficients. It is empty if none may be sent.
    """

    family: Family
    sites: Mapping[int, str]
    rows: int
    has_groups: bool
    sums: Floats
    kept: list[int]
    no_hessian: str
    first_hessian: Floats

    @cached_property
    def site_order(self) -> list[int]:
        """The numbers of the sites that get their own intercept, in the order of their names."""
        return sorted(self.sites, key=lambda shard: level_order(self.sites[shard]))

    @cached_property
    def every_term(self) -> list[Term]:
        """All candidate columns of the design matrix, including those that were dropped."""
        names = [self.sites[shard] for shard in self.site_order]
        return all_terms(self.family.schema, self.family.has_intercept, names)

    @property
    def terms(self) -> list[Term]:
        """The inputs of the regression that get a coefficient.

        An input is, for example, a numeric column or one category of a column.
        """
        return [self.every_term[index] for index in self.kept]

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the regression's matrix of coefficients: (outputs, inputs that are kept).

        Only a multinomial regression, which predicts more than two classes, has several outputs.
        """
        return len(self.family.equations), len(self.kept)

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.shape[0] * self.shape[1]

    @property
    def is_penalized(self) -> Floats:
        """A mask of the coefficients to which the L2 penalty applies: 0 for intercepts, else 1."""
        return np.tile([float(term.kind != "intercept") for term in self.terms], self.shape[0])

    @property
    def start(self) -> Floats:
        """The parameters from which a fit starts."""
        return (1 - self.is_penalized) * self.family.first_intercept

    def likelihood(self, part: Part, point: Floats, order: int = 1) -> Likelihood:
        """Return the request for the sites' loss and its derivatives at these parameters."""
        kept = np.array(self.kept, np.int64)
        coefficients = point.reshape(self.shape)
        return Likelihood(part, self.family.name, self.site_order, kept, coefficients, order)

    def objective(self, part: Part, ridge: Ridge, order: int = 1) -> Objective:
        """Return the function to minimize, which maps coefficients to a loss and its derivatives.

        The loss is summed over the rows that `part` names, such as "training". It includes an L2
        penalty of `ridge` / 2 times the sum of the squared coefficients, intercepts excepted. With
        `order` 2, the second derivatives are computed too.
        """
        penalties = ridge * self.is_penalized

        def evaluate(point: Floats) -> Summing[Derivatives]:
            statistic = self.likelihood(part, point, order)
            rows, (loss, gradient, hessian) = statistic.decode((yield statistic))
            if part == "all" and rows != self.rows:
                raise FedloomError(
                    f"The sites had {self.rows:,} rows when the fit began, and now have {rows:,}. "
                    "Bring back the same sites and data to resume, or choose another --out."
                )
            return Derivatives(
                loss + float(penalties @ point**2) / 2,
                gradient + penalties * point,
                None if hessian is None else hessian + np.diag(penalties),
            )

        return evaluate

    def minimize(
        self, part: Part, ridge: Ridge, start: Floats, tolerance: float
    ) -> Summing[Minimum]:
        """Fit the regression's coefficients with the L-BFGS optimizer, which uses only gradients.

        `part` says which of each site's rows to use, such as "training" or "all". `ridge` is the
        strength of the L2 penalty.
        """
        objective = self.objective(part, ridge)
        return minimize_by_gradients(objective, start, self._preconditioner(ridge), tolerance)

    def refit(self, point: Floats, is_free: NDArray[np.bool_], ridge: float) -> Summing[Floats]:
        """Fit the coefficients that `is_free` marks again, on all rows and with an L2 penalty.

        `point` holds the current coefficients, and `ridge` is the strength of the penalty.
        """
        minimum = yield from minimize_by_gradients(
            self.objective("all", ridge), point * ~is_free, lambda vector: vector * is_free, 1e-10
        )
        return minimum.point

    def _preconditioner(self, ridge: Ridge) -> Callable[[Floats], Floats]:
        """Return a function that rescales gradients, so that the optimizer needs fewer steps.

        It multiplies a vector by a rough inverse of the Hessian, the matrix of second derivatives
        of the loss with its L2 penalty.
        """
        penalties = ridge * self.is_penalized
        if self.no_hessian:
            is_number = np.array([term.kind == "number" for term in self.terms])
            squares = np.where(is_number, self.rows, self.sums[self.kept])
            diagonal = np.tile(squares, self.shape[0]) * np.exp(self.family.first_intercept)
            return lambda vector: vector / (diagonal + penalties)
        inverse = np.linalg.inv(self.first_hessian + np.diag(penalties))
        return lambda vector: inverse @ vector

    def weights(self, point: Floats, template: Weights) -> Weights:
        """Convert a regression's flat vector of coefficients to a linear model's state_dict.

        `template` is a state_dict of that model, and gives the names and shapes of the tensors.
        """
        layer = linear_layer(self.family.schema, self.every_term, self.sums, self._padded(point))
        weights = {name: tensor.clone() for name, tensor in template.items()}
        for name, values in zip(("output.weight", "output.bias"), layer, strict=True):
            weights[name].zero_()  # The first class's logit stays 0.
            weights[name][-len(values) :] = torch.from_numpy(values)
        return weights

    def site_biases(self, point: Floats, template: Weights) -> Weights:
        """Return each site's own output bias, for a regression with an intercept for each site.

        The result is a dict with one tensor, which has a row for each shard number. It is empty if
        all sites share one intercept.
        """
        if not self.sites:
            return {}
        is_site = np.array([term.column == SITE for term in self.every_term])
        effects = self._padded(point)[:, is_site]
        offsets = effects.T - effects @ self.sums[is_site] / self.sums[is_site].sum()
        biases = self.weights(point, template)["output.bias"].repeat(max(self.sites) + 1, 1)
        biases[self.site_order, -len(effects) :] += torch.from_numpy(offsets).to(biases.dtype)
        return {EXTRA + SITE_BIASES: biases}

    def _padded(self, point: Floats) -> Floats:
        """Expand the flat vector of fitted coefficients to a matrix, with 0 for dropped inputs.

        The matrix has a row for each output of the regression, and a column for each candidate
        input.
        """
        coefficients = np.zeros((self.shape[0], len(self.every_term)))
        coefficients[:, self.kept] = point.reshape(self.shape)
        return coefficients


def set_up_regression(
    experiment: Experiment, family: Family, sites: Mapping[int, str]
) -> Summing[tuple[RegressionProblem, list[str]]]:
    """Choose a regression's predictors, leaving out those that duplicate others.

    Returns the `RegressionProblem` to fit, and messages that tell the user what was left out.
    """
    rows, sites_with_groups, _ = (yield RowCounts("all")).tolist()
    nothing = np.zeros(0)
    problem = RegressionProblem(
        family, sites, rows, bool(sites_with_groups), nothing, [], "", nothing
    )
    indices = np.arange(len(problem.every_term))
    total = fixed_point.decode((yield TermSums("all", family.name, problem.site_order, indices)))
    sums, is_invalid = total[:-1], total[-1]
    if is_invalid:
        raise InputError(f"{family.schema.target.name} has {family.invalid_outcome}.")
    problem = replace(problem, sums=sums, kept=without_references(problem.every_term, sums))

    if no_hessian := (yield from _reason_for_no_hessian(experiment, problem)):
        hessian = nothing
        duplicates = duplicates_in_gradients((yield from _gradients_nearby(problem)))
    else:
        first = yield from problem.objective("all", 0, order=2)(problem.start)
        assert first.hessian is not None
        width = len(problem.kept)
        duplicates = duplicates_in_hessian(first.hessian[:width, :width])
        is_kept = np.tile([term not in duplicates for term in range(width)], problem.shape[0])
        hessian = first.hessian[np.ix_(is_kept, is_kept)]
    kept = [index for term, index in enumerate(problem.kept) if term not in duplicates]
    messages = describe_duplicates(problem.terms, duplicates)
    absent = [
        term.name
        for term, total in zip(problem.every_term, sums, strict=True)
        if term.kind == "level" and term.level != UNKNOWN_CATEGORY and not total
    ]
    if absent:
        messages.append(f"No row has {format_list(absent)}. The model uses the reference level.")
    return replace(problem, kept=kept, no_hessian=no_hessian, first_hessian=hessian), messages


def _reason_for_no_hessian(experiment: Experiment, problem: RegressionProblem) -> Summing[str]:
    """Return the reason why the sites must send only gradients, or "" if there is none.

    Normally they also send a Hessian, the matrix of their loss's second derivatives. That is not
    allowed if it would cover too few rows to keep them private, or would be too large.
    """
    rule = f"a Hessian must cover {ROWS_PER_PARAMETER} rows for each parameter"
    if problem.rows < ROWS_PER_PARAMETER * problem.size:
        return f"{rule}, and there are {problem.rows:,} rows for {problem.size:,} parameters"
    if problem.size > MAX_HESSIAN_PARAMETERS:
        return f"a Hessian of over {MAX_HESSIAN_PARAMETERS:,} parameters is too large to send"
    if not hides_site_sums(experiment):
        wanted = problem.likelihood("all", problem.start, order=2).min_rows()
        _, _, small_sites = yield RowCounts("all", wanted)
        if small_sites:
            return f"without masks {rule} at each site, and a site has fewer than {wanted:,}"
    return ""


def _gradients_nearby(problem: RegressionProblem) -> Summing[Floats]:
    """Compute gradients from which duplicate predictors can be recognized.

    Returns a row for each predictor, with the loss's gradient for its coefficient at three random
    points near the initial coefficients. Two predictors that duplicate each other have proportional
    rows.

    The gradients are adjusted as if each predictor had mean 0, so that duplicates which differ by a
    constant are found too. A model for more than two classes uses only its first output.
    """
    gradients = []
    for noise in np.random.RandomState(0).normal(size=(3, problem.size)):
        point = problem.start + noise / np.sqrt(len(problem.kept))
        derivatives = yield from problem.objective("all", 0)(point)
        gradients.append(derivatives.gradient[: len(problem.kept)])
    stacked = np.column_stack(gradients)
    if problem.family.has_intercept:
        stacked[1:] -= np.outer(problem.sums[problem.kept[1:]] / problem.rows, stacked[0])
    return stacked


def describe_duplicates(terms: list[Term], duplicates: Mapping[int, list[int]]) -> list[str]:
    """Return sentences that name each dropped predictor, and the predictors that it duplicates."""
    dropped_for: dict[str, list[str]] = {}
    for term, sources in duplicates.items():
        names = [terms[source].name for source in sources if terms[source].kind != "intercept"]
        reason = f"duplicates {format_list(names)}" if names else "does not vary"
        dropped_for.setdefault(reason, []).append(terms[term].name)
    return [
        f"Dropped the term {names[0]}, which {reason}."
        if len(names) == 1
        else f"Dropped the terms {format_list(names, 50)}, each of which {reason}."
        for reason, names in dropped_for.items()
    ]
