"""Tests of runs on tables in which each site is a real client process."""

import pytest

from fedloom.common.tables.schema import Schema
from support import events, free_port, hashes, metrics, wait_until
from support.tables import clinics, patients, rows_of, save, simulate

pytestmark = pytest.mark.filterwarnings("ignore:nobody scores")


@pytest.fixture
def port(tmp_path):
    clinics(tmp_path / "clinics")
    return free_port()


@pytest.fixture
def client(fedloom, port):
    def start(name, more=""):
        own = f"--local-data clinics/{name}.csv --out kept-{name} --name {name} {more}"
        return fedloom.start(f"client 127.0.0.1:{port} {own}")

    return start


@pytest.mark.slow
def test_through_kills_real_sites_reach_the_bits_of_a_simulation(fedloom, tmp_path, port, client):
    expected = simulate(tmp_path / "clinics", tmp_path / "simulated", rounds=3, compare_alone=True)
    serve = (
        f"server --port {port} --clients 3 --target ill --solver sgd --rounds 3 --compare-alone "
        "--out served --linger 0 --wait-for-all --min-clients 3"
    )
    lines = (tmp_path / "clinics/c.csv").read_text().splitlines(keepends=True)
    (tmp_path / "clinics/c.csv").write_text("".join(lines[1:]))
    server, clients = fedloom.start(serve), [client("c", f"--columns {lines[0]}"), client("b")]
    server.expect("2 ready")
    server.kill()  # before there is a schema
    server, first = fedloom.start(f"{serve} --round-pause 600"), client("a")
    wait_until(lambda: len(metrics(tmp_path / "served")) == 2)
    server.kill()
    first.kill()
    for process in fedloom.start(serve), client("a"), *clients:
        process.wait()

    assert hashes(tmp_path / "served") == hashes(tmp_path / "simulated")
    assert len(events(tmp_path / "served", "schema")) == 1
    last = metrics(tmp_path / "served")[-1]
    scores = {name: value for name, value in expected.history[-1].items() if "holdout" in name}
    assert {name: float(last[name]) for name in last if "holdout" in name} == scores
    rows = sorted(rows_of(tmp_path / "served/sites.csv"), key=lambda row: row["site"])
    assert rows == rows_of(tmp_path / "simulated/sites.csv")
    for name, row in zip("abc", rows, strict=True):
        [own] = rows_of(tmp_path / f"kept-{name}/sites.csv")
        sent = {column: cell for column, cell in row.items() if cell and column != "withheld"}
        assert own.items() >= (sent | {"site": "this site"}).items()
        for file in "schema.toml", "model.safetensors":
            kept, served = (tmp_path / f / file for f in (f"kept-{name}", "simulated"))
            assert kept.read_bytes() == served.read_bytes()
    fedloom.start("predict kept-a clinics/a.csv --out answers.csv").wait()
    answers = rows_of(tmp_path / "answers.csv")
    assert len(answers) == 90 and sum(row["prediction"] == row["ill"] for row in answers) > 70


def test_masked_sums_give_the_same_schema_and_no_score_leaves(fedloom, tmp_path, port, client):
    simulate(tmp_path / "clinics", tmp_path / "plain", validation=0)
    flags = "--clients 3 --target ill --solver sgd --rounds 2 --compare-alone --validation 0"
    flags += " --secure-aggregation --linger 0"
    server = fedloom.start(f"server --port {port} {flags} --out masked")
    for process in [*map(client, "abc")]:
        assert "under masks" in process.wait() and "together (95% CI)" in process.output
    assert "together (95% CI)" not in server.wait() and not (tmp_path / "masked/sites.csv").exists()
    assert hashes(tmp_path / "masked") == hashes(tmp_path / "plain")
    [row] = rows_of(tmp_path / "kept-a/sites.csv")
    assert 7 <= int(row["holdout_samples"]) == 90 - int(row["samples"]) <= 29


@pytest.mark.slow
def test_a_late_site_is_held_to_the_schema(fedloom, tmp_path, port, client):
    table = patients(50, 2)
    save(tmp_path / "clinics/c.csv", table | {"age": [12 * age for age in table["age"]]})
    save(tmp_path / "clinics/d.csv", table | {"ill": ["Dead"] * 50})
    save(tmp_path / "clinics/e.csv", {n: v for n, v in table.items() if n != "age"})
    flags = "--clients 3 --target ill --solver sgd --rounds 9999 --round-pause 0.2 --join-timeout 1"
    flags += " --no-wait-for-all"
    server, *_ = fedloom.start(f"server --port {port} {flags} --out run"), *map(client, "ab")
    server.expect("Round 1/")
    before = Schema.read(tmp_path / "run/schema.toml")
    assert "row 2, column ill: 'Dead' is none of" in client("d").wait(2)
    assert "has no column age" in client("e").wait(2)
    late = client("c")
    late.expect("age is about .* other units")
    server.expect("3 clients, ")
    assert Schema.read(tmp_path / "run/schema.toml") == before and "Sending" not in late.output


@pytest.mark.slow
def test_under_dp_a_site_tells_nothing_of_its_table(fedloom, tmp_path, port, client):
    simulate(tmp_path / "clinics", tmp_path / "plain")
    flags = "--clients 2 --schema plain/schema.toml --dp local --dp-noise-multiplier 1 --rounds 1"
    server = fedloom.start(f"server --port {port} {flags} --compare-alone --linger 0 --out run")
    assert all("Sending" not in process.wait() for process in [*map(client, "ab")])
    server.wait()
    assert {*rows_of(tmp_path / "run/partition.csv")[0].values()} == {"0"}
    assert (tmp_path / "kept-a/sites.csv").exists() and not (tmp_path / "run/sites.csv").exists()


@pytest.mark.slow
def test_run_simulate_and_sweep_agree(fedloom, tmp_path, port):
    (tmp_path / "sweep.toml").write_text("seeds = [42]")
    given = "--dataset clinics --target cost --model mlp --rounds 2 --compare-alone --compress int8"
    fedloom.start(f"simulate {given} --out simulated --workers 2").wait()
    fedloom.start(f"run {given} --out ran").wait()
    fedloom.start("simulate --config ran/config.toml --out again").wait()
    fedloom.start(f"sweep sweep.toml {given} --out swept").wait()
    [cell] = (tmp_path / "swept").glob("*/metrics.csv")
    for folder in tmp_path / "ran", tmp_path / "again", cell.parent:
        assert hashes(folder) == hashes(tmp_path / "simulated")
        assert rows_of(folder / "sites.csv") == rows_of(tmp_path / "simulated/sites.csv")
