"""A user's own model and images, through the commands."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

from fedloom.common.errors import InputError
from fedloom.common.models.initial_weights import load_initial_weights
from fedloom.common.models.user_models import build_user_model
from fedloom.common.safe_csv import csv_bytes
from fedloom.common.updates.weights import checksum
from fedloom.proto import federation_pb2 as pb
from support import ROOT, events, free_port, hashes, metrics
from support.federation import Federation, federate
from support.install import install
from support.pictures import NAMES, NET, fill
from support.tasks import ModelTask


@pytest.fixture
def net(tmp_path):
    (tmp_path / "my net.py").write_text(NET.format(width=8))
    return "my net.py:build"


@pytest.mark.slow
def test_three_private_folders_train_a_users_model_through_the_installed_package(
    fedloom, tmp_path, net
):
    untracked = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=untracked)
    program, port = install(source, tmp_path / "environment") / "fedloom", free_port()
    fill(tmp_path / "test", range(4), slice(120, 140))
    fill(tmp_path / "unseen", range(4), slice(140, 150))
    settings = f"--clients 3 --fraction 1 --rounds 12 --batch-size 8 --image-size 8 --port {port}"
    command = f"server {settings} --test-data test --linger 0 --out run".split()
    processes = [fedloom.execute(program, *command, "--model", net)]
    for index, classes in enumerate([(0, 1, 2), (2, 3), (1, 3, 0)]):
        home = tmp_path / f"home{index}"
        fill(home / "photos", classes, slice(40 * index, 40 * index + 40))
        (home / "copy.py").write_text(NET.format(width=8))
        command = f"client 127.0.0.1:{port} --local-data photos --model copy.py:build".split()
        processes.append(fedloom.execute(program, *command, cwd=home))
    for process in processes:
        process.wait()

    header, *rows = (tmp_path / "run/partition.csv").read_text("utf-8").splitlines()
    assert header == "shard,one,três,two,zero"
    assert sorted(row[2:] for row in rows) == ["0,40,40,0", "40,0,40,40", "40,40,0,40"]
    assert metrics(tmp_path / "run")[-1]["samples"] == "320"
    answers = json.loads(fedloom.execute(program, "predict", "run", "unseen", "--json").wait())
    right = [f"/{next(iter(a['probabilities']))}/" in a["image"] for a in answers]
    assert len(right) == 40 and sum(right) >= 36


def test_with_only_a_list_of_classes_the_holdouts_score_and_join_order_changes_no_bit(
    fedloom, tmp_path, net
):
    fill(tmp_path / "a", [0, 1], slice(30)), fill(tmp_path / "b", [1, 2, 3], slice(30, 50))
    (tmp_path / "wider.py").write_text(NET.format(width=9))
    settings = f"--classes {','.join(NAMES)} --clients 2 --rounds 3 --image-size 8 --linger 0"
    for order in "ab", "ba":
        client = f"client 127.0.0.1:{(port := free_port())}"
        server = fedloom.start(
            f"server {settings} --port {port} --report --out {order} --model", net
        )
        if order == "ab":
            refused = fedloom.start(f"{client} --local-data a --model wider.py:build").wait(2)
            assert "tensor conv.weight is float32 [9, 3, 3, 3], where the server's has" in refused
            assert "Name this machine's copy" in fedloom.start(f"{client} --local-data a").wait(2)
            assert "--local-data FOLDER" in fedloom.start(f"{client} --model", net).wait(2)
        for folder in order:
            fedloom.start(f"{client} --local-data {folder} --model", net).expect("Ready, with [45]")
        assert "holdout accuracy" in server.wait()
    assert hashes(tmp_path / "ab") == hashes(tmp_path / "ba")
    assert "conv.weight" in events(tmp_path / "ab", "leave")[0]["cause"]
    assert metrics(tmp_path / "ab")[-1]["holdout_clients"] == "2"
    assert (tmp_path / "ab/holdout.png").exists()
    assert "no test set" in fedloom.start("evaluate ab").wait(2)
    assert "on 60 images" in fedloom.start("evaluate ab --test-data a").wait()


def test_one_folder_is_split_alike_by_run_and_simulate_and_any_kept_round_is_scored(
    fedloom, tmp_path, net
):
    fill(tmp_path / "données", range(4), slice(50))
    (tmp_path / "run.toml").write_text(
        f"\ufeffdataset = 'données'\r\nmodel = '{net}'\r\nimage_size = 8\r\nclients = 3\r\n"
        "rounds = 5\r\nholdout = 0.2\r\nkeep_every = 2\r\nbatch_size = 8\r\n",
        encoding="utf-8",
    )
    for command in "run", "simulate":
        fedloom.start(f"{command} --config run.toml --out {command}").wait()
    rows = [row | {"seconds": 0} for row in metrics(tmp_path / "run")]
    assert rows == [row | {"seconds": 0} for row in metrics(tmp_path / "simulate")]

    best = max(range(6), key=lambda number: float(rows[number]["test_accuracy"]))
    for which, number in ("last", 5), ("2", 2), ("best", best):
        result = json.loads(fedloom.start(f"evaluate run --json --round {which}").wait())
        assert (result["round"], result["samples"]) == (number, 40)
        assert result["loss"] == pytest.approx(float(rows[number]["test_loss"]))
    assert "has kept round 0, 2" in fedloom.start("evaluate run --round 99").wait(2)
    (tmp_path / "my net.py").rename(tmp_path / "moved.py")
    assert "does not exist" in fedloom.start("predict run données/one/0.png").wait(2)
    line = fedloom.start("predict run données/one/0.png --top 1 --model moved.py:build").wait()
    assert line.startswith("données/one/0.png: one ") and line.count("%") == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def built(): pass", "has no function build. Did you mean built"),
        ("def build():\n    return 1 / 0", r"ZeroDivisionError: division by zero \(line 2\)"),
        ("def build(classes): pass", "missing 1 required"),
        ("def build(:", "SyntaxError"),
        ("def build(): return 3", "returns int"),
        ("def build(): return nn.Linear(5, 4)", "fails on images of 3x8x8"),
        ("def build(): return nn.Flatten()", r"with \[2, 192\], and there are 4 classes"),
    ],
)
def test_a_wrong_model_file_is_explained(tmp_path, source, message):
    (tmp_path / "net.py").write_text(f"{source}\nfrom torch import nn")
    with pytest.raises(InputError, match=message):
        build_user_model(f"{tmp_path}/net.py:build", (8, 8, 3), 4)


def test_a_model_comes_from_a_package_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "my_nets").mkdir()
    (tmp_path / "my_nets/small.py").write_text(NET.format(width=2))
    monkeypatch.chdir(tmp_path)
    assert build_user_model("my_nets.small:build", (8, 8, 3), 4).conv.out_channels == 2


def test_saved_weights_load_as_people_save_them(tmp_path):
    saved = nn.Linear(3, 1).state_dict()
    safetensors.torch.save_file(saved, tmp_path / "a.safetensors")
    torch.save(saved, tmp_path / "b.pt")
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{n}": t for n, t in saved.items()}}, tmp_path / "c"
    )
    for file in tmp_path.iterdir():
        load_initial_weights(model := nn.Linear(3, 1), file)
        assert checksum(model.state_dict()) == checksum(saved)
    with pytest.raises(InputError, match=r"weight is \[1, 3\], where the model has \[1, 4\]"):
        load_initial_weights(nn.Linear(4, 1), tmp_path / "b.pt")
    torch.save(nn.Linear(3, 1), tmp_path / "whole.pt")
    with pytest.raises(InputError, match="holds more than weights"):
        load_initial_weights(model, tmp_path / "whole.pt")


def backbone_and_head():
    return nn.Sequential(nn.Linear(3, 5000).requires_grad_(False), nn.Linear(5000, 1))


async def test_frozen_parameters_from_init_go_down_once_and_never_up(tmp_path):
    torch.manual_seed(0)  # An earlier test's clients may have left the state that these will leave.
    torch.save(start := backbone_and_head().state_dict(), init := tmp_path / "start.pt")
    settings = {
        "task": ModelTask(backbone_and_head, nn.functional.mse_loss),
        "init": init,
        "lr": 1e-5,
    }
    checkpoint = await federate(tmp_path / "run", rounds=3, **settings)
    assert checkpoint.metrics[0]["model_sha256"] == checkpoint.checksum(start)
    assert torch.equal(checkpoint.state.weights["0.weight"], start["0.weight"])
    head, backbone = 3 * 4 * 5001, 3 * 4 * 20_000  # bytes, for three clients
    for row, down in zip(checkpoint.metrics[1:], [head + backbone, head, head], strict=True):
        assert (row["bytes_down"], row["bytes_up"]) == pytest.approx((down, head), abs=2000)

    torch.save(backbone_and_head().state_dict(), init)
    with pytest.raises(InputError, match="began from other weights"):
        await federate(tmp_path / "run", rounds=4, **settings)
    init.unlink()
    assert (await federate(tmp_path / "run", rounds=4, **settings)).state.round == 4


async def test_holdout_scores_are_weighted_and_a_bad_one_is_left_out(tmp_path):
    async with (
        Federation(tmp_path, sizes=(20, 20, 20), holdout=0.01) as federation,
        federation.scripted() as a,
        federation.scripted() as b,
        federation.scripted() as c,
    ):
        for client in a, b, c:
            await client.upload(await client.request())
        for client, samples, name, loss in (a, 1, "loss", 6), (b, 3, "loss", 2), (c, 9, "=1+1", 0):
            await client.request()
            scores = pb.EvaluateResponse(samples=samples, scores={name: loss})
            await client.send(reply=pb.Reply(exchange=client.asked.exchange, evaluate=scores))
        row = (await federation.finish()).metrics[-1]
    assert (row["holdout_clients"], row["holdout_loss"]) == (2, (6 + 3 * 2) / 4)
    assert row["holdout_loss_std"] == pytest.approx(((9 + 3 * 1) / 4) ** 0.5)
    assert "refused the score" in federation.texts("refusal")[0]


def test_a_name_is_no_formula_in_a_spreadsheet():
    assert csv_bytes(["=cmd()", "@x", "cat"], [[-1.5, "+x", 2]]) == b"'=cmd(),'@x,cat\n-1.5,'+x,2\n"


def test_tensorboard_has_each_round_once_after_a_resume(fedloom, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for rounds in 1, 3:
        fedloom.start("simulate --dataset digits --tensorboard --out run --rounds", rounds).wait()
    scalars = (
        reader.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("test_loss")
    )
    losses = [float(row["test_loss"]) for row in metrics(tmp_path / "run")]
    assert [scalar.value for scalar in scalars] == pytest.approx(losses)
