"""A described survival study over real masked sites: its files, its pages and its model."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from support import free_port, hashes, metrics, wait_until
from support.browser import open_page
from support.survival import cohort, save_sites
from support.tables import rows_of, simulate

MARKUP = "<img src=x>"
TITLES = ["Description by site", "Description by outcome", "Coefficients", "Survival"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_study_survives_kills_and_reaches_every_reader(fedloom, tmp_path):
    from lifelines.utils import concordance_index

    tables = [cohort(rows, seed) for seed, rows in enumerate([200, 150, 120])]
    for table, factor in zip(tables, [1, 1, 2.2], strict=True):
        table[MARKUP] = [round(factor * weight, 1) for weight in table.pop("weight")]
    rows = save_sites(tmp_path / "sites", tables)
    settings = {"target": "died", "time": "weeks", "describe": True, "compare_alone": True}
    simulate(tmp_path / "sites", tmp_path / "simulated", **settings)

    port = free_port()
    serve = f"server --port {port} --clients 3 --target died --time weeks --describe --report "
    serve += "--compare-alone --out served --linger 0"

    def client(name):
        return fedloom.site(port, f"sites/{name}.csv")

    server, first = fedloom.start(f"{serve} --round-pause 600"), client("a")
    others = [client("c"), client("b")]
    wait_until(lambda: len(metrics(tmp_path / "served")) == 2)
    assert "Warning: At c, <img src=x> is about 16" in server.output
    server.kill()
    first.kill()
    server = fedloom.start(serve)
    with open_page() as (page, expect):
        page.goto(server.expect(r"Dashboard: (\S+)")[1])
        expect(page.locator("#tables h2")).to_have_text(TITLES[:2])
        for process in client("a"), server, *others:
            process.wait()
        expect(page.locator("#tables h2")).to_have_text(TITLES)
        expect(page.locator("[data-key=coefficients]")).to_contain_text("hazard ratio")
        expect(page.locator("[data-key=survival] polyline")).to_be_visible()
        assert page.locator("img").count() == 0

        page.goto((tmp_path / "served/report.html").as_uri())
        assert set(TITLES) <= set(page.locator("h2").all_text_contents())
        expect(page.locator(".warning", has_text=f"At c, {MARKUP} is about 16")).to_be_visible()
        expect(page.locator("#outcomes th").last).to_have_text("died = 1")
        forest = page.locator("#coefficients img").get_attribute("alt")
        ratio = float(rows_of(tmp_path / "served/coefficients.csv")[-1]["ratio"])
        assert forest.startswith("Forest plot of the hazard ratios") and f"{ratio:.3f}" in forest
        assert page.locator("#survival img").count() == 1
        first, second = (
            float(row["time"]) for row in rows_of(tmp_path / "served/survival.csv")[:2]
        )
        expect(page.locator("#survival")).to_contain_text(f"{first:g} to {second:g}")
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

    assert "sums are masked" in server.output
    assert hashes(tmp_path / "served") == hashes(tmp_path / "simulated")
    for name in "description.csv", "coefficients.csv", "survival.csv":
        served = rows_of(tmp_path / "served" / name)
        assert served == rows_of(tmp_path / "simulated" / name)
        kept = rows_of(tmp_path / "kept-a" / name)
        pooled = [row for row in served if row.get("site", "all") == "all"]
        assert [row for row in kept if row.get("site") != "this site"] == pooled
    own = pd.read_csv(tmp_path / "kept-a/description.csv").query("column == 'age'")
    assert own["mean"].iloc[1] == pytest.approx(rows.age[rows.site == "a"].mean())
    assert "No row's time is sent" in (tmp_path / "kept-a/privacy.txt").read_text()
    assert {row["judged_by"] for row in rows_of(tmp_path / "served/sites.csv")} == {"concordance"}

    rows = rows[rows.site == "a"]
    rows.drop(columns=["weeks", "died"]).to_csv(tmp_path / "new.csv", index=False)
    fedloom.start("predict kept-a new.csv --out risks.csv").wait()
    risks = pd.read_csv(tmp_path / "risks.csv").prediction
    estimates = pd.read_csv(tmp_path / "served/coefficients.csv", index_col="term").estimate
    terms = pd.get_dummies(rows, columns=["stage"], prefix_sep="=", dtype=float)[estimates.index]
    assert np.ptp(risks - terms @ estimates) < 1e-5
    scores = fedloom.start("evaluate kept-a --test-data sites/a.csv").wait()
    assert f"{concordance_index(rows.weeks, -risks, rows.died):.3f}" in scores
    fedloom.start("export served --out model.onnx").wait()
    inputs = {name: rows[name].to_numpy(float) for name in ("age", MARKUP)}
    session = onnxruntime.InferenceSession(str(tmp_path / "model.onnx"))
    [exported] = session.run(None, inputs | {"stage": rows.stage.to_numpy(object)})
    np.testing.assert_allclose(exported, risks, atol=1e-5)


@pytest.mark.slow
def test_the_pooled_description_is_masked_although_the_fit_is_not(fedloom, tmp_path):
    tables = [cohort(80, seed) for seed in range(3)]
    tables[0]["age"][0] = ""
    tables[1]["age"][:9] = [""] * 9
    save_sites(tmp_path / "sites", tables)
    port = free_port()
    settings = "--target died --describe --solver sgd --rounds 1 --out served --linger 0"
    processes = [fedloom.start(f"server --port {port} --clients 3 {settings}")]
    for name in "abc":
        own = f"--local-data sites/{name}.csv --name {name}"
        processes.append(fedloom.start(f"client 127.0.0.1:{port} {own}"))
    assert all("Random keys" in each.wait() for each in processes[1:])
    processes[0].wait()
    ages = [row for row in rows_of(tmp_path / "served/description.csv") if row["column"] == "age"]
    assert {row["site"]: row["missing"] for row in ages} == {
        "all": "10",
        "a": "",
        "b": "",
        "c": "0",
    }
