"""Which parts of a run can be combined, against tables that are stated by hand."""

import itertools

import pytest

import fedloom
from fedloom.common.combination_checks import check_parts, check_settings, unused_settings
from fedloom.common.errors import InputError
from fedloom.common.settings import (
    CLIENT_GROUPS,
    SERVER_GROUPS,
    SIMULATION_GROUPS,
    Experiment,
    setting_names,
)
from fedloom.common.traits import PartTraits, Trait, refuse_conflicts
from fedloom.lab.reports.runs import read_run
from support.own import simulate

LOCAL_DP = {"dp": "local", "dp_epsilon": 1}
CHOICES = {
    "fedprox": {"strategy": "fedprox"},
    "fedadam": {"strategy": "fedadam"},
    "scaffold": {"strategy": "scaffold"},
    "fednova": {"strategy": "fednova"},
    "feddyn": {"strategy": "feddyn"},
    "moon": {"strategy": "moon"},
    "ditto": {"strategy": "ditto"},
    "central": {"dp": "central", "dp_epsilon": 1},
    "local": LOCAL_DP,
    "record": {"dp": "record", "dp_epsilon": 1},
    "masks": {"secure_aggregation": True},
    "median": {"aggregator": "median"},
    "int8": {"compress": "int8"},
    "topk": {"compress": "topk"},
    "buffer": {"buffer": 3},
    "by-loss": {"select": "loss"},
    "clock": {"speed_spread": 1},
    "alie": {"attack": "alie"},
    "label-flip": {"attack": "label-flip"},
    "personal": {"personal": "fc2"},
    "adam": {"optimizer": "adam"},
    "bf16": {"precision": "bf16"},
    "batch-norm": {"model": "resnet18"},
    "holdout": {"holdout": 0.1},
    "baseline": {"centralised": True},
}
# Each choice, and those that it is refused with. Every other pair is accepted.
CONFLICTS = {
    "central": (
        "scaffold fednova feddyn moon ditto masks median topk buffer by-loss clock alie personal "
        "batch-norm holdout"
    ),
    "local": "scaffold fednova feddyn buffer by-loss batch-norm holdout",
    "record": "scaffold fednova feddyn buffer by-loss batch-norm holdout bf16",
    "masks": "median int8 topk buffer by-loss alie holdout",
    "median": "scaffold fednova feddyn",
    "buffer": "scaffold fednova feddyn by-loss",
    "fednova": "int8 topk adam",
    "scaffold": "adam",
    "ditto": "personal",
    "baseline": (
        "central local record masks median int8 topk buffer by-loss clock alie label-flip personal "
        "adam holdout"
    ),
}


def is_refused(check, *arguments, **keywords):
    try:
        check(*arguments, **keywords)
    except InputError:
        return True
    return False


def test_exactly_the_stated_pairs_are_refused():
    refused = {
        frozenset((a, b))
        for a, b in itertools.combinations(CHOICES, 2)
        if not CHOICES[a].keys() & CHOICES[b].keys()
        and is_refused(check_settings, CHOICES[a] | CHOICES[b], setting_names(SIMULATION_GROUPS))
    }
    assert refused == {frozenset((a, b)) for a in CONFLICTS for b in CONFLICTS[a].split()}


@pytest.mark.parametrize(
    ("hook", "conflicts"),
    [
        ("step", ""),
        ("revise", ""),
        ("penalty", ""),
        ("finish", "central"),
        ("personal", "central"),
        ("extras", "central local record median buffer"),
        ("aggregate", "central masks median"),
        ("select", "central masks buffer by-loss"),
    ],
)
def test_a_users_strategy_gets_its_traits_from_the_hooks_that_it_overrides(hook, conflicts):
    strategy = type("Mine", (fedloom.FedAvg,), {hook: lambda *_: None})()
    refused = {
        name
        for name, values in CHOICES.items()
        if "strategy" not in values
        and name != "baseline"
        and is_refused(
            check_parts,
            Experiment.from_values({"strategy": "own", "compare_alone": True} | values),
            strategy,
        )
    }
    assert refused == set(conflicts.split())


