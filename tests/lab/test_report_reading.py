"""Whether a reader of a report gets the right answer: its opening, attacks, and mixed data."""

import csv
import html
import re
from dataclasses import replace
from pathlib import Path

import pytest

from fedloom.cli.report import print_summary
from fedloom.common.comparison import row_of
from fedloom.common.events import Event
from fedloom.common.messages import Comparison, ScoreInterval
from fedloom.common.metric_info import METRICS
from fedloom.common.short_names import shorten_names
from fedloom.common.tables.schema import Schema
from fedloom.lab.reports import charts, client_plots, comparison_plots, run_plots, statistics_plots
from fedloom.lab.reports.labels import group_by_label
from fedloom.lab.reports.plot_selection import comparison_figures, run_figures
from fedloom.lab.reports.report import write_page
from fedloom.lab.reports.report_folder import write_summary
from fedloom.lab.reports.runs import failed_run
from fedloom.lab.reports.summary import summarize
from support.browser import open_page
from support.views import make_view

LONG = [
    f"University Hospital of Greater Manchester {name} campus, cardiology unit"
    for name in ("north", "south", "west")
]
AGE = {"name": "age", "kind": "number", "mean": 0, "scale": 1}
ILL = Schema(target={"name": "ill", "kind": "category", "categories": ["no", "yes"]}, columns=[AGE])
TABLE_METRICS = ("accuracy", "balanced_accuracy", "auc", "average_precision", "sensitivity", "loss")


def scored(final=0.8, source="test", log=(), settings=None, **fields):
    """Return a run of two rounds whose accuracy on `source` ends at `final`."""
    rows = [
        {"round": n, f"{source}_accuracy": accuracy, f"{source}_loss": 1 - accuracy}
        for n, accuracy in enumerate([final - 0.004, final - 0.002, final])
    ]
    return make_view({"rounds": 2, "dataset": "digits"} | (settings or {}), rows, log, **fields)


def round_event(number, distances):
    """Return the event of a round, given each participating shard's distance from the others."""
    fields = {"round": number, "shards": list(distances), "distances": list(distances.items())}
    return Event("round", "", fields)


def attacked(distances, **settings):
    usual = {"clients": 5, "attack": "sign-flip", "attackers": 2, "aggregator": "median"}
    log = [round_event(1, distances), round_event(2, distances)]
    return scored(log=log, settings=usual | settings, counts={"a": [9] * 5, "b": [9] * 5})


def hospitals():
    """Return a run of three sites with long names. The last has withheld its scores and counts."""
    both = dict.fromkeys(TABLE_METRICS, ScoreInterval(value=0.9, low=0.8, high=0.95))
    sites = [
        *(row_of(n, Comparison(160, 40, both, both, "auc", ScoreInterval())) for n in LONG[:2]),
        row_of(LONG[2], Comparison(12, 3, withheld=list(TABLE_METRICS))),
    ]
    scores = {f"holdout_{name}{end}": 0.9 for name in TABLE_METRICS for end in ("", "_std")}
    settings = {"dataset": "clinics", "target": "ill", "solver": "sgd", "compare_alone": True}
    return make_view(
        settings | {"rounds": 2, "clients": 3},
        [{"round": n} | scores for n in range(3)],
        [round_event(n, dict.fromkeys(range(3), 1.0)) for n in (1, 2)],
        schema=ILL,
        has_sites=True,
        has_images=False,
        comparison_rows=sites,
        counts={"no": [150, 100, 0], "yes": [50, 100, 0], "(withheld)": [0, 0, 12]},
    )


def text_of(runs, out):
    """Return the text of the top of the runs' report, and that of the rest."""
    page = write_page(runs, summarize(runs), out, with_plots=False).read_text(encoding="utf-8")
    parts = page.partition("<header>")[2].split("</header>")
    return [" ".join(html.unescape(re.sub("<[^>]+>", " ", part)).split()) for part in parts]


def row_labels(figure):
    return [" ".join(label.get_text().split()) for label in figure.axes[0].get_yticklabels()]


def test_the_page_opens_with_the_sites_and_the_score_and_explains_each_metric(tmp_path):
    top, rest = text_of([hospitals()], tmp_path)
    assert f"3 sites ({', '.join(LONG)}) together trained a model to predict ill." in top
    assert "Its AUC is 0.900 on records that were kept out of training." in top
    assert all(METRICS[name].explanation in rest for name in TABLE_METRICS)


