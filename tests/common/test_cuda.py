"""Tests of training on a CUDA device. They are skipped on a machine that has none."""

import pytest
import safetensors.torch
import torch

from support import hashes

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no CUDA device")
SMALL = "--dataset digits --clients 3 --rounds 2 --fraction 1"


@pytest.mark.parametrize(
    "settings",
    ["--strategy scaffold --augment --grad-clip 1", "--model resnet18 --recalibration-samples 50"],
)
def test_run_and_simulate_give_the_same_bits(fedloom, tmp_path, settings):
    commands = "run", "simulate"
    for process in [
        fedloom.start(f"{c} {SMALL} {settings} --device auto --out {c}") for c in commands
    ]:
        assert "on cuda" in process.wait()
    assert hashes(tmp_path / "run") == hashes(tmp_path / "simulate")


def test_the_result_is_close_to_the_cpus(fedloom, tmp_path):
    devices = "cuda", "cpu"
    for process in [fedloom.start(f"simulate {SMALL} --device {d} --out {d}") for d in devices]:
        process.wait()
    models = (safetensors.torch.load_file(tmp_path / d / "model.safetensors") for d in devices)
    torch.testing.assert_close(*models, atol=1e-3, rtol=0)
