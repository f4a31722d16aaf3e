"""A client's ledger: one budget over all kinds of runs, in one file under all of its names."""

import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from opacus.accountants import PRVAccountant
from scipy import optimize, stats

from fedloom.client.privacy.ledger import Ledger
from fedloom.client.privacy.setup import open_ledger
from fedloom.common.errors import ClientBudgetExhausted, InputError
from fedloom.common.messages import Welcome
from fedloom.common.privacy.accountant import Accountant, DPSGDSteps, NoisySums, with_replacement
from fedloom.common.settings import PrivacyTerms

DELTA = 1e-5
FULL_BATCH = DPSGDSteps(1, 1)


def gaussian_epsilon(mu):
    """Solve Theorem 8 of Balle and Wang (2018), for a sensitivity of `mu` standard deviations."""

    def delta(epsilon):
        tails = stats.norm.cdf([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
        return tails[0] - math.exp(epsilon) * tails[1]

    return optimize.brentq(lambda epsilon: delta(epsilon) - DELTA, 0, 100)


def ledger_at(path, budget=None, **run):
    return Ledger(PrivacyTerms(dp_ledger=path, dp_budget=budget), **run)


@pytest.mark.parametrize("order", [("record", "local"), ("local", "record")], ids="-then-".join)
def test_a_budget_that_one_kind_of_dp_has_spent_is_spent_for_the_other(tmp_path, order):
    ledger = ledger_at(path := tmp_path / "ledger", budget=3)
    spend = {
        "record": lambda: ledger.spend_steps(FULL_BATCH, 1.5),
        "local": lambda: ledger.spend_upload(3),
    }
    assert gaussian_epsilon(2 / 3) < 3 < gaussian_epsilon(math.hypot(2 / 3, 2 / 3))
    spend[order[0]]()
    before = path.read_text()
    with pytest.raises(ClientBudgetExhausted, match="for each record, past dp_budget 3"):
        spend[order[1]]()
    with pytest.raises(ClientBudgetExhausted):
        ledger.check_round(3)
    assert path.read_text() == before


@pytest.mark.parametrize("version", [1, 2])
def test_stored_uploads_are_composed_with_sampled_steps(tmp_path, version):
    (path := tmp_path / "ledger").write_text(f'{{"format": {version}, "uploads": 1, "cost": 0.25}}')
    ledger_at(path).spend_steps(DPSGDSteps(0.1, 50), 2)
    independent = PRVAccountant()
    independent.history = [(2, 0.1, 50), (2, 1 - 1e-9, 1)]  # A cost of 1/4 is noise of 2.
    # Opacus adds its allowance of error to its estimate.
    estimate = independent.get_epsilon(DELTA, eps_error=0.005) - 0.005
    assert json.loads(path.read_text())["total_epsilon"] == pytest.approx(estimate, abs=0.01)


def test_replacing_a_record_doubles_the_sensitivity_of_steps_and_not_of_uploads(tmp_path):
    ledger = ledger_at(tmp_path / "ledger")
    ledger.spend_steps(FULL_BATCH, 4)
    ledger.spend_upload(6)
    this_run, all_runs, whole_site = ledger.spending(DELTA)
    assert this_run.replacement_epsilon == pytest.approx(gaussian_epsilon(2 / 4))
    assert all_runs.epsilon == pytest.approx(gaussian_epsilon(math.hypot(1 / 4, 2 / 6)))
    assert all_runs.replacement_epsilon == pytest.approx(gaussian_epsilon(math.hypot(2 / 4, 2 / 6)))
    assert whole_site.epsilon == pytest.approx(gaussian_epsilon(2 / 6))
    assert "for adding or removing one record, and at most 1.994 for replacing one" in str(this_run)


def test_the_epsilon_for_replacing_a_sampled_record_matches_a_numerical_integral():
    rate, noise = 0.3, 1.0
    epsilon = Accountant(DELTA).epsilon(with_replacement([NoisySums(rate, noise, 1)]))
    # The two records have opposite gradients, and each is in the batch with the chance `rate`.
    x = np.linspace(-12, 12, 200_001)
    absent = (1 - rate) * stats.norm.pdf(x, 0, noise)
    first, second = (absent + rate * stats.norm.pdf(x, mean, noise) for mean in (1, -1))
    delta = np.maximum(first - math.exp(epsilon) * second, 0).sum() * (x[1] - x[0])
    assert delta == pytest.approx(DELTA, rel=0.01)


def test_steps_on_groups_count_as_a_replacement_once_the_units_differ(tmp_path):
    by_group = ledger_at(tmp_path / "ledger", run="a", group="patient")
    by_group.spend_steps(FULL_BATCH, 4)
    total = by_group.spending(DELTA)[1]
    assert (total.unit, total.epsilon) == ("group", pytest.approx(gaussian_epsilon(1 / 4)))

    ledger_at(tmp_path / "ledger", run="b").spend_steps(FULL_BATCH, 4)
    this_run, total = by_group.spending(DELTA)
    assert (this_run.unit, total.unit) == ("group", "record")
    assert total.epsilon == pytest.approx(gaussian_epsilon(math.hypot(2 / 4, 1 / 4)))


@pytest.mark.parametrize("link", ["symbolic", "hard", "folder"])
def test_clients_that_name_one_ledger_through_a_link_lose_none_of_each_others_spending(
    tmp_path, link
):
    (real := tmp_path / "real/ledger").parent.mkdir()
    real.write_text(json.dumps({"format": 1, "uploads": 1, "cost": 1.0}, indent=200))
    other = tmp_path / "other/ledger"
    if link == "folder":
        other.parent.symlink_to(real.parent)
    else:
        other.parent.mkdir()
        (other.symlink_to if link == "symbolic" else other.hardlink_to)(real)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda path: ledger_at(path).spend_upload(4), [real, other] * 15))
    stored = json.loads(real.read_text())
    assert other.samefile(real) and (stored["uploads"], stored["cost"]) == (31, 1 + 30 / 4)