def test_a_regression_opens_with_the_terms_whose_intervals_exclude_no_effect(tmp_path):
    limits = {"intercept": (1, 2), "age": (0.1, 0.3), "sport=yes": (-2, -1), "sex": (-1, 1)}
    terms = [
        {"term": term, "estimate": low, "std_error": 1, "low": low, "high": high, "p_value": 0.5}
        for term, (low, high) in limits.items()
    ]
    fit = {"family": "binomial", "outcome": "ill=yes against no", "messages": []}
    fit["references"] = {"sport=yes": "sport=no"}
    run = replace(hospitals(), results={"coefficients.csv": terms, "fit": fit})
    top, rest = text_of([run], tmp_path)
    assert (
        "the odds of ill=yes, adjusted for the other columns. Each is given as the odds ratio, "
        "with its 95% interval: sport=yes compared with no: 0.135 (0.135 to 0.368) "
        "age, per unit: 1.11 (1.11 to 1.35) For 1 other term, the effect may be chance."
    ) in top
    terms[-1] |= {"low": None, "high": None}
    beside = statistics_plots.plot_forest(run).axes[0].child_axes[0].get_yticklabels()
    assert [label.get_text() for label in beside][1:] == [
        "0.135 (0.135 to 0.368)",
        "0.368 (no interval)",
    ]
    assert "odds ratio The factor by which the term multiplies the odds." in rest


def test_a_language_models_page_opens_with_its_perplexity(tmp_path):
    settings = {"dataset": "chats", "pretrained": "tiny", "chat": True, "rounds": 1}
    rows = [{"round": n, "holdout_loss": 2, "holdout_perplexity": 7.389} for n in range(2)]
    top, _ = text_of([make_view(settings, rows)], tmp_path)
    assert "fine-tuned the language model tiny on chats. Its perplexity is 7.389" in top


def test_a_run_without_a_round_says_why_it_failed_and_why_a_site_left(tmp_path):
    left = {"client": "north", "shard": 0, "cause": "its table lacks a column"}
    log = [Event("leave", "", left), Event("error", "Too few sites.")]
    top, rest = text_of([make_view({"rounds": 2}, (), log)], tmp_path)
    assert "Failed" in top and "Too few sites." in top and "trained" not in top
    assert "north left before round 1 was complete: its table lacks a column." in rest


@pytest.mark.parametrize("rates", [[0.1], [0.1, 0.2]])
def test_a_sweep_whose_runs_all_failed_has_a_report_without_scores(tmp_path, rates):
    experiments = (scored(settings={"lr": lr}).experiment for lr in rates)
    runs = [failed_run(tmp_path / "run", each, "It diverged.", 1) for each in experiments]
    page = " ".join(text_of(runs, tmp_path))
    assert "Failed after 1 of 2 rounds: It diverged." in page
    assert "Scores on" not in page and "Table for a paper" not in page
    write_summary(runs, summarize(runs), tmp_path, print)
    assert "No run has finished." in (tmp_path / "summary.md").read_text("utf-8")


def test_the_command_that_draws_the_plots_quotes_a_folder_with_a_space(tmp_path):
    top, _ = text_of([replace(scored(), folder=Path("my run"))], tmp_path)
    assert re.search("fedloom report ['\"]my run['\"]", top)


def test_a_bar_charts_description_keeps_an_abbreviation_in_capitals():
    figure, _ = charts.bar_chart("AUC", "", "", [charts.Bar("a", 0.5, None, "0.5", "C0")])
    assert figure.get_label().startswith("AUC")


def test_each_client_of_a_shard_is_credited_with_its_own_rounds(tmp_path):
    def join(name):
        return Event("join", "", {"client": name, "shard": 0, "pid": 1})

    log = [join("ann"), round_event(1, {0: 1}), join("bob"), round_event(2, {0: 1})]
    run = scored(log=log, settings={"clients": 1})
    top, rest = text_of([run], tmp_path)
    assert "2 clients (ann, bob)" in top and "0 ann 1 1 0 bob 2 1" in rest
    figure = client_plots.plot_counted_shards(run)
    assert row_labels(figure) == ["0: ann", "0: bob"]
    assert figure.axes[0].collections[0].get_array().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("distances", "at_top", "below"),
    [
        ({0: 1.1, 1: 0.9, 2: 1, 3: 2.5}, "median.", "do not expose the attackers"),
        ({0: 9, 1: 8, 2: 1, 3: 1}, "median.", "expose every attacker"),
        ({0: 9, 1: 1, 2: 1, 3: 4}, "median.", "client 3 (honest) 2 of 2"),
        ({0: 9, 2: 1, 3: 1}, "No update of client 1 was ever", "(attacker) never measured"),
        ({2: 1, 3: 1, 4: 1}, "the attack had no effect", "No attacker took part"),
    ],
)
def test_an_attack_is_announced_with_what_the_distances_show(tmp_path, distances, at_top, below):
    top, rest = text_of([attacked(distances)], tmp_path)
    assert "an attack (sign-flip) by 2 of 5 clients: client 0, client 1." in top and at_top in top
    assert below in rest and "1 (attacker)" in rest and "2 (attacker)" not in rest


