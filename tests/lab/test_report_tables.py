"""What the report says of a table, and of sites that compare with training alone."""

import html
import json
import re
import warnings
from dataclasses import replace

import pytest

from fedloom.common.comparison import row_of
from fedloom.common.events import Event
from fedloom.common.messages import Comparison, ScoreInterval
from fedloom.common.tables.schema import Schema
from fedloom.lab.reports import client_plots, run_plots
from fedloom.lab.reports.effective_settings import comes_as_sites
from fedloom.lab.reports.labels import experiment_labels, group_by_label
from fedloom.lab.reports.report import write_page
from fedloom.lab.reports.runs import read_run, used_settings
from fedloom.lab.reports.summary import summarize
from fedloom.server.monitoring.schema_summary import describe_schema
from fedloom.server.monitoring.site_comparison import compare_sites
from fedloom.server.storage.event_log import read_events
from support import metrics
from support.browser import open_page
from support.views import make_view, table_of

ODD = r"<b>$\x_$"  # markup in a page, and a formula that matplotlib cannot parse
NUMBER = {"kind": "number", "mean": 0, "scale": 1}
SCHEMA = Schema(
    target={"name": "age", **NUMBER},
    columns=[{"name": ODD, **NUMBER}, {"name": "sex", "kind": "category", "categories": [*"fm"]}],
    left_out={"id": "an identifier", "note": "free text", "code": "an identifier"},
)


def site(name, both=(5, 6), gain=(1, -1, 3), metric="mae"):
    """Each score's interval reaches 1 below it and 2 above. `gain` is a value with its interval."""
    together, alone = ({metric: ScoreInterval(value=v, low=v - 1, high=v + 2)} for v in both)
    return row_of(name, Comparison(160, 40, together, alone, metric, ScoreInterval(*gain)))


LOSER = site(ODD, (9, 4), (-5, -6, -4))


def run_of(mae=5.0, loss=0.5, sites=None, log=(), rows=None, has_sites=True, **settings):
    """A regression of one round."""
    usual = {"dataset": "clinics", "target": "age", "solver": "sgd", "rounds": 1, "clients": 2}
    settings = usual | {"compare_alone": sites is not None} | settings
    scores = {"holdout_loss": loss, "holdout_mae": mae, "holdout_r2": 0.25, "holdout_rmse": 8.0}
    rows = ({"round": 0}, {"round": 1} | scores) if rows is None else rows
    known = {"has_images": False, "schema": SCHEMA, "comparison_rows": sites}
    return make_view(settings, rows, log, has_sites=has_sites, **known)


def page_of(runs, out):
    page = write_page(runs, summarize(runs), out).read_text(encoding="utf-8")
    return re.sub(r"base64,[^\"]+", "", page)


def test_the_answer_counts_the_sites_and_names_one_that_is_better_off_alone():
    sites = [site("north"), LOSER, site("east", (5, 5), (0, 0, 0)), site("west", gain=(2, 1, 3))]
    found = compare_sites(run_of(sites=sites).experiment, sites)
    assert found.text.startswith(
        "By MAE, the federated model is clearly better than training alone at west, and clearly "
        f"worse at {ODD}."
    )
    assert "The difference at north could be chance" in found.text
    assert found.warning == f"Training alone is clearly better at {ODD}."
    assert [row.clear_winner for row in found.rows] == ["", "alone", "", "together"]
    assert found.rows[1].scores == [["9.000 (8.000 to 11.00)", "4.000 (3.000 to 6.000)"]]
    assert found.rows[1].size == "40 of 200 held out" and "holdout is small" in found.notes[0]


@pytest.mark.parametrize(
    ("sites", "settings", "text"),
    [
        (None, {}, "There is no answer yet"),
        ([], {}, "No site has sent"),
        ([], {"dp": "local", "dp_epsilon": 3}, "Under differential privacy only a site sees"),
        (None, {"secure_aggregation": True}, "Under secure aggregation only a site sees"),
    ],
)
def test_a_page_without_rows_says_why(tmp_path, sites, settings, text):
    run = replace(run_of(sites=sites, compare_alone=True, **settings), rows=({"round": 0},))
    page = page_of([run], tmp_path)
    assert f"together?</h2>\n<p>{text}" in page and 'class="sites"' not in page


