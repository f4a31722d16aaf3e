"""The example that plots the differential privacy experiments."""

import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "examples" / "privacy_picture.py"


def test_a_missing_experiment_is_named_and_no_empty_plot_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), str(tmp_path)])
    with pytest.raises(SystemExit, match=r"no run in .*privacy-cifar10"):
        runpy.run_path(str(SCRIPT))
    assert not list(tmp_path.iterdir())
