"""Exact regression over real sites, whose sums are masked by default."""

import numpy as np
import pytest

from fedloom.common.statistics import fixed_point
from support import events, free_port, hashes, metrics, wait_until
from support.tables import clinics, rows_of, simulate


def test_fixed_point_sums_are_accurate_on_any_scale_and_in_any_order():
    rng = np.random.RandomState(0)
    numbers = rng.normal(size=(50, 27)) * 10.0 ** np.arange(-4, 23)
    encoded = np.stack([fixed_point.encode(row).numpy() for row in numbers])
    total = fixed_point.decode(encoded[rng.permutation(50)].sum(0))
    assert np.array_equal(total, fixed_point.decode(encoded.sum(0)))
    np.testing.assert_allclose(total, numbers.sum(0), rtol=1e-12, atol=50 * 2.0**-45)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kills_server"),
    [
        ({"target": "ill", "compare_alone": True}, True),
        ({"target": "age", "family": "poisson"}, False),
    ],
    ids=["logistic", "poisson"],
)
def test_masked_sites_reach_the_bits_of_a_simulation_through_kills(
    fedloom, tmp_path, model, kills_server
):
    clinics(tmp_path / "clinics")
    expected = simulate(
        tmp_path / "clinics", tmp_path / "simulated", ignore="cost", solver="exact", **model
    )
    port = free_port()
    flags = [f"--{name.replace('_', '-')} {value}" for name, value in model.items()]
    serve = f"server --port {port} --clients 3 --ignore cost --out served --linger 0 "
    serve += " ".join(flags).replace(" True", "")

    def client(name):
        return fedloom.site(port, f"clinics/{name}.csv")

    server = fedloom.start(f"{serve} --round-pause {600 if kills_server else 2}")
    first, *others = map(client, "acb")
    wait_until(lambda: len(metrics(tmp_path / "served")) >= 2)
    first.kill()
    if kills_server:
        server.kill()
        server = fedloom.start(serve)
    server.expect(r"(?s)(Resuming|Iteration 1:).*(2 ready|every site takes part)")
    assert not (tmp_path / "served/coefficients.csv").exists()
    for process in server, client("a"), *others:
        process.wait()

    assert hashes(tmp_path / "served") == hashes(tmp_path / "simulated")
    served, simulated = (tmp_path / run / "coefficients.csv" for run in ("served", "simulated"))
    assert served.read_bytes() == simulated.read_bytes()
    assert "sums are masked" in server.output
    assert "Hessian" in (tmp_path / "kept-a/privacy.txt").read_text()
    assert len(events(tmp_path / "served", "schema")) == 1
    # Each site scores its holdout with the fit that has not seen it, as it does for the server.
    own = [rows_of(tmp_path / f"kept-{name}/metrics.csv")[-1] for name in "abc"]
    sizes, losses = ([float(row[f"holdout_{c}"]) for row in own] for c in ("samples", "loss"))
    assert np.average(losses, weights=sizes) == pytest.approx(expected.history[-1]["holdout_loss"])

    if "family" in model:  # A site's folder has no settings, and must still predict counts.
        fedloom.start("predict kept-a clinics/a.csv --out answers.csv").wait()
        answers = [float(row["prediction"]) for row in rows_of(tmp_path / "answers.csv")]
        assert 45 < np.mean(answers) < 55


@pytest.mark.slow
def test_the_status_of_a_regression_counts_iterations(fedloom, tmp_path):
    clinics(tmp_path / "clinics")
    port = free_port()
    server = fedloom.start(f"server --port {port} --clients 1 --target ill --round-pause 600")
    fedloom.site(port, "clinics/a.csv")
    server.expect("Iteration 1:")
    text = fedloom.start(f"status 127.0.0.1:{port}").wait()
    assert ": 1 iteration done" in text and "Waiting for the next iteration" in text
