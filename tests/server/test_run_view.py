"""The view of a run is the same whether the run is live or stored."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedloom import simulate
from fedloom.common.events import Event
from fedloom.common.tables.schema import ColumnSchema, Schema
from fedloom.lab.reports.runs import read_run
from fedloom.server.coordination.participation_record import ParticipationRecord
from fedloom.server.monitoring.status import view_of
from support import events
from support.federation import Federation
from support.views import make_view

ROWS = [{"round": n, "test_accuracy": 0.5, "holdout_accuracy": 0.9} for n in range(2)]


@pytest.mark.parametrize("settings", [{}, {"dp": "central", "dp_epsilon": 3}])
async def test_a_finished_run_has_the_same_view_as_its_folder(tmp_path, settings):
    async with Federation(tmp_path, rounds=2, **settings) as federation:
        await federation.clients(3)
        await federation.finish()
        live = view_of(federation.run)
    stored = read_run(tmp_path)
    for name in "outcome", "counts", "counted_by_round", "never_counted", "metrics", "withheld":
        assert getattr(live, name) == getattr(stored, name), name
    assert live.describe_result() == stored.describe_result()
    assert bool(stored.counted_by_round) == bool(stored.counts) == (not settings)


def test_an_early_stop_is_worded_from_the_kind_of_its_event():
    view = make_view({"rounds": 9}, [{"round": 0}, {"round": 1}], [Event("stop", "any text")])
    assert view.describe_result().startswith("Finished 1 round, as on_round asked.")
    with_plan = view.describe_result(with_planned_rounds=True)
    assert with_plan.startswith("Stopped early after 1 of 9 rounds, as on_round asked.")


def test_a_restarted_server_does_not_show_the_error_of_the_last_one():
    log = [Event("start", ""), Event("error", "Disk full.")]
    assert ParticipationRecord.replay(3, log).error == "Disk full."
    assert ParticipationRecord(3, False, log).error is None


def test_a_baseline_lists_no_site_as_never_counted(tmp_path):
    sites = {name: TensorDataset(torch.ones(4, 1), torch.ones(4, 1)) for name in "abc"}
    settings = {"centralised": True, "rounds": 1, "workers": 1, "report": False, "out": tmp_path}
    result = simulate(nn.Linear(1, 1), sites, sites["a"], loss=nn.MSELoss(), **settings)
    [finish] = events(tmp_path, "finish")
    assert "Never counted" not in finish["message"]
    assert finish["never_counted"] == result.never_counted == read_run(tmp_path).never_counted == {}


def test_a_baseline_of_an_earlier_release_lists_no_site_as_never_counted():
    finish = Event("finish", "", {"never_counted": {"a (shard 0)": "it was never sampled"}})
    assert make_view({"rounds": 1}, ROWS, [finish]).never_counted
    assert not make_view({"rounds": 1, "centralised": True}, ROWS, [finish]).never_counted


@pytest.mark.parametrize(("is_personal", "accuracy"), [(True, 0.9), (False, 0.5)])
def test_a_run_with_personal_models_is_judged_on_the_holdouts(is_personal, accuracy):
    view = make_view({"rounds": 1, "holdout": 0.2}, ROWS, has_personal_models=is_personal)
    assert view.final_score("accuracy") == accuracy


def test_the_advice_for_a_rare_first_class_can_be_pasted():
    target = ColumnSchema(name="state", kind="category", categories=("has CAD", "no CAD"))
    age = ColumnSchema(name="age", kind="number", mean=50, scale=10)
    schema = Schema(target=target, columns=(age,))
    view = make_view({}, [{"round": 1, "threshold": 0.9}], schema=schema)
    assert view.describe_threshold().endswith('add --positive "has CAD".')
