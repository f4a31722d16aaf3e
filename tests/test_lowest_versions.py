"""Runs and tests on the oldest versions of the light dependencies that pyproject.toml allows."""

import os
import sys

import pytest
from packaging.version import Version

from support import ROOT, hashes, lacking

pytestmark = pytest.mark.slow

PYTHON = ROOT / "build/lowest/bin/python"
VERSIONS = "import importlib.metadata as m, sys; print(*map(m.version, sys.argv[1:]))"
TABLE_TESTS = (
    "tests/common/test_table_reading.py",
    "tests/common/test_column_kinds.py",
    "tests/cli/test_column_settings_commands.py",
    "tests/cli/test_table_models.py",
)


@pytest.fixture(autouse=True)
def has_lowest_versions(fedloom):
    if not (ROOT / "build/lowest/installed").exists():
        lacking("the lowest versions are not installed: run `make build/lowest/installed`")
    pins = fedloom.execute(sys.executable, ROOT / "scripts/lowest_versions.py").wait().split()
    names, floors = zip(*(pin.split("==") for pin in pins), strict=True)
    assert {"grpcio", "pyarrow", "python-calamine"} <= set(names)
    installed = fedloom.execute(PYTHON, "-c", VERSIONS, *names).wait().split()
    assert list(map(Version, installed)) == list(map(Version, floors))


def test_tables_are_read_written_and_exported_on_the_lowest_versions(fedloom):
    # The borrowed packages' plugins may need newer versions.
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    pytest_command = [
        PYTHON,
        "-m",
        "pytest",
        "-q",
        "-p",
        "pytest_timeout",
        "-p",
        "no:cacheprovider",
    ]
    tests = fedloom.execute(
        *pytest_command, "-m", "not slow", *TABLE_TESTS, env=environment, cwd=ROOT
    )
    assert " passed" in tests.wait()


def test_a_round_on_the_lowest_versions_gives_the_bits_of_the_newest(fedloom, tmp_path):
    run = ["-m", "fedloom", "run", "--dataset", "digits", "--clients", "2", "--rounds", "1"]
    assert "Finished 1 round" in fedloom.execute(PYTHON, *run, "--report", "--out", "lowest").wait()
    fedloom.execute(sys.executable, *run, "--out", "newest").wait()
    assert hashes(tmp_path / "lowest") == hashes(tmp_path / "newest")
    assert (tmp_path / "lowest/report.html").exists()
