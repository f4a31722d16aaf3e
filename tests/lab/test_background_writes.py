"""A simulation stores its checkpoints while later rounds train, where a round can be repeated."""

import errno
import itertools
import threading

import pytest
import safetensors.torch

import fedloom
from fedloom.common.errors import FedloomError
from fedloom.common.updates.weights import checksum
from fedloom.server.jobs.training import TrainingJob
from fedloom.server.storage import background_writer
from fedloom.server.storage.checkpoint import MetricsHistoryWriter, load_checkpoint
from fedloom.server.storage.run_folder import RunFolder
from support import hashes, metrics

QUICK = {"dataset": "digits", "model": "linear", "clients": 4, "batch_size": 200, "workers": 1}
QUICK |= {"rounds": 6, "verbose": False}


@pytest.fixture
def saved_rounds(monkeypatch):
    """Record the round of each checkpoint that is saved, on a disk that waits as long as it may."""
    rounds, save = [], RunFolder.save

    def recording(folder, checkpoint):
        rounds.append(checkpoint.state.round)
        save(folder, checkpoint)

    monkeypatch.setattr(RunFolder, "save", recording)
    monkeypatch.setattr(background_writer, "MIN_INTERVAL", 1000)
    monkeypatch.setattr(background_writer, "MAX_LAG", 1000)
    return rounds


def test_rounds_that_are_stored_together_keep_their_rows_and_models(tmp_path, saved_rounds):
    class Unlearns(fedloom.FedAvg):
        def step(self, state, average):
            return average.delta * (1 if average.round <= 4 else -2), state

    fedloom.simulate(**QUICK, strategy=Unlearns(), lr=0.1, keep_every=1, out=tmp_path)
    assert saved_rounds == [0, 1, 6]
    rows = metrics(tmp_path)
    kept = sorted((tmp_path / "models").glob("round-*"))
    assert [checksum(safetensors.torch.load_file(path)) for path in kept] == hashes(tmp_path)
    best = max(rows, key=lambda row: float(row["test_accuracy"]))
    assert int(best["round"]) not in saved_rounds
    best_model = safetensors.torch.load_file(tmp_path / "models/best.safetensors")
    assert checksum(best_model) == best["model_sha256"]


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "scaffold"},
        pytest.param({"dp": "central", "dp_noise_multiplier": 1}, marks=pytest.mark.slow),
        {"secure_aggregation": True, "fraction": 1},
        {"on_round": lambda row: None},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_runs_store_every_round(tmp_path, saved_rounds, settings):
    fedloom.simulate(**QUICK | settings | {"rounds": 3}, out=tmp_path)
    assert set(saved_rounds) == {0, 1, 2, 3}


def test_training_waits_for_a_disk_that_is_too_far_behind(tmp_path, saved_rounds, monkeypatch):
    monkeypatch.setattr(background_writer, "MAX_LAG", 0)
    fedloom.simulate(**QUICK, out=tmp_path)
    assert max(b - a for a, b in itertools.pairwise(saved_rounds)) == 2


def test_a_round_trains_while_an_earlier_one_is_written(tmp_path, saved_rounds, monkeypatch):
    has_trained = threading.Event()
    save, report = RunFolder.save, TrainingJob.report

    def slow_save(folder, checkpoint):
        assert checkpoint.state.round != 1 or has_trained.wait(60)
        save(folder, checkpoint)

    async def noting_report(job, state, events):
        if state.model.round == 3:
            has_trained.set()
        await report(job, state, events)

    monkeypatch.setattr(RunFolder, "save", slow_save)
    monkeypatch.setattr(TrainingJob, "report", noting_report)
    fedloom.simulate(**QUICK, out=tmp_path)
    assert saved_rounds == [0, 1, 6]


def test_a_run_that_fails_stores_its_last_good_round(tmp_path, saved_rounds):
    class Diverges(fedloom.FedAvg):
        def step(self, state, average):
            state.setdefault("rounds", average.delta.new_zeros(1)).add_(1)  # It works in place.
            return average.delta / (average.round != 5), state

    with pytest.raises(FedloomError, match="stops with the model of round 4"):
        fedloom.simulate(**QUICK, strategy=Diverges(), out=tmp_path)
    state = load_checkpoint(tmp_path).state
    assert (state.round, state.strategy["rounds"].item(), len(metrics(tmp_path))) == (4, 4, 5)


def test_a_failed_write_stops_the_run(tmp_path, monkeypatch):
    write = MetricsHistoryWriter.write

    def full_after_round_0(writer, rows):
        if rows:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(writer, rows)

    monkeypatch.setattr(MetricsHistoryWriter, "write", full_after_round_0)
    with pytest.raises(FedloomError, match="Free some space"):
        fedloom.simulate(**QUICK | {"rounds": 100_000}, out=tmp_path)
    assert load_checkpoint(tmp_path).state.round == 0
