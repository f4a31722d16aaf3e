"""The loss of Cox regression, which models the time until an event such as a death.

A patient's *hazard* is the rate at which the event happens. A patient is *at risk* until they have
the event or their observation ends. The loss, the negative log of the *partial likelihood*,
compares each patient who has an event with all patients at risk at that time.

Each site has its own baseline hazard (it is a *stratum*), so patients are compared only within a
site. The loss is therefore a sum over the sites, and no patient's time has to leave a site.

Events at the same time are handled by Efron's method. Let eta be a row's predicted log hazard, and
w = exp(eta). At a time with d events, let R be the sum of w over the rows at risk, and D the sum of
w over those d rows. The likelihood of the k-th event, counting from 0, then has the denominator R -
(k / d) D (Efron, 1977; Therneau and Grambsch, "Modeling Survival Data", chapter 3).
"""

import numpy as np
from torch import Tensor

from ..data.catalog import Indices
from ..tables.source import TableSource
from .families import Derivatives, Family, Floats

MIN_EXPONENT = -300  # Keeps every denominator, and its square, above zero.


class RiskSets:
    """The sums that Cox regression needs over the patients still at risk at each event's time.

    They cover one stratum, which is one site.

    Args:
        eta: Each row's log hazard.
        outcomes: A row's time, and then 1 if it ended in an event or 0 if it was censored.

    Attributes:
        loss: The negative log of the partial likelihood.
    """

    def __init__(self, eta: Floats, outcomes: Floats) -> None:
        self.is_event = outcomes[:, 1] == 1
        times, self._rank = np.unique(outcomes[:, 0], return_inverse=True)
        self._num_times = len(times)
        self._event_rank = self._rank[self.is_event]
        self._ties = np.bincount(self._event_rank, minlength=len(times))
        order = np.argsort(self._event_rank, kind="stable")
        place = np.empty(len(order))
        place[order] = np.arange(len(order))
        earlier_events = (self._ties.cumsum() - self._ties)[self._event_rank]
        self._share = ((place - earlier_events) / self._ties[self._event_rank])[:, None]  # k / d

        eta = eta - eta.max()
        self._weights = np.exp(eta.clip(MIN_EXPONENT))[:, None]
        self._denominators = self._over_risk_set(self._weights)
        self.loss = float(np.log(self._denominators).sum() - eta[self.is_event].sum())

    def means(self, terms: Floats) -> Floats:
        """Return, for each event, the weighted mean predictors of the patients at risk at its time.

        A patient is at risk while still observed and without an event, such as death. Each
        patient's weight is their predicted hazard, the rate at which the event happens.
        """
        return self._over_risk_set(self._weights * terms) / self._denominators

    def expected(self, by_event: Floats) -> Floats:
        """Return, for each patient, a weighted sum of `by_event` over all events, such as deaths.

        `by_event` has a row for each event. An event's weight is the probability, under the Cox
        model, that it would have happened to this patient among all those still at risk.
        """
        increments = by_event / self._denominators
        sums = self._by_time(self._event_rank, increments).cumsum(0)[self._rank]
        tied = self._by_time(self._event_rank, self._share * increments)
        sums[self.is_event] -= tied[self._event_rank]
        expected: Floats = self._weights * sums
        return expected

    def expected_events(self) -> Floats:
        """Return how many events the Cox model expects for each patient while they are observed.

        This is the patient's *cumulative hazard*: their event rate, added up until their own time.
        """
        return self.expected(np.ones_like(self._denominators))[:, 0]

    def mean_over_ties(self, by_event: Floats) -> Floats:
        """Replace each event's values by their mean over all events that happen at the same time.

        `by_event` has a row for each event, such as a death, in a Cox regression's data.
        """
        ranks = self._event_rank
        means: Floats = self._by_time(ranks, by_event)[ranks] / self._ties[ranks, None]
        return means

    def _over_risk_set(self, by_row: Floats) -> Floats:
        """Return, for each event, the sum of `by_row` over the patients at risk at its time.

        A patient is at risk while still observed and without an event, such as death. If d patients
        have an event at the same time, the sum for the k-th of them, counting from 0, leaves out
        the share k / d of these d patients' values. This is Efron's correction for ties.
        """
        at_risk = self._by_time(self._rank, by_row)[::-1].cumsum(0)[::-1]
        tied = self._by_time(self._event_rank, by_row[self.is_event])
        sums: Floats = at_risk[self._event_rank] - self._share * tied[self._event_rank]
        return sums

    def _by_time(self, ranks: Indices, values: Floats) -> Floats:
        """Return the sum of the rows of `values` at each distinct time."""
        sums = np.zeros((self._num_times, values.shape[1]))
        for column, each in enumerate(values.T):
            sums[:, column] = np.bincount(ranks, each, self._num_times)
        return sums


class CoxFamily(Family):
    """Cox regression, which models the time until an event such as a death.

    The weighted sum of a row's predictors is the logarithm of its hazard, the rate at which the
    event happens. That hazard is relative to a baseline, which differs from site to site.
    """

    name = "cox"
    title = "Cox regression, stratified by site,"
    has_intercept = False
    adds_over_rows = False
    corrects_for_few_groups = False  # As in R's coxph and in lifelines.

    def outcomes(self, source: TableSource, rows: Indices) -> Floats:
        """Return each row's time, and whether it ended in an event."""
        return source.times_and_events(rows)

    def derivatives(
        self, terms: Floats, outcomes: Floats, coefficients: Floats, with_hessian: bool
    ) -> Derivatives:
        """Return the Cox loss of some rows, with its gradient and, if requested, its Hessian.

        The Hessian sums, over the events, the covariance of the predictors among the rows at risk.
        """
        terms = terms - terms[0]  # A term that is constant at each site then gives exactly zero.
        risk_sets = RiskSets(terms @ coefficients[0], outcomes)
        expected = risk_sets.expected_events()
        hessian = None
        if with_hessian:
            means = risk_sets.means(terms)
            hessian = (terms.T * expected) @ terms - means.T @ means
        return Derivatives(risk_sets.loss, (expected - risk_sets.is_event) @ terms, hessian)

    def row_gradients(self, terms: Floats, outcomes: Floats, coefficients: Floats) -> Floats:
        """Split the gradient of the Cox loss into one vector for each row of the data.

        The vectors add up to the whole gradient. Statisticians call their negatives the score
        residuals (Lin and Wei, 1989).
        """
        risk_sets = RiskSets(terms @ coefficients[0], outcomes)
        means = risk_sets.means(terms)
        gradients = risk_sets.expected_events()[:, None] * terms - risk_sets.expected(means)
        gradients[risk_sets.is_event] -= terms[risk_sets.is_event] - risk_sets.mean_over_ties(means)
        return gradients


def partial_likelihood_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the Cox loss per row, from predicted log hazards and (time, event) targets."""
    eta, outcomes = (each.detach().cpu().double().numpy() for each in (outputs[:, 0], targets))
    return outputs.new_tensor(RiskSets(eta, outcomes).loss / len(eta))
