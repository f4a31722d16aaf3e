"""A clip that finds a quantile of the updates' norms."""

import math

import pytest
import torch
from torch import nn

from fedloom.common.settings import Experiment
from fedloom.common.updates.layout import UpdateLayout
from fedloom.server.aggregation.aggregator import DecodedUpdate, RoundInfo
from fedloom.server.privacy.central_dp import AdaptiveClipMean
from fedloom.server.storage.checkpoint import WriteAheadNotes
from support import own

NORMS = torch.linspace(0.1, 0.5, 100).tolist()


def one_round(journal, number, size=2, multiplier=1, **settings):
    values = {"dp": "central", "dp_seeded": True, "clients": 100, "fraction": 1}
    experiment = Experiment.from_values(values | {"dp_clip_quantile": 0.5} | settings)
    plan = RoundInfo(experiment, UpdateLayout.of(nn.Linear(size, 1, bias=False)), number)
    mean = AdaptiveClipMean(multiplier, journal, plan)
    for shard, norm in enumerate(NORMS):
        mean.add(DecodedUpdate(shard, 1, None, norm * torch.eye(1, size).double()[0]))
    return mean.clip, mean.result()


@pytest.mark.parametrize(("quantile", "norm"), [(0.5, 0.3), (0.25, 0.2)])
@pytest.mark.parametrize("start", [0.003, 30])
def test_the_clip_finds_its_quantile_and_a_high_one_does_no_harm(start, quantile, norm):
    journal = WriteAheadNotes({}, None)
    rounds = [one_round(journal, n, dp_clip=start, dp_clip_quantile=quantile) for n in range(25)]
    assert rounds[0][0] == start and rounds[-1][0] == pytest.approx(norm, rel=0.12)
    assert all(not mean.any() for clip, mean in rounds if clip > 1)
    assert rounds[-1][1][0].item() == pytest.approx(
        sum(min(n, norm) for n in NORMS) / 100, rel=0.15
    )


def test_the_count_and_the_sum_together_have_the_runs_multiplier():
    """With z = 5 the count has a deviation of 5, and 1/25 = 1/z_sum^2 + 1/10^2."""
    settled = {"clip_search": [0.3, 0.2, 0]}
    _, mean = one_round(WriteAheadNotes(settled, None), 1, size=40_000, multiplier=5)
    assert mean[1:].std().item() == pytest.approx(0.03**-0.5 * 0.3 / 100, rel=0.015)

    def excess(number):
        one_round(journal := WriteAheadNotes(settled, None), number, multiplier=5)
        return math.log(0.3 / journal.notes["clip_search"].clip) / 0.2

    assert torch.tensor([excess(n) for n in range(150)]).std() == pytest.approx(5 / 100, rel=0.15)


def test_the_search_goes_on_through_a_resume(tmp_path):
    settings = {"dp": "central", "dp_noise_multiplier": 0.1, "dp_seeded": True, "dp_clip": 1e-3}
    settings |= {"dp_clip_quantile": 0.5, "strategy": "fedavgm"}
    whole = own.simulate(**settings, rounds=5)
    own.simulate(**settings, rounds=2, out=tmp_path / "run")
    resumed = own.simulate(**settings, rounds=5, out=tmp_path / "run")
    assert own.bits(resumed) == own.bits(whole)
    clips = [row["dp_clip"] for row in resumed.history[1:]]
    assert clips[0] == 1e-3 and clips[-1] > 1e-2