def test_every_plot_of_clients_names_the_attackers_and_only_they_are_red():
    figures = run_figures(attacked({0: 1.1, 1: 0.9, 2: 1, 3: 4}))
    for name in "partition", "distances", "shards-by-round":
        assert row_labels(figures[name]) == ["0 (attacker)", "1 (attacker)", "2", "3", "4"]
    [red] = (line for line in figures["distances"].axes[0].lines if line.get_color() == "C3")
    assert set(red.get_ydata()) == {0, 1}


@pytest.mark.parametrize(
    ("source", "settings"),
    [("holdout", {"holdout": 0.2}), ("test", {"test_data": "b"}), ("test", {"dataset": "mnist"})],
)
def test_scores_on_different_data_share_no_table_and_no_winner(tmp_path, capsys, source, settings):
    runs = [scored(0.7), scored(0.9, source, settings=settings)]
    write_summary(runs, summary := summarize(runs), tmp_path, print)
    first, second = csv.DictReader((tmp_path / "summary.csv").read_text("utf-8-sig").splitlines())
    if source == "holdout":
        assert (first["accuracy_mean"], first["holdout_accuracy_mean"]) == ("0.7", "")
        assert (second["accuracy_mean"], second["holdout_accuracy_mean"]) == ("", "0.9")
    else:  # Programs that read a sweep over two data sets keep their columns.
        assert (first["accuracy_mean"], second["accuracy_mean"]) == ("0.7", "0.9")
    assert first["winner"] == second["winner"] == "0" and first["scored_on"] != second["scored_on"]
    tables = (tmp_path / "summary.md").read_text("utf-8").split("| Method")[1:]
    assert [re.findall(r"\d\d\.0", table) for table in tables] == [["70.0"], ["90.0"]]
    print_summary(summary)
    assert capsys.readouterr().out.count("Scores on ") == 2
    assert "scored on different data" in text_of(runs, tmp_path)[0]
    panels = comparison_plots.plot_mean_scores(group_by_label(runs), "accuracy").axes
    assert [[line.get_ydata()[-1] for line in axes.lines] for axes in panels] == [[0.7], [0.9]]


@pytest.mark.parametrize("split", [{"alpha": 9}, {"partition": "iid"}, {"clients": 5}])
def test_no_winner_or_bold_score_spans_different_data_splits(tmp_path, split):
    def seeds(final, **settings):
        return [scored(final + seed / 100, settings=settings | {"seed": seed}) for seed in range(3)]

    runs = seeds(0.6) + seeds(0.9, **split)
    write_summary(runs, summary := summarize(runs), tmp_path, print)
    assert "**" not in (tmp_path / "summary.md").read_text("utf-8")
    [reason] = summary.conclusion
    assert "2 different conditions" in reason and not any(row["winner"] for row in summary.rows)

    summary = summarize(runs + seeds(0.7, lr=1))
    _, within_split = summary.conclusion
    assert "accuracy, 71.0%" in within_split and "with 61.0%" in within_split
    assert not any(row["winner"] for row in summary.rows)


def test_a_test_file_is_known_by_its_content():
    def tables(*files):
        runs = [
            scored(settings={"test_data": path, "lr": lr}, results={"fingerprint": {"test set": h}})
            for lr, (path, h) in enumerate(files, 1)
        ]
        return [table.scored_on for table in summarize(runs).tables]

    assert tables(("a", "1"), ("moved", "1")) == ["the test set in a"]
    assert tables(("a", "1"), ("a", "2")) == [f"the test set in a, version {n}" for n in (1, 2)]


def test_a_personalized_run_does_not_cost_another_its_only_score():
    personal = scored(0.9, "holdout", settings={"strategy": "ditto", "holdout": 0.2})
    tables = summarize([personal, scored(0.7)]).tables
    assert [[row["accuracy_mean"] for row in table.rows] for table in tables] == [[0.9], [0.7]]


def test_the_live_trend_of_a_personalized_run_names_the_data_of_its_values():
    rows = [{"round": n, "test_accuracy": n / 4, "holdout_accuracy": 0.9} for n in range(3)]
    run = make_view({"strategy": "ditto", "holdout": 0.2}, rows)
    assert run.recent_scores("accuracy", 2) == ("test_accuracy", [0.25, 0.5])


