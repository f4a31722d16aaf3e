"""A run on the oldest gRPC and protobuf that pyproject.toml allows."""

import re
import sys

import pytest

from support import ROOT, hashes, lacking

PYTHON = ROOT / "build/lowest/bin/python"
VERSIONS = (
    "import grpc, google.protobuf, importlib.metadata as m; "
    "print(grpc.__version__, m.version('grpcio-health-checking'), google.protobuf.__version__)"
)


@pytest.mark.slow
def test_a_round_on_the_lowest_versions_gives_the_bits_of_the_newest(fedloom, tmp_path):
    if not (ROOT / "build/lowest/installed").exists():
        lacking("the lowest versions are not installed: run `make build/lowest/installed`")
    project = (ROOT / "pyproject.toml").read_text("utf-8")
    names = "grpcio", "grpcio-health-checking", "protobuf"
    floors = [re.search(f'"{name}>=(.+)"', project)[1] for name in names]
    assert fedloom.execute(PYTHON, "-c", VERSIONS).wait().split() == floors

    run = ["-m", "fedloom", "run", "--dataset", "digits", "--clients", "2", "--rounds", "1"]
    assert "Finished 1 round" in fedloom.execute(PYTHON, *run, "--out", "lowest").wait()
    fedloom.execute(sys.executable, *run, "--out", "newest").wait()
    assert hashes(tmp_path / "lowest") == hashes(tmp_path / "newest")
