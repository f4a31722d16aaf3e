"""Checking, when a site joins a run, whether its own privacy budget will last to the end.

This only informs the site's user early. The ledger enforces the budget in every round, with the
noise multiplier that the server then asks for.
"""

from bisect import bisect_left
from functools import partial

from ...common.messages import Welcome
from ...common.privacy.accountant import Accountant, DPSGDSteps
from ...common.privacy.mechanisms import LocalDP, RecordDP, privacy_of
from ...common.text import pluralize
from .ledger import Ledger


def budget_warning(ledger: Ledger, welcome: Welcome, num_records: int) -> str:
    """Return a warning if the site's budget does not cover the remaining rounds, or else "".

    Raises ClientBudgetExhausted if the run has not begun and the budget covers no round of it.
    """
    experiment = welcome.experiment
    settings = experiment.privacy
    rounds_left = welcome.rounds - welcome.rounds_done
    if rounds_left <= 0 or ledger.surely_covers(settings.dp_epsilon, settings.dp_delta):
        return ""

    steps = None
    if privacy_of(experiment).protects_records:
        steps = DPSGDSteps.for_round(num_records, experiment.training)
    noise = settings.dp_noise_multiplier
    if not noise:  # The server calibrates the noise in the same way.
        releases = partial(RecordDP.releases, steps) if steps else LocalDP.releases
        plan = partial(releases, welcome.rounds)
        noise = Accountant(settings.dp_delta).calibrate(plan, settings.dp_epsilon or 0)
    noise = ledger.at_least_floor(noise)

    if ledger.covers(rounds_left, noise, steps):
        return ""
    if not welcome.rounds_done:  # Later, a restarted site may still be in time for the final model.
        ledger.check_round(noise, steps)
    covered = bisect_left(
        range(1, rounds_left), True, key=lambda n: not ledger.covers(n, noise, steps)
    )
    return (
        f"This site's privacy budget covers {pluralize(covered, 'round')} of training, and the run "
        f"has {pluralize(rounds_left, 'round')} left. The site will leave when asked for more."
    )
