"""Tests of the split of a client's rows into training, validation and the holdout."""

from types import SimpleNamespace

import numpy as np
import pytest

from fedloom.common.data.holdout import hash_contents, split_rows, training_sizes
from fedloom.common.data.partition import Partition
from fedloom.common.settings import Experiment

ROWS = np.arange(6000)
# Three rows in a row have the same key, as those of one patient do.
KEYED = SimpleNamespace(record_keys=hash_contents(b"%d" % (row // 3) for row in ROWS))
UNKEYED = SimpleNamespace(record_keys=None)


@pytest.mark.parametrize("records", [KEYED, UNKEYED])
@pytest.mark.parametrize("holdout", [0, 0.4])
def test_validation_takes_its_share_of_the_training_rows_and_leaves_the_holdout(records, holdout):
    without = split_rows(records, ROWS, Experiment.from_values({"holdout": holdout}))
    experiment = Experiment.from_values({"holdout": holdout, "validation": 0.25})
    training, validation, held_out = split_rows(records, ROWS, experiment)
    assert held_out.tolist() == without[2].tolist()
    assert sorted([*training, *validation]) == without[0].tolist()
    assert len(validation) / len(without[0]) == pytest.approx(0.25, abs=0.04)
    if records is KEYED:
        assert not set(training // 3) & set(validation // 3)


@pytest.mark.parametrize("records", [KEYED, UNKEYED])
def test_the_server_counts_the_training_rows_that_even_tiny_shards_keep(records):
    owner = ROWS // 4
    partition = Partition(owner, np.bincount(owner)[None])
    experiment = Experiment.from_values({"holdout": 0.4, "validation": 0.5})
    kept = [len(split_rows(records, rows, experiment)[0]) for rows in ROWS.reshape(-1, 4)]
    assert training_sizes(records, partition, experiment) == kept
    assert min(kept) > 0
