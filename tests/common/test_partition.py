import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom.common.data.partition import SCHEMES, WITHHELD, partition
from fedloom.common.errors import InputError
from fedloom.common.settings import DataSettings

LABELS = np.arange(50_000) % 10


def split(labels=LABELS, seed=42, **values):
    return partition(labels, labels.max() + 1, DataSettings(**values), seed)


def assert_sound(result, labels, clients, min_classes=2, min_samples=10):
    table = np.zeros((labels.max() + 1, clients), int)
    np.add.at(table, (labels, result.owner), 1)  # Each sample has exactly one owner.
    assert np.array_equal(table, result.counts)
    assert table.sum(0).min() >= min_samples
    assert np.count_nonzero(table, 0).min() >= min_classes


@settings(max_examples=600)
@given(
    totals=st.lists(st.integers(0, 25), min_size=1, max_size=6).filter(lambda t: t[-1]),
    scheme=st.sampled_from(list(SCHEMES)),
    alpha=st.sampled_from([5e-324, 1e-3, 0.5, 100, 1e308]),
    data=st.data(),
)
def test_any_request_up_to_the_limit_of_the_possible_is_met(totals, scheme, alpha, data):
    labels = np.repeat(np.arange(len(totals)), totals)
    clients = data.draw(st.integers(1, len(labels)))
    most_classes = sum(min(total, clients) for total in totals) // clients
    minimums = {
        "min_classes": max(1, most_classes - data.draw(st.integers(0, 2))),
        "min_samples": max(1, len(labels) // clients - data.draw(st.integers(0, 2))),
    }
    shape = {"slices_per_client": 1, "noniid_ratio": data.draw(st.sampled_from([1, 1, 0.5, 0]))}
    result = split(labels, clients=clients, partition=scheme, alpha=alpha, **shape, **minimums)
    assert_sound(result, labels, clients, **minimums)


@pytest.mark.parametrize("alpha", [1e-9, 0.01, 1e6])
def test_thousands_of_clients_at_exactly_the_minimum(alpha):
    assert_sound(split(clients=5000, alpha=alpha), LABELS, 5000)


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_a_class_is_spread_with_the_dirichlet_variance(alpha):
    shares = [split(alpha=alpha, seed=seed).counts / 5000 for seed in range(30)]
    assert np.var(shares) == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.12)


def test_iid_shards_are_equal_and_mixed():
    counts = split(partition="iid", clients=7).counts
    assert set(counts.sum(0)) == {7142, 7143}
    assert np.abs(counts - 714).max() < 100


def test_the_split_is_the_same_on_every_host_and_in_every_release():
    assert split().fingerprint("data") == "6bed42b9228d68ae"
    assert split(partition="iid").fingerprint("data") == "1d5124e3d45fbf39"


def test_the_fingerprint_follows_data_and_split():
    assert (
        len({split().fingerprint("a"), split().fingerprint("b"), split(seed=1).fingerprint("a")})
        == 3
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"clients": 5001}, "5,001 clients with min_samples 10 need 50,010 .* has 50,000"),
        ({"min_classes": 11}, "min_classes is 11, but .* 10 classes give 10 clients at most 10"),
        ({"clients": 30_000, "min_samples": 1}, "30,000 clients at most 1 each"),
    ],
)
def test_an_impossible_request_is_refused_with_the_numbers(values, message):
    with pytest.raises(InputError, match=message):
        split(**values)


def test_sorted_deals_whole_slices_of_one_label():
    counts = split(partition="sorted", slices_per_client=3, min_classes=1).counts
    # Three slices of 1,666 or 1,667 each.
    assert set(counts.sum(0)) <= set(range(4998, 5002)) and np.count_nonzero(counts, 0).max() <= 3
    assert set(np.unique(np.rint(counts * 3 / 5000) * 5000 / 3 - counts).round()) <= {-1, 0, 1}


def test_noniid_ratio_skews_that_share_of_the_shards_and_leaves_the_rest_iid():
    counts = split(partition="sorted", slices_per_client=1, noniid_ratio=0.5).counts
    assert np.count_nonzero(counts, 0).tolist() == [2] * 5 + [10] * 5
    assert np.abs(counts[:, 5:] - 500).max() < 80 and set(counts.sum(0)) == {5000}


def test_the_balanced_dirichlet_gives_no_more_to_a_shard_that_has_the_mean_size():
    for scheme, overfilled in ("balanced-dirichlet", False), ("dirichlet", True):
        counts = split(partition=scheme).counts
        already_full = counts.cumsum(0)[:-1] >= 5000
        assert already_full.any() and counts[1:][already_full].any() == overfilled


def test_withheld_samples_belong_to_no_shard():
    result = split(recalibration_samples=1000)
    assert len(result.rows(WITHHELD)) == 1000 and result.counts.sum() == 49_000
    assert np.bincount(LABELS[result.rows(WITHHELD)]).min() > 70
