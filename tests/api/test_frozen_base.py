"""A user's own model with a frozen base."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
from torch import nn

import fedloom
from fedloom.common.output_folder import OutputFolder
from fedloom.common.updates.weights import checksum
from fedloom.server.storage import result_files
from fedloom.server.storage.checkpoint import load_checkpoint
from support import free_port, own


def based():
    base = nn.Sequential(nn.Linear(6, 50_000), nn.BatchNorm1d(50_000), nn.AdaptiveAvgPool1d(8))
    base[1].running_mean.normal_()
    return nn.Sequential(base.requires_grad_(False).eval(), nn.Linear(8, 3))


def test_a_frozen_batch_norm_in_eval_keeps_its_statistics_even_under_dp(tmp_path):
    model, noise = based(), {"dp": "central", "dp_noise_multiplier": 0.01}
    result = own.simulate(model, out=tmp_path / "run", **noise)
    assert checksum(result.model[0].state_dict()) == checksum(model[0].state_dict())
    saved = safetensors.torch.load_file(tmp_path / "run/model.safetensors")
    assert checksum(saved) == checksum(result.model.state_dict()) != checksum(model.state_dict())
    with pytest.raises(fedloom.InputError, match="dp cannot protect the buffer"):
        own.simulate(model.train(), out=tmp_path / "training", **noise)


def test_the_models_file_is_replaced_whole_so_a_reader_keeps_the_model_that_it_opened(tmp_path):
    base = {"base": torch.randn(300_001), "count": torch.tensor(3), "flag": torch.tensor([True])}
    path = tmp_path / "model.safetensors"
    writer = result_files.LatestModelWriter(OutputFolder(tmp_path, "", is_private=False), path.name)

    def write(n):
        head = {"a": torch.randn(3), "steps": torch.tensor(n), "z": torch.randn(2, 2).half()}
        writer.write(weights := base | head | {"empty": torch.zeros(0)}, frozenset(base))
        assert checksum(safetensors.torch.load_file(path)) == checksum(weights)
        assert writer.is_due
        return checksum(weights)

    write(1)
    opened = write(2)
    with path.open("rb", buffering=0) as reader:
        first_half = reader.read(path.stat().st_size // 2)
        write(3)
        assert checksum(safetensors.torch.load(first_half + reader.read())) == opened
    os.link(path, backup := tmp_path / "backup")
    write(4)
    assert safetensors.torch.load_file(backup)["steps"] == 3
    path.write_bytes(b"damaged")
    write(5)


@pytest.mark.parametrize("fails", [False, True], ids=["finished", "failed"])
def test_a_large_base_is_not_written_in_every_round_and_the_last_model_is(
    tmp_path, monkeypatch, fails
):
    monkeypatch.setattr(result_files, "LARGE_FROZEN_BYTES", 1 << 20)
    monkeypatch.setattr(result_files, "MAX_WRITING_SHARE", 1e-9)
    path, seen = tmp_path / "run/model.safetensors", []

    def on_round(row):
        seen.append(checksum(safetensors.torch.load_file(path)))
        if fails and row["round"] == 2:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        own.simulate(based(), out=tmp_path / "run", rounds=3, on_round=on_round)
    assert len(seen) > 1 and len(set(seen)) == 1
    last = checksum(load_checkpoint(tmp_path / "run").state.weights)
    assert checksum(safetensors.torch.load_file(path)) == last != seen[0]


def test_a_client_keeps_a_base_across_runs_and_does_without_a_damaged_one(tmp_path):
    model, quiet = based(), {"verbose": False, "device": "cpu"}

    def first_broadcast(out):
        port, kept = free_port(), {"cache_dir": tmp_path / "cache", "state_dir": tmp_path / "state"}
        settings = {"clients": 1, "rounds": 1, "linger": 0, "dashboard": False, "report": False}
        with ThreadPoolExecutor() as threads:
            threads.submit(fedloom.join, f"127.0.0.1:{port}", based(), own.DATA, **kept, **quiet)
            result = fedloom.serve(
                model, own.DATA, port=port, out=tmp_path / out, **settings, **quiet
            )
        return result.history[1]["bytes_down"], own.bits(result)

    first, second = first_broadcast("one"), first_broadcast("two")
    assert first[0] > 2_000_000 > 1000 > second[0] and first[1] == second[1]
    [file] = (tmp_path / "cache/bases").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"1234")
    assert first_broadcast("three") == first


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_an_optimiser_by_name_is_pytorchs(tmp_path, name):
    kind, rates = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name], {"lr": 0.02}
    named = own.simulate(optimizer=name, weight_decay=0.1, **rates, out=tmp_path / "named")
    given = own.simulate(
        optimizer=lambda p: kind(p, weight_decay=0.1, **rates), out=tmp_path / "own"
    )
    assert own.bits(named) == own.bits(given)
