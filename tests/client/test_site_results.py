"""A real site keeps its model and its scores through kills, reruns and a missed end."""

import shutil

import pytest

from fedloom.client.result_folder import ResultFolder
from fedloom.common.errors import InputError
from support import ROOT, free_port, metrics
from support.tables import clinics, rows_of


class Sites:
    def __init__(self, fedloom, folder):
        self.fedloom, self.port = fedloom, free_port()
        clinics(folder / "data", (90, 1500))

    def server(self, flags):
        return self.fedloom.start(
            f"server --port {self.port} --target ill --solver sgd --out run {flags}"
        )

    def site(self, name, flags=""):
        own = f"--local-data data/{name}.csv --name {name} --out {name} --state-dir state"
        return self.fedloom.start(f"client 127.0.0.1:{self.port} {own} {flags}")


@pytest.fixture
def sites(fedloom, tmp_path):
    return Sites(fedloom, tmp_path)


def contents(folder):
    found = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def test_two_clients_cannot_share_a_result_folder_at_once(tmp_path):
    first = ResultFolder(tmp_path, [], print)
    with pytest.raises(InputError, match="Another client is using"):
        ResultFolder(tmp_path, [], print)
    first.close()
    ResultFolder(tmp_path, [], print).close()


def test_results_never_take_the_place_of_the_sites_own_table(tmp_path):
    (table := tmp_path / "sites.csv").write_text("age,ill")
    with pytest.raises(InputError, match="which this client reads"):
        ResultFolder(tmp_path, [table], print)


def test_other_results_of_the_same_run_move_aside_and_equal_ones_do_not(tmp_path):
    folder = ResultFolder(tmp_path, [], print)
    for _ in range(2):
        folder.write_results("run", {"model.safetensors": b"a", "sites.csv": b"row"}, "of a")
    folder.write_results("run", {"model.safetensors": b"b"}, "of b")
    assert contents(tmp_path) == {
        "model.safetensors": b"b",
        "privacy.txt": b"of b",
        "earlier-1/model.safetensors": b"a",
        "earlier-1/privacy.txt": b"of a",
        "earlier-1/sites.csv": b"row",
    }


def test_the_results_of_a_release_move_aside_whole(tmp_path):
    out = shutil.copytree(ROOT / "tests/stored/site-results", tmp_path / "out")
    before = contents(out)
    ResultFolder(out, [], print).write_results("run", {"model.safetensors": b"new"}, "")
    assert contents(out / "earlier-1") == before and not (out / "sites.csv").exists()


@pytest.mark.slow
def test_a_site_that_is_killed_as_it_compares_keeps_its_row_and_its_history(sites, tmp_path):
    sites.server("--clients 2 --rounds 4 --compare-alone --strategy ditto --linger 300")
    a, b = sites.site("a"), sites.site("b")
    b.expect("Training a model on this site's data alone")
    b.kill()
    sites.site("b").wait(), a.wait()
    assert {row["site"] for row in rows_of(tmp_path / "run/sites.csv")} == {"a", "b"}
    assert len(rows_of(tmp_path / "b/sites.csv")) == 1
    assert [row["round"] for row in metrics(tmp_path / "b")][-4:] == ["1", "2", "3", "4"]

    before = contents(tmp_path / "b")
    sites.site("b").wait()
    assert contents(tmp_path / "b") == before
    for state in tmp_path.glob("state/clients-*/*/*.safetensors"):
        state.unlink()
    assert "is left as it is" in sites.site("b").wait()
    assert contents(tmp_path / "b") == before


@pytest.mark.slow
@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_site_that_misses_the_end_keeps_the_last_model_that_it_saw(sites, tmp_path, is_restarted):
    server = sites.server("--clients 1 --rounds 3 --round-pause 600")
    server.expect("Waiting for clients")
    site = sites.site("a", "--reconnect-timeout 2")
    server.expect("Round 1/")
    if is_restarted:
        site.kill()
    server.kill()
    if is_restarted:
        site = sites.site("a", "--reconnect-timeout 1")
    assert "Using the model of round 1" in site.wait(1)
    saved = tmp_path / "a/model.safetensors", tmp_path / "run/model.safetensors"
    assert saved[0].read_bytes() == saved[1].read_bytes()


@pytest.mark.slow
def test_a_site_whose_budget_is_spent_keeps_its_trained_model(sites, tmp_path):
    flags = "--clients 1 --rounds 2 --test-data data/b.csv --dp record --dp-epsilon 3 --linger 0"
    terms = "--require dp --dp-budget 3 --dp-ledger ledger.json"
    server = sites.server(flags)
    sites.site("a", terms).wait(), server.wait()
    before = contents(tmp_path / "a")
    sites.server(f"{flags} --out second")
    assert "has seen no trained one" in sites.site("a", terms).wait()
    assert before.items() <= contents(tmp_path / "a").items()
