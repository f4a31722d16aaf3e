"""Tests that real sites, predict, evaluate and ONNX all read columns as the server has said."""

import json

import numpy as np
import onnxruntime
import pytest

from support import free_port, hashes
from support.commands import printed
from support.tables import patients, rows_of, save, simulate

FLAGS = "--positive 1,2 --missing chol=0 --missing smokes=unknown --numeric marker"
SETTINGS = {"positive": [1, 2], "missing": {"chol": 0, "smokes": "unknown"}, "numeric": "marker"}


def records(rows, seed):
    """Return patients as a hospital records them, with a graded outcome and codes for missing."""
    rng = np.random.default_rng(seed)
    table = patients(rows, seed)
    days = np.datetime64("2022-01-01") + rng.integers(0, 900, rows)
    return table | {
        "ill": (np.array(table["ill"]) == "Ill") * rng.integers(1, 3, rows),
        "chol": rng.choice([0, 180, 220, 260], rows),
        "smokes": rng.choice(["Yes", "No", "Unknown"], rows),
        "marker": rng.choice(["<5", "<5", "<5", "7", "12"], rows),
        "seen": [day.strftime("%d/%m/%Y") for day in days.tolist()],
    }


@pytest.fixture
def sites(tmp_path):
    for seed, name in enumerate("abc"):
        save(tmp_path / f"sites/{name}.csv", records(150, seed))
    return tmp_path / "sites"


def test_predict_evaluate_and_onnx_need_no_settings(sites, tmp_path, capsys, monkeypatch):
    def run(line):
        return printed(capsys, *line.split()).out

    monkeypatch.chdir(tmp_path)
    simulate(sites, tmp_path / "run", **SETTINGS)
    shared = {"age": [30, 70], "weight": [70, 80], "cost": [330_000, 370_000]}
    raw = {"chol": [0, 200], "smokes": ["Yes", "UNKNOWN"], "marker": ["<5", 9], "ill": [0, 2]}
    edited = {"chol": ["", 200], "smokes": ["Yes", ""], "marker": [5, 9], "ill": [0, 1]}
    save(tmp_path / "raw.csv", shared | raw | {"seen": ["01/02/2024", "03/04/2023"]})
    save(tmp_path / "edited.csv", shared | edited | {"seen": ["2024-02-01", "2023-04-03"]})
    lines = [json.dumps(row) for row in rows_of(tmp_path / "raw.csv")]
    (tmp_path / "raw.jsonl").write_text("\n".join(lines))

    answers, scores = [], []
    for name in "edited.csv", "raw.csv", "raw.jsonl":
        run(f"predict run {name} --out {name}.csv")
        rows = rows_of(tmp_path / f"{name}.csv")
        answers.append([float(row["probability_yes"]) for row in rows])
        scores.append(json.loads(run(f"evaluate run --test-data {name} --json"))["loss"])
    assert answers[0] == answers[1] == answers[2]
    loss = -(np.log(1 - answers[0][0]) + np.log(answers[0][1])) / 2
    assert scores == pytest.approx([loss] * 3, abs=1e-4)

    run("export run --out model.onnx")
    numbers = shared | {"chol": raw["chol"], "marker": [5, 9], "seen (year)": [2024, 2023]}
    words = {"smokes": raw["smokes"], "seen (month)": ["2", "4"], "seen (weekday)": ["4", "1"]}
    inputs = {name: np.array(cells, float) for name, cells in numbers.items()}
    inputs |= {name: np.array(cells, object) for name, cells in words.items()}
    [found] = onnxruntime.InferenceSession("model.onnx").run(["probability_yes"], inputs)
    assert found == pytest.approx(answers[0], abs=1e-5)


@pytest.mark.slow
def test_real_masked_sites_reach_the_schema_and_the_bits_of_a_simulation(fedloom, sites, tmp_path):
    for seed, name in enumerate("abc"):
        table = records(150, seed)
        save(sites / f"{name}.csv", table | {"treated": table["ill"] > 0})
    simulate(sites, tmp_path / "simulated", model="mlp", secure_aggregation=True, **SETTINGS)
    port = free_port()
    server = fedloom.start(
        f"server --port {port} --clients 3 --target ill --model mlp --rounds 2 --linger 0 "
        f"--secure-aggregation --no-report --out run {FLAGS}"
    )
    clients = [fedloom.start(f"client 127.0.0.1:{port} --local-data sites/{n}.csv") for n in "abc"]
    for client in clients:
        client.wait()
    assert "treated alone predicts ill almost perfectly" in server.wait()
    expected = (tmp_path / "simulated/schema.toml").read_text()
    assert (tmp_path / "run/schema.toml").read_text() == expected
    assert hashes(tmp_path / "run") == hashes(tmp_path / "simulated")
