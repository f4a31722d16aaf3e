"""The job in docs/architecture.md takes one new file and one line, and then works everywhere."""

import re
import statistics

import pytest

from support import ROOT, events, free_port
from support.tables import patients, save

SITES = {"a": patients(90, 0), "b": patients(60, 1), "c": patients(50, 2)}
SITES["b"]["age"][:7] = [""] * 7
MEAN_AGE = statistics.fmean(age for site in SITES.values() for age in site["age"] if age != "")
FLAGS = "--target ill --solver sgd --rounds 1 --holdout 0 --validation 0 --out run"


@pytest.fixture
def start(fedloom, tmp_path):
    """Return a function that starts a command of a copy of fedloom with the page's job added."""
    package, start = fedloom.copy_package()
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    section = page.partition("### A job\n")[2].partition("\n### ")[0]
    line, code = re.findall(r"```python\n(.*?)```", section, re.S)
    (package / code.split()[1]).write_text(code, "utf-8")
    setup, last = package / "server/setup.py", "        return tuple(jobs)\n"
    setup.write_text(setup.read_text("utf-8").replace(last, f"        {line}{last}"), "utf-8")
    for name, columns in SITES.items():
        # With age last, the job must find its place among the model's inputs.
        save(tmp_path / f"sites/{name}.csv", dict(reversed(columns.items())))
    return start


def reported_means(tmp_path):
    return [event["mean"] for event in events(tmp_path / "run", "column_mean")]


@pytest.mark.parametrize("privacy", ["", "--secure-aggregation"], ids=["plain", "masked"])
def test_a_new_job_runs_once_in_a_simulation(start, tmp_path, privacy):
    command = f"simulate --dataset sites {FLAGS} {privacy}"
    assert f"The mean of age is {MEAN_AGE:.2f}." in start(command).wait()
    if not privacy:
        assert "already finished" in start(command).wait()
    assert reported_means(tmp_path) == [pytest.approx(MEAN_AGE, abs=1e-4)]


@pytest.mark.parametrize(
    "privacy, terms",
    [
        pytest.param("", "", marks=pytest.mark.slow, id="plain"),
        # With these terms, a site leaves if it is asked for a sum without masks.
        pytest.param("--secure-aggregation", "--require secure-aggregation", id="masked"),
    ],
)
def test_a_new_job_sums_private_tables_over_grpc(start, tmp_path, privacy, terms):
    port = free_port()
    server = start(f"server --clients 3 --port {port} {FLAGS} {privacy}")
    clients = [
        start(f"client 127.0.0.1:{port} --local-data sites/{name}.csv {terms}") for name in SITES
    ]
    for process in server, *clients:
        process.wait()
    assert reported_means(tmp_path) == [pytest.approx(MEAN_AGE, abs=1e-4)]
