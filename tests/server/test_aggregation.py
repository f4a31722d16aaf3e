"""Aggregators: their result is the same in any order, and however the updates are grouped."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedloom.common.federation import PartialSum
from fedloom.common.settings import Experiment
from fedloom.common.updates.layout import UpdateLayout
from fedloom.server.aggregation.aggregator import Aggregator, DecodedUpdate, RoundInfo
from fedloom.server.aggregation.mean import ExactMean
from fedloom.server.aggregation.update_metrics import (
    MetricsRecordingAggregator,
    add_to_drift,
    client_drift,
)
from fedloom.server.privacy.central_dp import NoisyMean

SEEDED = Experiment.from_values({"dp": "central", "dp_noise_multiplier": 1, "dp_seeded": True})
PLAN = RoundInfo(SEEDED, UpdateLayout.of(nn.Linear(49, 1)), 1)
SAMPLES = st.lists(st.integers(1, 100_000), min_size=1, max_size=4)


def updates_of(samples, scale=1):
    generator = torch.Generator().manual_seed(sum(samples))
    deltas = (torch.randn(50, generator=generator).double() * scale for _ in samples)
    return [
        DecodedUpdate(k, n, 1 / n, d) for k, (n, d) in enumerate(zip(samples, deltas, strict=True))
    ]


def given_all(kind, updates):
    aggregator = kind(PLAN)
    for update in updates:
        aggregator.add(update)
    return aggregator


@given(SAMPLES, st.sampled_from([1e-6, 1, 1e3]))
def test_the_mean_is_float64s_within_a_millionth_in_every_order(samples, scale):
    updates = updates_of(samples, scale)
    means = [given_all(ExactMean, order).result() for order in itertools.permutations(updates)]
    assert all(torch.equal(mean, means[0]) for mean in means)
    exact = sum(update.samples * update.delta for update in updates) / sum(samples)
    assert (means[0] - exact).abs().max() < 1e-6


@pytest.mark.parametrize(
    "kind", [ExactMean, partial(MetricsRecordingAggregator, ExactMean), partial(NoisyMean, 1)]
)
@given(SAMPLES, st.integers(0, 4))
def test_partial_sums_merge_to_the_bits_of_one_sum(kind, samples, cut):
    updates = updates_of(samples)
    whole, merged = given_all(kind, updates), given_all(kind, updates[cut:])
    assert merged.is_additive
    merged.total.add(given_all(kind, updates[:cut]).total)
    assert torch.equal(merged.result(), whole.result())
    assert merged.metrics() == whole.metrics()


def test_an_aggregator_that_needs_single_updates_says_so():
    class Median(Aggregator):
        pass

    assert not Median(PLAN).is_additive and not MetricsRecordingAggregator(Median, PLAN).is_additive


def test_drift_is_the_root_mean_square_distance_between_models():
    drift = PartialSum()
    assert client_drift(drift) == 0
    for corner in (1, 1), (4, 1), (1, 5):  # a triangle with sides of 3, 4 and 5
        add_to_drift(drift, torch.tensor(corner, dtype=torch.float64), 2)
    assert client_drift(drift) == pytest.approx((50 / 3) ** 0.5)