def test_a_refusal_names_both_parts_the_reason_and_what_to_do():
    with pytest.raises(InputError) as error:
        check_settings({"strategy": "scaffold", **LOCAL_DP})
    assert str(error.value) == (
        "strategy scaffold overrides extras, and so uploads more than the update, "
        "which is not possible with dp local: dp covers only the update, not the extras. Choose "
        "another strategy."
    )


def test_a_part_may_forbid_its_own_trait_in_others():
    forbids = {Trait.CHOOSES_CLIENTS: "only one can."}
    first = PartTraits("first", {Trait.CHOOSES_CLIENTS}, forbids)
    refuse_conflicts([first])
    with pytest.raises(InputError, match=r"second chooses .* with first: only one can"):
        refuse_conflicts([first, PartTraits("second", {Trait.CHOOSES_CLIENTS})])


@pytest.mark.parametrize(
    ("name", "value", "unread_with", "read_with"),
    [
        ("mu", 0.5, {"strategy": "fedadam"}, {"strategy": "feddyn"}),
        ("server_tau", 1, {"strategy": "fedavgm"}, {"strategy": "fedyogi"}),
        ("server_lr", 2, {}, {"strategy": "never_imported.py:Mine"}),
        ("momentum", 0.5, {"optimizer": "adam"}, {}),
        ("client_dropout", 0.1, {"buffer": 3}, {}),
        ("flip", True, {"target": "y"}, {}),
        ("norm_layer", "group", {"model": "net.py:build"}, {"model": "torchvision/resnet18"}),
        ("holdout", 0.1, {"centralised": True}, {}),
    ],
)
def test_the_refusal_and_the_report_agree_on_what_has_an_effect(
    name, value, unread_with, read_with
):
    with pytest.raises(InputError, match=f"{name} has no effect with"):
        check_settings(unread_with | {name: value})
    assert name in unused_settings(Experiment.from_values(unread_with))
    check_settings(read_with | {name: value})
    assert name not in unused_settings(Experiment.from_values(read_with))


def test_a_sweep_may_fix_alpha_while_it_varies_the_partition():
    values = {"partition": "iid", "alpha": 0.1}
    check_settings(values)
    assert "alpha" in unused_settings(Experiment.from_values(values))


def test_a_client_does_not_judge_settings_that_only_its_server_has():
    check_settings({"strategy": "any name", "columns": "a,b"}, setting_names(CLIENT_GROUPS))
    # A client is not sent compare_alone, without which a server refuses this holdout.
    experiment = Experiment.from_values({"holdout": 0.2, **LOCAL_DP})
    assert is_refused(check_parts, experiment, fedloom.FedAvg())
    assert not is_refused(check_parts, experiment, fedloom.FedAvg(), on_client=True)


def test_a_server_with_a_task_may_admit_named_clients_only():
    values = {"task": "task.py", "named_only": True}
    check_settings(values, setting_names(SERVER_GROUPS))
    check_settings(values | {"start_method": "spawn"})  # as checked again once the task is read


def test_the_baseline_command_refuses_an_attack(fedloom):
    assert "no clients" in fedloom.start("baseline --dataset digits --attack noise").wait(2)


def test_patience_is_refused_if_no_personal_model_would_ever_be_scored():
    with pytest.raises(InputError, match=r"patience needs scores.*personal"):
        simulate(personal="2", patience=1, **LOCAL_DP)
    check_settings({"personal": "2", "patience": 1})
    check_settings({"patience": 1, **LOCAL_DP})


def test_a_server_refuses_fit_with_a_strategy_that_changes_each_step(fedloom, tmp_path):
    (tmp_path / "task.py").write_text(
        "import torch\n"
        "def model(): return torch.nn.Linear(2, 2)\n"
        "def data(path): raise AssertionError\n"
        "def fit(model, data, local): pass\n"
    )
    output = fedloom.start("server --task task.py --strategy fedprox --port 0").wait(2)
    assert "fedprox" in output and "fedloom's own loop" in output
    assert not (tmp_path / "runs").exists()


def test_a_run_records_that_a_users_strategy_trains_personal_models():
    class Mine(fedloom.FedAvg):
        def personal(self, local):
            return fedloom.Correction(offset=-0.1 * local.start, pull=0.1)

    result = simulate(strategy=Mine(), compare_alone=True)
    assert read_run(result.folder).is_personal
    assert not read_run(simulate(compare_alone=True).folder).is_personal