def test_a_link_into_a_missing_folder_starts_no_new_count(tmp_path):
    (link := tmp_path / "ledger").symlink_to(tmp_path / "unmounted/ledger")
    with pytest.raises(InputError, match="Cannot keep the privacy ledger"):
        ledger_at(link).spend_upload(4)
    assert not (tmp_path / "unmounted").exists()


@pytest.mark.parametrize(
    ("settings", "keeps_ledger"),
    [
        ({"dp": "local"}, True),
        ({"dp": "local", "secure_aggregation": True}, True),
        ({"dp": "record"}, True),
        ({"dp": "local", "dp_seeded": True}, False),
        ({"dp": "local", "dataset": "digits"}, False),
        ({"dp": "central"}, False),
    ],
)
def test_a_client_without_terms_keeps_a_ledger_if_it_noises_private_data(settings, keeps_ledger):
    welcome = Welcome(settings=json.dumps({"dataset": "private"} | settings))
    assert (open_ledger(welcome, None, PrivacyTerms()) is not None) == keeps_ledger


def test_uploads_are_counted_without_the_dp_extra_unless_there_is_a_budget(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    ledger = ledger_at(path := tmp_path / "ledger")
    ledger.spend_upload(4)
    assert json.loads(path.read_text())["cost"] == 0.25 and ledger.spending(DELTA) == []
    with pytest.raises(InputError, match="needs its extra"):
        ledger_at(path, budget=9).spend_upload(4)


def test_epsilon_3_at_200_rows_is_5_85_for_replacing_one_as_the_manual_says(tmp_path):
    ledger = ledger_at(tmp_path / "ledger")
    ledger.spend_steps(DPSGDSteps(16 / 200, 20 * 13), 2.0067)  # 20 rounds at a table's defaults
    spent = ledger.spending(DELTA)[0]
    assert (spent.epsilon, spent.replacement_epsilon) == pytest.approx((3, 5.85), abs=0.005)
