"""Sampling by lot: the released draws, and a crowd's on a table."""

from collections import Counter

import numpy as np
import pytest

import fedloom
from fedloom.common import seeds
from fedloom.common.settings import Experiment
from fedloom.server.coordination.sampling import choose_scorers, sample
from fedloom.server.storage.checkpoint import load_checkpoint

MANY = {"clients": 20_000, "clients_per_round": 100}
CROWD = Experiment.from_values(MANY | {"dataset": "rows.csv", "target": "y"})


def test_images_are_sampled_by_hash_at_any_size_and_all_score():
    ranked = sorted(range(20_000), key=lambda shard: seeds.derive(42, "sample", 3, shard))
    assert sample(range(20_000), 3, images := Experiment.from_values(MANY)) == sorted(ranked[:100])
    assert sample(range(20_000), 3, images, avoid=ranked[:5]) == sorted(ranked[5:105])
    assert len(choose_scorers(range(20_000), images)) == 20_000


def test_in_a_crowd_one_absence_changes_one_place_and_all_have_the_same_chance():
    chosen = sample(range(20_000), 1, CROWD)
    without = sample([shard for shard in range(20_000) if shard != chosen[7]], 1, CROWD)
    assert without == sample(range(20_000), 1, CROWD, avoid=[chosen[7]])
    assert set(chosen) - set(without) == {chosen[7]} and len(set(without)) == 100
    tenths = Counter(s // 2000 for n in range(100) for s in sample(range(20_000), n, CROWD))
    assert [tenths[tenth] for tenth in range(10)] == pytest.approx([1000] * 10, abs=120)


@pytest.mark.slow
def test_a_hundred_thousand_clients_learn_from_a_table_and_resume(tmp_path, capsys):
    inputs = np.random.RandomState(0).randn(500_000, 2)
    table = np.column_stack([inputs, inputs.sum(1) > 0])
    np.savetxt(tmp_path / "rows.csv", table, "%.3g", ",", header="a,b,y", comments="")
    settings = {"dataset": tmp_path / "rows.csv", "target": "y", "partition": "iid", "workers": 1}
    settings |= {"clients": 100_000, "clients_per_round": 100, "min_samples": 5, "lr": 1}
    for rounds in 2, 3:
        fedloom.simulate(out=tmp_path / "run", rounds=rounds, **settings)
    row = (checkpoint := load_checkpoint(tmp_path / "run")).metrics[3]
    assert (row["participants"], checkpoint.leases) == (100, {})
    # Of 1,000 clients with five rows each, those that hold out some but not all have a score.
    assert row["holdout_clients"] == pytest.approx(1000 * (1 - 0.8**5 - 0.2**5), abs=50)
    assert row["holdout_accuracy"] > 0.9
    assert capsys.readouterr().out.count("only the same 1,000 of 100,000 clients score") == 2
