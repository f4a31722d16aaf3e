"""What a run prints: each figure says what it is, and each hint advises only what can help."""

from types import SimpleNamespace

import pytest

from fedloom.common import advice
from fedloom.common.comparison import describe_for_site, row_of
from fedloom.common.deciding_metric import DecidingMetric
from fedloom.common.events import EventBus
from fedloom.common.messages import Comparison, EvaluateResponse, ScoreInterval
from fedloom.common.metric_info import format_scores, metric_info
from fedloom.common.settings import Experiment
from fedloom.common.statement.sent_items import RunFacts, sent_items
from fedloom.server.coordination.participation_record import ParticipationRecord
from fedloom.server.evaluation.hints import TrainingHints
from fedloom.server.evaluation.result_tables import result_tables
from fedloom.server.evaluation.score_text import describe_round, final_score_tables
from fedloom.server.evaluation.site_verdict import describe_verdict, table_lines
from support.views import make_view

TABLE = {"dataset": "clinics", "target": "ill"}


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("accuracy", 0.81634, "accuracy 81.6%"),
        ("balanced_accuracy", 1, "balanced accuracy 100.0%"),
        ("auc", 0.05, "AUC 0.050"),
        ("r2", -12.345, "R² -12.35"),
        ("loss", 0.000412, "loss 0.000412"),
        ("mae", 999.97, "MAE 1,000"),
        ("my_f1", 0.5, "my_f1 0.500"),
        ("auc", float("nan"), "no AUC"),
    ],
)
def test_a_metric_has_one_name_and_unit(key, value, text):
    assert format_scores({key: value}) == text


def test_only_a_built_in_metric_claims_a_direction():
    assert metric_info("rmse").explanation.endswith("Lower is better.")
    assert "better" not in metric_info("fid").explanation and metric_info("fid").title == "fid"


ROW = {
    "round": 12,
    "participants": 10,
    "dropped": 0,
    "seconds": 1.23,
    "train_loss": 0.4,
    "test_accuracy": 0.9,
    "test_loss": 0.3,
    "validation_accuracy": 0.85,
    "holdout_accuracy": 0.8163,
    "holdout_accuracy_std": 0.126,
    "holdout_auc": 0.7,
    "holdout_auc_std": 0.2,
    "sites_in_auc": 3,
    "sites_scored": 4,
}


def test_a_round_line_names_the_data_of_each_score_and_fits_a_terminal():
    line = describe_round(ROW, Experiment.from_values({}), None)
    assert line == (
        "Round 12/20: test accuracy 90.0%, validation accuracy 85.0%, train loss 0.400, "
        "10 clients, 1.2 s"
    )
    own = describe_round(ROW | {"test_dice": 0.5}, Experiment.from_values({}), None)
    assert "test accuracy 90.0%, test dice 0.500, train" in own


def test_a_spread_says_that_it_is_between_sites_and_a_pooled_score_has_none():
    tables = dict(final_score_tables(ROW, DecidingMetric.parse("auc")))
    assert tables["Final scores on the sites' holdouts:"][:2] == [
        "  AUC       0.700  over 3 of 4 sites",
        "  accuracy  81.6%  standard deviation between sites: 12.6 percentage points",
    ]
    assert not list(final_score_tables({"test_accuracy": 0.9, "test_loss": 0.3}, None))


def test_an_exact_fit_counts_iterations_or_trees():
    rows = [{"round": 0}, ROW | {"round": 5, "fit_done": 1}]
    regression = make_view(TABLE, rows)
    assert regression.describe_result().startswith("Finished 5 iterations: ")
    line = describe_round(rows[1], regression.experiment, None)
    assert line.startswith("Iteration 5: ") and "10 sites" in line
    trees = make_view(TABLE | {"model": "trees"}, rows, results={"fit": {"trees": 15}})
    assert trees.describe_outcome() == "Finished with 15 trees."


def test_a_ratio_that_overflows_is_not_printed_as_inf():
    row = {"term": "intercept", "estimate": 900, "std_error": 900, "low": -864, "high": 2664}
    fit = {"family": "binomial", "messages": []}
    table = result_tables({"coefficients.csv": [row | {"p_value": 0.3}], "fit": fit})
    assert table["coefficients"].rows[1][3:5] == [">1e+99", "<1e-99 to >1e+99"]