def test_the_picture_has_each_sites_two_scores_and_their_intervals():
    unsure = site("north") | {"mae_alone_low": None}
    sites = [unsure, LOSER, site("east") | {"mae_together": None}]
    [axes] = client_plots.plot_site_comparison(run_of(sites=sites)).axes
    points = {line.get_label(): list(line.get_xdata()) for line in axes.lines}
    assert points == {"together": [5, 9], "alone": [6, 4, 6]}
    ends = [bar.get_segments()[0][:, 0].tolist() for bar in axes.collections]
    assert ends == [[4, 7], [8, 11], [3, 6], [5, 8]]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["north", ODD, "east"]
    assert axes.get_xlabel() == "MAE (lower is better)"


def test_of_many_sites_one_that_is_better_off_alone_is_never_left_out():
    sites = [*(site(f"s{n}") for n in range(999)), LOSER]
    found = compare_sites(run_of(sites=sites).experiment, sites)
    assert [row.site for row in found.rows] == [*(f"s{n}" for n in range(49)), ODD]
    assert ODD in found.text and "has 50 of 1,000" in found.notes[-1]
    names = [
        label.get_text()
        for label in client_plots.plot_site_comparison(run_of(sites=sites))
        .axes[0]
        .get_yticklabels()
    ]
    assert names == [*(f"s{n}" for n in range(19)), ODD]


def test_a_schema_in_short():
    assert describe_schema(SCHEMA)[1:] == [
        ("Numbers (1)", ODD),
        ("Categories (1)", "sex (f, m)"),
        ("Left out (2)", "id, code: an identifier"),
        ("Left out (1)", "note: free text"),
    ]
    wide = Schema(target=SCHEMA.target, columns=[{"name": f"c{n}", **NUMBER} for n in range(2000)])
    term, text = describe_schema(wide)[1]
    assert term == "Numbers (2,000)" and text.endswith("c48, c49, ...")


def test_a_regressions_page_has_no_accuracy_and_its_names_stay_text(tmp_path):
    warning = Event("warning", f"Warning: {ODD} differs.", {"about": "schema"})
    run = replace(run_of(sites=[site("north"), LOSER], log=[warning]), counts={"all": [200, 200]})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        page = page_of([run], tmp_path)
    assert "accuracy" not in page.lower() and "<b>" not in page
    assert f'"warning">Warning: {html.escape(ODD)} differs.' in page
    assert "Bars of samples in 2 sites" in page and (tmp_path / "sites.png").exists()
    assert page.index("together?") < page.index("Curves by round") < page.index("<h2>Columns")
    assert run_plots.plot_metric(run, "r2").axes[0].lines[0].get_label() == "holdouts, pooled"
    assert run_plots.plot_metric(run, "mae").axes[0].get_ylabel() == "MAE, in the target's units"


def test_a_run_that_has_only_its_schema_is_reported(tmp_path):
    page = page_of([run_of(dataset="private", patience=2, rows=())], tmp_path)
    assert "Interrupted after 0 of 1 round" in page and "sex (f, m)" in page


def test_sites_are_named_from_the_log_where_they_have_not_compared(tmp_path):
    log = [
        {"event": "join", "client": "north", "shard": 1},
        {"event": "join", "client": "unfit", "shard": 1},
        {"event": "leave", "client": "unfit", "shard": 1, "miss": "refused"},
    ]
    (tmp_path / "events.jsonl").write_text("\n".join(json.dumps(e | {"message": ""}) for e in log))
    assert run_of(log=read_events(tmp_path)).site_names == ["", "north"]
    has_sites = comes_as_sites(run_of(dataset="one.csv").experiment)
    assert run_of(log=read_events(tmp_path), has_sites=has_sites).site_names == []


@pytest.mark.parametrize(
    ("settings", "is_split"),
    [
        ({"dataset": "clinics"}, False),
        ({"dataset": "private"}, False),
        ({"dataset": "all.csv", "site_column": "clinic"}, False),
        ({"dataset": "all.csv"}, True),
    ],
)
def test_a_table_lists_a_partition_only_if_fedloom_has_split_it_by_class(settings, is_split):
    regression = run_of(**settings)
    of_classes = used_settings(replace(regression, schema=None, has_images=True)).keys()
    assert ("alpha" in of_classes) == ("partition" in of_classes) == is_split
    assert not of_classes & {"image_size", "grey", "augment", "normalize", "activation"}
    used = used_settings(regression)
    assert "alpha" not in used and used["target"] == "age"


