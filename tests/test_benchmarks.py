"""The benchmarks still run. No test judges a time."""

import json
import re
import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


@pytest.mark.slow
def test_the_comparison_runs_and_goes_on_where_it_was(fedloom, tmp_path):
    done = {"key": [0, "cifar", "run", False], "seconds": [123.0], "accuracy": [], "memory": []}
    (results := tmp_path / "results").write_text(
        json.dumps(done | {"launch": [], "training": []}) + "\n"
    )
    options = ["--tiny", "--repeats", 1, "--results", results, "cifar", "empty", "recipe"]
    output = fedloom.execute(sys.executable, ROOT / "benchmarks/compare.py", *options).wait()
    assert "| fedloom run | 123 | 1.00, " in output and "| fedloom simulate | " in output
    trials = [json.loads(line) for line in results.read_text().splitlines()]
    assert [len(trial["seconds"]) for trial in trials if "seconds" in trial] == [1, 2, 1, 1, 2, 2]
    assert "Seed 42: " in output


@pytest.mark.slow
def test_small_clients_are_timed_beside_plain_loops(fedloom):
    options = ["--tiny", "--repeats", 1, "--models", "linear"]
    output = fedloom.execute(sys.executable, ROOT / "benchmarks/small_clients.py", *options).wait()
    assert "| batched loop | " in output and "| fedloom's clients | " in output


@pytest.mark.slow
def test_many_connections_are_timed(fedloom):
    output = fedloom.execute(sys.executable, ROOT / "benchmarks/connections.py", 20).wait()
    assert "20 clients: " in output


@pytest.mark.slow
def test_natural_clients_are_timed_beside_a_plain_reader(fedloom):
    script = ROOT / "benchmarks/natural_clients.py"
    output = fedloom.execute(sys.executable, script, "--writers", 3).wait()
    assert "folders, 3 writers" in output and "parquet, 3 writers" in output


@pytest.mark.slow
def test_a_long_history_is_timed(fedloom):
    output = fedloom.execute(sys.executable, ROOT / "benchmarks/history.py", 50).wait()
    assert "After 50 rounds: " in output


@pytest.mark.slow
def test_our_balanced_dirichlet_is_as_skewed_as_niid_benchs(fedloom):
    output = fedloom.execute(sys.executable, ROOT / "benchmarks/niid_shards.py").wait()
    theirs, ours = map(float, re.findall(r"([\d.]+) bits on average", output))
    assert ours == pytest.approx(theirs, abs=0.03)  # three standard errors of the difference
