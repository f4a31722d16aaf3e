"""Boosted trees over real masked sites, and on the Adult census table."""

import re
import runpy

import pytest

from support import ROOT, free_port, hashes, metrics, wait_until
from support.browser import open_page
from support.tables import clinics, simulate

pytestmark = pytest.mark.slow


def test_masked_sites_reach_the_trees_of_a_simulation_through_kills(fedloom, tmp_path):
    clinics(tmp_path / "clinics", (200, 150, 100))
    simulate(tmp_path / "clinics", tmp_path / "simulated", model="trees", rounds=15, patience=15)
    port = free_port()
    serve = f"server --port {port} --clients 3 --target ill --model trees --rounds 15 --patience 15"
    serve += " --out served --linger 0"

    def client(name):
        return fedloom.site(port, f"clinics/{name}.csv")

    def kill_after_round(number, process):
        wait_until(lambda: len(metrics(tmp_path / "served")) > number)
        process.kill()
        assert len(metrics(tmp_path / "served")) <= 15

    server, a, b, c = fedloom.start(serve), client("a"), client("b"), client("c")
    kill_after_round(2, a)
    a = client("a")
    kill_after_round(7, server)
    server = fedloom.start(serve)
    for process in server, a, b, c:
        process.wait()

    assert hashes(tmp_path / "served") == hashes(tmp_path / "simulated")
    assert "sums are masked" in server.output
    assert "histograms" in (tmp_path / "kept-a/privacy.txt").read_text()
    for folder in "served", "kept-a":
        fedloom.start(f"predict {folder} clinics/b.csv --out {folder}.csv").wait()
    assert (tmp_path / "served.csv").read_bytes() == (tmp_path / "kept-a.csv").read_bytes()
    assert "AUC" in fedloom.start("evaluate kept-a --test-data clinics/c.csv").wait().upper()


@pytest.mark.filterwarnings("ignore::UserWarning")  # The sites differ on purpose.
def test_four_unlike_sites_of_adult_come_close_to_scikit_learn(real_data, tmp_path):
    benchmark = runpy.run_path(ROOT / "benchmarks/trees.py")
    benchmark["write_adult"](real_data / "adult", tmp_path)
    pooled_auc, *_ = benchmark["pooled"](tmp_path)
    settings = {"target": "y", "model": "trees", "test_data": tmp_path / "test.csv", "rounds": None}
    result = simulate(tmp_path / "sites", tmp_path / "run", **settings)
    assert result.history[-1]["test_auc"] > max(0.925, pooled_auc - 0.002)


def test_the_dashboard_shows_the_trees(fedloom, tmp_path):
    clinics(tmp_path / "clinics", (200,))
    port = free_port()
    settings = "--clients 1 --target ill --model trees --rounds 3 --depth 1 --linger 600"
    server = fedloom.start(f"server --port {port} --dashboard-port {free_port()} {settings}")
    fedloom.start(f"client 127.0.0.1:{port} --local-data clinics/a.csv").wait()
    with open_page() as (page, expect):
        page.goto(server.expect(r"Dashboard: (\S+)")[1])
        expect(page.locator("#tables")).to_contain_text(re.compile(r"Boosted trees.*in round36"))