@pytest.mark.parametrize("has_images", [True, False])
def test_private_data_lists_settings_for_images_only_if_it_is_images(has_images):
    run = replace(run_of(dataset="private", target=None), has_images=has_images, schema=None)
    assert ("image_size" in used_settings(run)) == ("augment" in used_settings(run)) == has_images


def test_a_sweep_over_a_regression_is_won_by_mae_and_counts_the_sites():
    runs = [
        run_of(4, 0.9, [site("north"), LOSER], lr=1, seed=1),
        run_of(6, 0.9, [site("north"), site("east")], lr=1, seed=2),
        run_of(7, 0.1, lr=2, holdout=0.2),
    ]
    header, first, second = table_of(summary := summarize(runs))
    assert dict(zip(header, first, strict=True)) == {
        "settings": "lr 1 (lowest final mean)",
        "runs": "2",
        "rounds": "1",
        "holdout loss": "0.900 ± 0.000",
        "holdout MAE": "5.000 ± 1.414",
        "holdout RMSE": "8.000 ± 0.000",
        "holdout R²": "0.250 ± 0.000",
        "sites better together": "1.5 ± 0.707",
        "sites better alone": "0.5 ± 0.707",
    }
    assert second[0] == "lr 2" and second[-2:] == ["-", "-"]
    assert '"lr 1" has the lowest final MAE, 5.000.' in summary.conclusion[0]


def test_runs_with_different_targets_have_no_winner():
    summary = summarize([run_of(4), run_of(50, target="chol")])
    assert [(row["settings"], row["winner"]) for row in summary.rows] == [
        ("target age", 0),
        ("target chol", 0),
    ]
    assert summary.conclusion[0] == "The runs cannot all be ranked: they predict different columns."


def test_comparing_alone_separates_only_runs_that_would_else_be_copies():
    assert list(group_by_label([run_of(seed=1), run_of(sites=[], seed=2)])) == ["federated"]
    copies = run_of().experiment, run_of(sites=[]).experiment
    assert list(experiment_labels(copies).values()) == ["no compare_alone", "compare_alone"]


@pytest.mark.slow
def test_a_simulated_table_is_reported_in_the_terminal_and_on_a_phone(fedloom, tmp_path):
    (tmp_path / "clinics").mkdir()
    rows = "".join(f"{n % 7 + n / 128},{'yes' if n % 7 > 2 else 'no'}\n" for n in range(100))
    for name in "north", "$south_$":
        (tmp_path / f"clinics/{name}.csv").write_text(f"dose,ill\n{rows}")
    settings = "--target ill --solver sgd --compare-alone --rounds 2 --workers 1 --no-report"
    fedloom.start(f"simulate --dataset clinics {settings} --out run").wait()
    run = read_run(folder := tmp_path / "run")
    held = run.comparison_rows[0]["holdout_samples"]
    assert re.search(rf"\$south_\$ +{held} ", fedloom.start("report run").wait())
    assert run.site_names == ["$south_$", "north"] and run.schema.classes == ("no", "yes")

    with open_page() as (page, expect):
        page.set_viewport_size({"width": 360, "height": 800})
        page.goto((folder / "report.html").as_uri())
        auc = float(metrics(folder)[-1]["holdout_auc"])
        row = page.locator(".results tr", has_text="holdout AUC")
        expect(row.locator("[data-label=value]")).to_have_text(f"{auc:.3f}")
        alone = page.locator(".site tr", has_text="Balanced accuracy").last.locator("td").last
        expect(alone).to_contain_text(f"{run.comparison_rows[1]['balanced_accuracy_alone']:.1%} (")
        assert not {"alpha", "image_size"} & set(page.locator("body").inner_text().split())
        edges = "nodes => nodes.map(node => node.getBoundingClientRect().right)"
        assert max(page.locator("td, dd, img").evaluate_all(edges)) <= 360
