"""A run resumes only with the code and the data that it began with."""

import shutil

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom
from fedloom.common.settings import MachineSettings, OutputSettings, ServerLimits
from fedloom.common.tasks.inferred_settings import resolve_settings
from fedloom.lab.inference.load import load
from fedloom.lab.run_setup import prepare_run
from support import hashes, own
from support.tables import clinics, patients, save, simulate

NET = """from torch import nn
def build():
    return nn.Sequential(nn.Flatten(), nn.{}, nn.Linear(64, 10))
"""
DIGITS = {"dataset": "digits", "model": "net.py:build", "clients": 2, "batch_size": 256}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)


def results_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def reversed_rows(columns):
    return {name: values[::-1] for name, values in columns.items()}


def test_an_edited_model_is_refused_by_name_and_nothing_is_lost(tmp_path):
    (tmp_path / "net.py").write_text(NET.format("ReLU()"))
    fedloom.simulate(**DIGITS, **own.QUIET, rounds=1, out="run")
    before = results_in(tmp_path / "run")
    (tmp_path / "net.py").write_text(NET.format("Sigmoid()"))
    with pytest.raises(fedloom.InputError, match=r"other code: net.py has changed.*another --out"):
        fedloom.simulate(**DIGITS, **own.QUIET, rounds=2, out="run")
    with pytest.raises(fedloom.InputError, match=r"net.py has changed.*with --model"):
        load(tmp_path / "run", {}).build(MachineSettings())
    load(tmp_path / "run", {"model": "net.py:build"}).build(MachineSettings())
    assert results_in(tmp_path / "run") == before

    (tmp_path / "moved.py").write_text(f"# As it was.\n{NET.format('ReLU()')}")
    moved = DIGITS | {"model": "moved.py:build"}
    assert len(fedloom.simulate(**moved, **own.QUIET, rounds=2, out="run").history) == 3


def test_without_out_edited_code_gets_a_new_folder_and_the_old_code_finds_its_own(tmp_path):
    def open_default_folder(layer):
        (tmp_path / "net.py").write_text(NET.format(layer))
        prepared = prepare_run(resolve_settings(DIGITS | {"device": "cpu"}, has_all_data=True))
        with prepared.open(OutputSettings(), ServerLimits()) as run:
            return run.folder.path, run.folder_note

    first, _ = open_default_folder("ReLU()")
    fedloom.simulate(**DIGITS, **own.QUIET, rounds=1, out=first)
    second, note = open_default_folder("Sigmoid()")
    assert second.name == f"{first.name}_v2" and "net.py has changed" in note
    fedloom.simulate(**DIGITS, **own.QUIET, rounds=1, out=second)
    assert open_default_folder("Sigmoid()") == (second, "")
    assert open_default_folder("ReLU()") == (first, "")
    assert open_default_folder("Softsign()")[0].name == f"{first.name}_v3"


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"model": lambda: nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))}, "model"),
        ({"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, "loss"),
        ({"train": own.sites(x=own.X + 1)}, "training data"),
        ({"test": TensorDataset(own.X[:50], own.Y[:50])}, "test set"),
    ],
)
def test_a_program_that_names_its_folder_is_refused_other_objects(changed, message):
    own.simulate(rounds=1, out="run")
    with pytest.raises(fedloom.InputError, match=f"{message} has changed"):
        own.simulate(out="run", **changed)


def test_a_program_without_a_seed_resumes_although_its_first_weights_differ():
    for rounds in 1, 2:
        torch.seed()
        result = own.simulate(own.net(), rounds=rounds, out="run")
    assert len(result.history) == 3


def test_code_that_failed_in_the_first_round_may_be_corrected():
    def broken(model, data, local):
        raise ValueError

    def fit(model, data, local):
        model[0].bias.data += 1

    with pytest.raises(fedloom.FedloomError):
        own.simulate(fit=broken, out="run")
    assert hashes(own.simulate(fit=fit, out="run").folder) == hashes(own.simulate(fit=fit).folder)


def test_a_resumed_run_never_mixes_two_test_sets(tmp_path):
    sites, test = clinics(tmp_path / "clinics"), save(tmp_path / "test.csv", patients(40, 9))
    simulate(sites, "run", test_data=test, rounds=1)
    save(test, patients(40, 10))
    with pytest.raises(fedloom.InputError, match=r"the test set in .*test.csv has changed"):
        simulate(sites, "run", test_data=test)


@pytest.mark.parametrize("dataset", ["clinics", "clinics/a.csv"])
def test_tables_that_are_sorted_saved_again_or_moved_still_resume(tmp_path, dataset):
    clinics(tmp_path / "clinics")
    settings = {"holdout": 0.2, "clients": 3}
    simulate(dataset, "run", test_data=save(tmp_path / "t.csv", patients(40, 9)), **settings)
    shutil.move(tmp_path / "clinics", tmp_path / "old-clinics")
    save(tmp_path / "old-clinics/a.csv", reversed_rows(patients(90, 0)), lineterminator="\n")
    test = save(tmp_path / "test.csv", reversed_rows(patients(40, 9)), delimiter=";")
    result = simulate(f"old-{dataset}", "run", test_data=test, rounds=3, **settings)
    assert len(result.history) == 4
