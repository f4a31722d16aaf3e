"""A Shard orders its rows, and its fetch function makes the batches."""

import numpy as np
import torch

from fedloom.common.data.shard import Batch, Shard

CPU = torch.device("cpu")


def fetch_numbers(rows, size, device, rng):
    for batch in torch.from_numpy(rows).split(size):
        yield Batch((batch,), len(batch))


def numbers(batches):
    return [batch.content[0].tolist() for batch in batches]


def test_only_training_shuffles_and_evens_out_the_batches():
    shard = Shard(np.arange(10, 15), fetch_numbers, even_batches=True)
    assert numbers(shard.batches(4, CPU)) == [[10, 11, 12, 13], [14]]
    order = (10 + np.random.RandomState(0).permutation(5)).tolist()
    assert numbers(shard.batches(4, CPU, np.random.RandomState(0))) == [order[:3], order[3:]]


def test_a_subset_counts_positions_in_the_shard():
    shard = Shard(np.arange(10, 15), fetch_numbers)
    assert numbers(shard.subset(np.array([4, 0])).batches(8, CPU)) == [[14, 10]]
    assert len(shard) == 5


def test_a_transform_changes_the_batches_but_not_what_identifies_the_data():
    shard = Shard(np.arange(3), fetch_numbers)
    negated = shard.with_transform(
        lambda batch: Batch((-batch.content[0],), batch.size), logit_offsets=None
    )
    assert numbers(negated.batches(8, CPU)) == [[0, -1, -2]]
    assert numbers(shard.batches(8, CPU)) == [[0, 1, 2]]
    assert negated.identifying_bytes() == shard.identifying_bytes() == np.arange(3).tobytes()


def test_a_shard_with_no_rows_has_no_batches():
    assert not Shard() and not list(Shard().batches(8, CPU))