def rules_and_attacks(**last):
    """Return runs of two rules with and without an attack. The last run has further settings."""
    threats = {}, {"attack": "sign-flip", "attackers": 2, "attack_scale": 4}
    cells = [{"aggregator": rule} | threat for rule in ("mean", "median") for threat in threats]
    return [scored(settings=cell) for cell in (*cells[:-1], cells[-1] | last)]


@pytest.mark.parametrize(
    ("last", "is_drawn"),
    [
        ({}, True),
        ({"seed": 1}, True),
        ({"lr": 0.5}, False),
        ({"alpha": 9}, False),
        ({"attackers": 3}, False),
        ({"attack_scale": 5}, False),
    ],
)
def test_rules_are_drawn_against_attacks_only_if_nothing_else_differs(last, is_drawn):
    groups = group_by_label(rules_and_attacks(**last))
    assert bool(comparison_plots.plot_aggregators_by_attack(groups)) == is_drawn


def test_what_a_site_withholds_is_drawn_as_withheld():
    [axes] = client_plots.plot_site_comparison(hospitals()).axes
    assert [(text.get_text(), text.get_position()[1]) for text in axes.texts] == [("withheld", 2)]
    figure = client_plots.plot_partition({"no": [9, 0, 0], "(withheld)": [0, 7, 0]})
    [axes] = figure.axes
    assert [bar.get_width() for bar in axes.patches if bar.get_hatch()] == [0, 7, 0]
    assert [text.get_position()[1] for text in axes.texts] == [2]
    assert "from 7 to 9 samples" in figure.get_label()


def test_a_band_is_drawn_around_a_mean_over_sites_but_not_around_a_pooled_score():
    scores = {"holdout_r2": 0.5, "holdout_r2_std": 9, "holdout_mae": 3, "holdout_mae_std": 1}
    run = make_view(
        {}, [{"round": 1} | scores], schema=Schema(target=AGE | {"name": "weight"}, columns=[AGE])
    )
    assert not run_plots.plot_metric(run, "r2").axes[0].collections
    [band] = run_plots.plot_metric(run, "mae").axes[0].collections
    assert set(band.get_paths()[0].vertices[:, 1]) == {2, 4}


@pytest.mark.parametrize(
    "names",
    [
        LONG,
        ["x" * 60 + end for end in "12"],
        [f"{'a' * 30}{i}{'b' * 40}{j}" for i in "12" for j in "12"],
    ],
)
def test_shortened_names_stay_different(names):
    assert len(set(shorten_names(names, 24))) == len(names)


@pytest.mark.slow
def test_every_axis_has_a_label_and_no_tick_label_twice():
    runs = rules_and_attacks()
    with charts.report_style(()):
        figures = [
            *run_figures(hospitals()).values(),
            *run_figures(attacked({0: 1.1, 1: 0.9, 2: 1})).values(),
            *comparison_figures(runs, summarize(runs, 0.5)).values(),
        ]
        drawn = list(filter(None, figures))
        assert len(drawn) > 15
        for figure in drawn:
            figure.draw_without_rendering()
            for axis in figure.axes[0].xaxis, figure.axes[0].yaxis:
                labels = [label.get_text() for label in axis.get_ticklabels()]
                assert axis.get_label_text(), figure.get_suptitle()
                assert len(set(labels)) == len(labels), figure.get_suptitle()
    assert "north" in row_labels(client_plots.plot_site_comparison(hospitals()))[0]


@pytest.mark.slow
def test_no_table_is_clipped_on_any_screen_or_paper_and_print_is_compact(tmp_path):
    sizes = {"all": 10**6} | {f"{LONG[0]} {n}": 10**5 for n in range(10)}
    cell = {"column": "age", "level": "", "count": 9, "missing": 0, "mean": 12345.6, "sd": 1.5}
    results = {
        "description": {"sites": sizes, "warnings": [], "outcomes": {}},
        "description.csv": [cell | {"site": site} for site in sizes],
    }
    runs = [replace(hospitals(), results=results)]
    report = write_page(runs, summarize(runs), tmp_path)
    overflowing = """nodes => nodes.filter(node => node.getBoundingClientRect().right > innerWidth
        || node.scrollWidth > node.clientWidth + 1).map(node => node.innerText)"""
    with open_page() as (page, _):
        page.goto(report.as_uri())
        # The last two are the printable widths of A4 paper.
        for media, width in ("screen", 1280), ("screen", 360), ("print", 703), ("print", 1032):
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.locator("table, td, th, dd, img").evaluate_all(overflowing) == []
        assert 0 < len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 4
