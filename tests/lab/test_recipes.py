"""The two recipes that guarantee nothing do what their descriptions say."""

import sys

import pytest
import safetensors.torch

from support import EXAMPLES

# With so small a rate, all that changes the weights is the recipe.
ONE_ROUND = "dataset=digits clients=4 partition=iid fraction=1 rounds=1 lr=1e-12 workers=1"


def before_and_after(fedloom, tmp_path, script, *more):
    settings = *ONE_ROUND.split(), "keep_every=1", "out=run", "report=0", *more
    output = fedloom.execute(sys.executable, EXAMPLES / script, *settings).wait()
    assert "guarantees nothing" in output
    kept = sorted(tmp_path.glob("run/models/round-*"))
    return [safetensors.torch.load_file(path)["fc1.weight"] for path in kept]


@pytest.mark.slow
def test_clipped_weights_shrinks_each_tensor_and_adds_fixed_noise(fedloom, tmp_path):
    before, after = before_and_after(fedloom, tmp_path, "clipped_weights.py", "deviation=0.002")
    assert before.norm() > 2
    assert (after - before / before.norm()).std() == pytest.approx(0.002, rel=0.03)


@pytest.mark.slow
def test_scaled_noise_follows_each_tensors_spread(fedloom, tmp_path):
    before, after = before_and_after(fedloom, tmp_path, "scaled_noise.py")
    # sqrt(2 ln 125,000) / 10 is 0.4845, and the mean of four clients halves it.
    assert (after - before).std() / before.std() == pytest.approx(0.4845 / 2, rel=0.03)
