"""The privacy statement describes the run at hand, in words that a privacy officer can read."""

import pytest

from fedloom.common.settings import PRIVATE, Experiment
from fedloom.common.statement.sections import build_statement, format_statement
from fedloom.common.statement.sent_items import RunFacts
from fedloom.common.statement.summary import describe_fit_masks
from fedloom.common.tables.schema import Schema
from fedloom.common.tables.schema_agreement import LEFT_OUT_REASONS, NO_SHARED_CATEGORY

STUDY = {"dataset": PRIVATE, "target": "ill", "clients": 3, "solver": "exact"}
AGE = {"name": "age", "kind": "number", "mean": 50.0, "scale": 10.0}
YEAR = AGE | {"name": "seen year", "date": "seen", "part": "year"}
LEFT_OUT = {
    "Patient ID": LEFT_OUT_REASONS["identifier"],
    "family": LEFT_OUT_REASONS["group"],
    "notes": LEFT_OUT_REASONS["ignored"],
    "ward": NO_SHARED_CATEGORY,
}


def schema(*columns):
    target = {"name": "ill", "kind": "category", "categories": ["no", "yes"]}
    return Schema(target=target, columns=[AGE, *columns], left_out=LEFT_OUT)


def statement(settings, **facts):
    experiment = Experiment.from_values(settings)
    facts = RunFacts(**{"schema": schema()} | facts)
    return build_statement(experiment, [], is_seeded=False, num_records=9, facts=facts)


def text(settings, **facts):
    return format_statement("", statement(settings, **facts))


@pytest.mark.parametrize(
    ("settings", "protection"),
    [
        (STUDY, "sums are masked"),
        (STUDY | {"clients": 2}, "not masked"),
        (STUDY | {"solver": "sgd"}, "neither masks nor"),
        (STUDY | {"solver": "sgd", "secure_aggregation": True}, "only the total"),
        (STUDY | {"solver": "sgd", "dp": "record", "dp_epsilon": 3}, "each single record"),
        ({"dataset": "digits"}, "neither masks nor"),
    ],
)
def test_every_statement_opens_with_a_summary_of_its_own_run(settings, protection):
    heading, lines = statement(settings)[0]
    assert heading == "Summary" and len(lines) == 5
    assert ("server has all the data" in lines[0]) == (settings["dataset"] != PRIVATE)
    assert settings["dataset"] == PRIVATE or "stay at the site" not in str(statement(settings))
    assert protection in lines[3]
    assert ("no formal privacy guarantee" in lines[4]) == ("dp" not in settings)


def test_the_statement_names_the_columns_whose_values_stay_at_the_site():
    outcome, used, kept, described = dict(statement(STUDY, schema=schema(YEAR)))["Columns"]
    assert (outcome, used) == ("Outcome: ill.", "Used to predict it: age, seen.")
    assert "Patient ID, family, notes." in kept and "values stay at the site" in kept
    assert described.endswith(": ward.")


@pytest.mark.parametrize(
    ("words", "applies", "does_not_apply"),
    [
        ("dates", {"schema": schema(YEAR)}, {}),
        ("The names of the site's columns", {}, {"has_given_schema": True}),
        ("test guesses", {}, {"has_given_schema": True}),
        ("shuffled", {}, {"has_test_set": True}),
        ("trains alone", {}, {"skips_comparison": True}),
    ],
)
def test_an_item_is_listed_only_if_it_applies(words, applies, does_not_apply):
    assert words in text(STUDY, **applies) and words not in text(STUDY, **does_not_apply)


def test_only_the_terms_that_occur_are_explained():
    study = text(STUDY | {"describe": True})
    assert "A mask is" in study and "The holdout is" in study
    assert not any(word in study.lower() for word in ("epsilon", "schema", "token", "survival"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"site_effect": True}, "(--site-effect), so masks hide only part"),
        ({"leave_site_out": True}, "not masked, because --leave-site-out"),
        ({"clients": 2}, "not masked, because masks need 3 to 100 sites, and the run has 2."),
    ],
)
def test_a_fit_says_why_the_server_sees_a_site_s_small_counts(settings, words):
    assert words in describe_fit_masks(Experiment.from_values(STUDY | settings))
    assert "does not hide them from the server" in text(STUDY | settings | {"describe": True})
    assert "does not hide them from the server" not in text(STUDY | {"describe": True})


def test_the_list_of_what_leaves_says_that_site_effects_weaken_the_masks():
    assert "For the fit, masked only in part, sums" in text(STUDY | {"site_effect": True})
    assert "For the fit, masked, sums" in text(STUDY)


def test_no_item_is_called_masked_unless_the_sites_exchange_keys():
    settings = STUDY | {"describe": True}
    for each in settings, settings | {"time": "days"}:
        assert "Random keys" in text(each) and "masked only if" not in text(each)
        items = dict(statement(each | {"dataset": "sites"}))["What leaves a site"]
        assert "Random keys" not in str(items)
        assert all("masked only if" in item for item in items if "masked" in item)


def test_the_summary_does_not_deny_the_masks_of_a_description():
    sections = dict(statement(STUDY | {"solver": "sgd", "describe": True}))
    assert "by outcome, masked." in str(sections["What leaves a site"])
    assert "hide from the server what each site sends to train the model" in sections["Summary"][3]