def site(name, gain, low, high):
    together, alone = ({"auc": ScoreInterval(v, v - 0.1, v + 0.1)} for v in (0.7 + gain, 0.7))
    return row_of(name, Comparison(160, 40, together, alone, "auc", ScoreInterval(gain, low, high)))


def test_the_verdict_names_each_site():
    sites = [
        site("north", 0.1, 0.05, 0.2),
        site("south", -0.1, -0.2, -0.05),
        site("east", 0.01, -0.1, 0.1),
        site("west", 0, 0, 0),
        site("hill", 0.1, 0.05, 0.2),
        row_of("tiny", Comparison(20, 3, withheld=["auc"])),
    ]
    assert describe_verdict(sites) == (
        "By AUC, the federated model is clearly better than training alone at north and hill, and "
        "clearly worse at south. The difference at east could be chance. Both models "
        "score the same at west. There is no verdict for tiny, as the holdout has fewer than 5 "
        "rows."
    )
    assert "not clearly better or worse" in describe_verdict(sites[2:4])
    assert table_lines(sites)[2].split("  ")[-1] == "clearly better alone"
    assert describe_for_site(sites[2])[-1] == "Verdict by AUC: no clear difference."


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "Try a higher --fraction, a higher --alpha or --lr 0.5."),
        ({"fraction": 1, "lr": 0.5}, "Try a higher --alpha."),
        ({"clients_per_round": 2, "partition": "iid"}, "Try a higher --clients-per-round or --lr"),
        ({"clients_per_round": 10, "alpha": 100, "lr": 0.5}, ""),
        (TABLE | {"alpha": 100}, ""),  # An exact regression has no learning rate.
    ],
)
def test_advice_leaves_out_what_is_set_or_unread(settings, text):
    experiment = Experiment.from_values(settings)
    changes = advice.higher("alpha", 100), advice.set_to("lr", 0.5)
    given = advice.advise(experiment, *advice.more_clients(experiment), *changes)
    assert given.startswith(text) and bool(given) == bool(text)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "Try --aggregator median."),
        ({"aggregator": "median"}, "Try --mixing or another --aggregator."),
        ({"aggregator": "krum", "mixing": True}, "Try another --aggregator."),
        ({"secure_aggregation": True}, ""),
    ],
)
def test_advice_against_an_attack_depends_on_the_aggregator(settings, text):
    assert advice.against_attack(Experiment.from_values(settings)) == text


def test_only_a_strategy_with_a_server_step_is_told_to_lower_it():
    assert advice.smaller_steps(Experiment.from_values({})) == "Try a lower --lr."
    assert "--server-lr" in advice.smaller_steps(Experiment.from_values({"strategy": "fedadam"}))


def hints_of(settings, **data):
    """Return the hints of a run of ten classes, and the list that receives their text."""
    experiment = Experiment.from_values(settings)
    spec = SimpleNamespace(schema=None)
    task = SimpleNamespace(experiment=experiment, spec=spec, fit=None, is_custom=False)
    known = {"test": None, "partition": True, "site_names": (), "clients_report_counts": False}
    data = SimpleNamespace(classes=range(10), **known | data)
    said, events = [], EventBus()
    events.listeners.append(lambda event: said.append(event.text))
    return TrainingHints(task, data, events, {}, ParticipationRecord()), said


def rows_with(test_losses, train_losses, accuracy=0.5):
    rows = [{"test_loss": loss} for loss in test_losses]
    for number, row in enumerate(rows):
        row |= {"round": number, "largest_weight": 1, "model_sha256": str(number)}
        row |= {"test_accuracy": accuracy}
        row |= {"train_loss": train_losses[number - 1]} if number else {}
    return rows


