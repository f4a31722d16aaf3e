"""The robust rules and the colluding attacks, against hand calculations and NumPy and SciPy."""

import itertools

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
from torch import nn

from fedloom.common.combination_checks import check_settings
from fedloom.common.errors import InputError
from fedloom.common.settings import SERVER_GROUPS, SIMULATION_GROUPS, Experiment, config
from fedloom.common.settings.group import setting_names
from fedloom.common.settings.methods import ROBUST_AGGREGATORS
from fedloom.common.strategies.fedavg import FedAvg
from fedloom.common.updates.layout import UpdateLayout
from fedloom.server.aggregation.aggregator import DecodedUpdate, RoundInfo
from fedloom.server.setup import choose_aggregator

ROWS = np.random.RandomState(0).randn(9, 6).astype(np.float32).astype(float)
ROWS[:2] *= 50


def check(groups, flags):
    check_settings(config.gather(groups, flags, None), setting_names(groups))


def given(rows, model=None, order=None, samples=lambda shard: 1, **settings):
    experiment = Experiment.from_values(settings)
    layout = UpdateLayout.of(model or nn.Linear(len(rows[0]), 1, bias=False))
    aggregator = choose_aggregator(experiment, FedAvg())(RoundInfo(experiment, layout, 1))
    for shard in order or range(len(rows)):
        delta = torch.tensor(rows[shard], dtype=torch.float64)
        aggregator.add(DecodedUpdate(int(shard), samples(shard), None, delta))
    return aggregator


def result(rows, **settings):
    return given(rows, **settings).result().numpy()


def krum(rows, f):
    def score(row):
        return sum(sorted(((row - other) ** 2).sum() for other in rows)[1 : len(rows) - f - 1])

    return min(rows, key=score)


def geometric_median(rows):
    def total(z):
        return np.linalg.norm(rows - z, axis=1).sum()

    return scipy.optimize.minimize(total, np.median(rows, 0), method="BFGS", tol=1e-12).x


INDEPENDENT = {
    "median": lambda rows: np.median(rows, 0),
    "trimmed-mean": lambda rows: scipy.stats.trim_mean(rows, 2.01 / len(rows)),
    "krum": lambda rows: krum(rows, 2),
    "geometric-median": geometric_median,
}


@pytest.mark.parametrize("rule", ROBUST_AGGREGATORS)
@pytest.mark.parametrize("rows", [ROWS, ROWS[:8]])
def test_each_rule_is_the_independent_one(rule, rows):
    assert result(rows, aggregator=rule) == pytest.approx(INDEPENDENT[rule](rows), abs=1e-4)


@pytest.mark.parametrize("rule", ROBUST_AGGREGATORS)
def test_mixing_puts_the_mean_of_its_neighbours_in_each_updates_place(rule):
    nearest = [sorted(ROWS, key=lambda other, row=row: np.linalg.norm(row - other)) for row in ROWS]
    expected = INDEPENDENT[rule](np.array(nearest)[:, :7].mean(1))
    assert result(ROWS, aggregator=rule, mixing=True) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("rule", "mixing"), [*itertools.product(ROBUST_AGGREGATORS, [False, True])]
)
def test_neither_order_nor_numbering_nor_claimed_samples_change_a_bit(rule, mixing):
    settings = {"aggregator": rule, "mixing": mixing}
    shuffled = result(
        ROWS[::-1], order=[4, 0, 8, 2, 6, 1, 3, 7, 5], samples=lambda s: 10**s, **settings
    )
    assert shuffled.tobytes() == result(ROWS, **settings).tobytes()


def test_a_bad_buffer_beside_good_parameters_is_not_taken():
    rows = np.array([[x, 0, 0.1 * x, 1, 1] for x in (1.0, 2, 2.5, 4, 9)])
    rows[1, 2:] = -1000  # Its parameters are the ones that Krum chooses.
    found = result(rows, model=nn.BatchNorm1d(1), aggregator="krum")
    assert found == pytest.approx([2, 0, 0.25, 1, 1])


@pytest.mark.parametrize(
    ("attack", "forged"), [("alie", [2 - 3 * 1, 4 - 3 * 2]), ("ipm", [-6, -12])]
)
def test_colluders_send_what_follows_from_the_honest_updates(attack, forged):
    """The honest mean is (2, 4), with deviations of 1 and 2."""
    found = result([[9.0, 9], [7, 7], [1, 2], [3, 6]], attack=attack, attackers=2, attack_scale=3)
    assert found == pytest.approx((np.array(forged) + np.array([2, 4])) / 2)


def test_the_distances_are_in_units_of_the_usual_one():
    """The second nearest of the others lies 2, 1, 1, 2 and 98 away."""
    figures = given([[0.0], [1], [2], [3], [100]], aggregator="median").metrics()
    assert figures["event_fields"]["distances"] == [[0, 1], [1, 0.5], [2, 0.5], [3, 1], [4, 49]]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"aggregator": "median", "secure_aggregation": True}, "only a sum"),
        ({"aggregator": "median", "dp": "central", "dp_epsilon": 1}, "only a sum"),
        ({"aggregator": "krum", "tolerate": 4}, "needs 11 updates"),
        ({"aggregator": "median", "buffer": 2}, "needs 3 updates"),
        ({"aggregator": "krum", "strategy": "scaffold"}, "only for the mean"),
        ({"mixing": True}, "no effect with aggregator mean"),
        ({"attack": "noise", "attackers": 10}, "no honest one"),
        ({"attack": "ipm", "secure_aggregation": True}, "only a sum"),
        ({"attack": "label-flip", "attack_scale": 2}, "no effect"),
        ({"personal": "fc2", "strategy": "ditto"}, "personal already"),
        ({"personal": "fc2", "compare_alone": False}, "beside training alone"),
        ({"personal": "fc2", "dp": "central", "dp_epsilon": 1}, "who took part"),
        ({"buffer": 11}, "must lie between"),
        ({"buffer": 3, "secure_aggregation": True}, "begin a round together"),
        ({"buffer": 3, "dp": "local", "dp_epsilon": 1}, "whole rounds"),
        ({"buffer": 3, "strategy": "feddyn"}, "of one model"),
        ({"buffer": 3, "select": "loss"}, "there is none"),
        ({"select": "loss", "secure_aggregation": True}, "withhold"),
        ({"centralised": True, "attack": "noise"}, "no clients"),
    ],
)
def test_what_cannot_combine_is_refused_with_its_reason(flags, reason):
    with pytest.raises(InputError, match=reason):
        check(SIMULATION_GROUPS, flags)


@pytest.mark.parametrize("flags", [{"attack": "alie"}, {"speed_spread": 1}])
def test_what_only_a_simulation_can_do_is_refused_on_a_server(flags):
    check(SIMULATION_GROUPS, flags)
    with pytest.raises(InputError, match="real client"):
        check(SERVER_GROUPS, flags)
