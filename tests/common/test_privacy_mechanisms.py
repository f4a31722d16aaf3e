"""The definitions of the privacy mechanisms: what each allows, shows and promises."""

import subprocess
import sys

import pytest

from fedloom.common.events import Event
from fedloom.common.privacy.mechanisms import privacy_of
from fedloom.common.settings import Experiment
from fedloom.common.statement.sections import EpsilonSpent, build_statement
from fedloom.common.statement.sent_items import RunFacts
from fedloom.server.privacy.redaction import Redactor

PERMISSIONS = {"sends_size", "sends_sums", "sends_metrics", "keeps_state", "seeds_from_data"}


@pytest.mark.parametrize(
    ("dp", "masks", "allowed"),
    [
        ("none", False, PERMISSIONS),
        ("none", True, PERMISSIONS - {"sends_metrics"}),
        ("central", False, {"seeds_from_data"}),
        ("local", False, {"keeps_state", "seeds_from_data"}),
        ("local", True, {"keeps_state", "seeds_from_data"}),
        ("record", False, {"sends_size", "keeps_state"}),
        ("record", True, {"sends_size", "keeps_state"}),
    ],
)
def test_a_client_may_do_only_what_every_mechanism_allows(dp, masks, allowed):
    experiment = Experiment.from_values({"dp": dp, "secure_aggregation": masks, "holdout": 0.2})
    privacy = privacy_of(experiment)
    assert {name for name in PERMISSIONS if getattr(privacy, name)} == allowed
    assert (privacy.adds_noise, privacy.masks_uploads) == (dp != "none", masks)
    assert experiment.receives_scores == privacy.sends_metrics


def test_central_dp_hides_whatever_is_not_listed_for_that_output():
    privacy = privacy_of(Experiment.from_values({"dp": "central"}))
    assert not privacy.may_show("a_new_column")
    assert privacy.may_show("shards", "status")  # There it is the number of all shards.

    redactor = Redactor(privacy)
    fields = {"round": 1, "test_auc": 0.9, "shards": [2], "a_new_field": 1}
    shown = redactor.event(Event("round", "text", fields))
    assert shown == Event("round", "text", {"round": 1, "test_auc": 0.9}) and shown.time == 0
    assert redactor.event(Event("a_new_kind", "text")) is None


@pytest.mark.parametrize(
    ("dp", "change"),
    [
        ("central", "Adding or removing one site"),
        ("local", "Any change to one site's data"),
        ("record", "Adding or removing one record"),
    ],
)
@pytest.mark.parametrize("is_seeded", [False, True])
def test_the_statement_says_what_epsilon_bounds_unless_the_noise_is_seeded(dp, change, is_seeded):
    spending = [EpsilonSpent("Each site", 1.0001, 1e-5)]
    experiment = Experiment.from_values({"dp": dp})
    statement = dict(
        build_statement(experiment, spending, is_seeded=is_seeded, num_records=9, facts=RunFacts())
    )
    meaning, spent = statement["Epsilon and delta"]
    assert meaning.startswith(change) and "at most 1.001" in spent
    [protected] = statement["What is protected"]
    assert ("protects nothing" in protected) == is_seeded
    assert any("receives the model" in line for line in statement["Who is trusted"]) == is_seeded


def test_the_definitions_do_not_import_torch():
    code = "import sys, fedloom.common.privacy.mechanisms; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