@pytest.mark.parametrize(
    ("test_losses", "train_losses", "expected"),
    [
        (
            (2.3, 5, 9),
            (4, 8),
            ["Hint: the test loss has risen from 2.300 to 9.000. Try --lr 0.001."],
        ),
        ((2.3, 5, 9), (1, 0.5), []),  # The clients learn, so the steps are not too large.
        ((2.3, 8), (0.4,), []),
        ((2.3, 8), (4,), ["Hint: the test loss has risen from 2.300 to 8.000. Try --lr 0.001."]),
        ((2.3, 2.4, 2.5), (2.4, 2.4), []),
    ],
)
def test_a_short_run_that_diverges_gets_a_hint(test_losses, train_losses, expected):
    hints, said = hints_of({"rounds": len(train_losses)}, test=[0])
    hints.check_rounds(rows_with(test_losses, train_losses))
    assert said == expected


@pytest.mark.parametrize(
    ("settings", "absent"),
    [
        ({"fraction": 1, "partition": "iid"}, ["--fraction", "--alpha"]),
        ({"dp": "central", "dp_epsilon": 3, "fraction": 1}, ["--fraction"]),
        ({"dp": "central", "dp_epsilon": 3, "dp_clip_quantile": 0.5}, ["--dp-clip"]),
        ({"dp": "record", "dp_noise_multiplier": 1}, ["--dp-epsilon"]),
    ],
)
def test_the_hint_for_a_stalled_run_leaves_out_what_cannot_help(settings, absent):
    hints, said = hints_of(settings | {"rounds": 30}, test=[0])
    hints.check_rounds(rows_with([2.3] * 21, [0.1] * 20, accuracy=0.1))
    [hint] = said
    assert "Try " in hint and not [flag for flag in absent if flag in hint]


@pytest.mark.parametrize(
    ("rounds", "losses", "is_hinted"),
    [
        (50, [2.3] * 11, False),  # Most rounds remain.
        (20, [2.3] * 11, True),
        (20, [2.3 - 0.02 * number for number in range(11)], False),  # The loss is falling.
    ],
)
def test_a_slow_start_is_not_called_a_stall(rounds, losses, is_hinted):
    hints, said = hints_of({"rounds": rounds}, test=[0])
    hints.check_rounds(rows_with(losses, [2.2] * 10, accuracy=0.1))
    assert bool(said) == is_hinted


def test_a_stalled_run_gets_its_hint_even_if_evaluate_returns_no_loss():
    hints, said = hints_of({"rounds": 10}, test=[0])
    rows = rows_with([2.3] * 6, [2.2] * 5, accuracy=0.1)
    for row in rows:
        del row["test_loss"]
    hints.check_rounds(rows)
    [hint] = said
    assert hint.startswith("Hint: accuracy has stalled near chance. The weights barely move.")


def test_a_metric_without_a_value_at_any_site_is_not_called_a_mean():
    hints, said = hints_of({}, test=[0])
    hints.check_holdout_metrics({"loss": 3, "auc": 2, "f1": 0}, sites=3)
    assert [text.partition("or a NaN. ")[2] for text in said] == [
        "That score is the mean over the other sites.",
        "So there is no holdout f1.",
    ]


def test_only_a_real_site_is_said_to_see_its_withheld_scores():
    def warning(holdout, **data):
        hints, said = hints_of({"holdout": holdout}, **data)
        hints.warn_withheld(
            [EvaluateResponse(withheld=["loss"])], is_masked=False, has_pooled=False
        )
        return said[0].partition("fewer than 5 rows. So the run has no holdout scores.")[2].strip()

    assert warning(0.2) == "Try a higher --holdout or a test set on the server (--test-data)."
    assert warning(0.5, test=[0], clients_report_counts=True) == "Each site sees its own scores."


def test_the_statement_says_which_holdout_scores_a_simulated_site_withholds():
    def holdout_item(has_sites):
        items = sent_items(
            Experiment.from_values(TABLE | {"solver": "sgd", "holdout": 0.2}),
            RunFacts(has_sites=has_sites),
        )
        return next(item.description for item in items if "reply.evaluate" in item.fields)

    # The comparison with training alone sends the size of even the smallest holdout.
    assert holdout_item(True).startswith("The size of the site's holdout and, only if it has five")
    assert "withholds" in holdout_item(True) and "five rows" not in holdout_item(False)
