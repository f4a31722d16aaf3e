"""Flags, variables and config files, and the one-line errors for wrong ones."""

import socket
import subprocess
import sys

import pytest

from fedloom.common.combination_checks import check_settings
from fedloom.common.errors import InputError
from fedloom.common.settings import ALL_GROUPS, Experiment, config


def gather(tmp_path, content, **flags):
    (file := tmp_path / "réglages.toml").write_bytes(content)
    values = config.gather(ALL_GROUPS, flags, file)
    check_settings(values)
    return values


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLOOM_LR", "0.2")
    monkeypatch.setenv("FEDLOOM_LOCAL_EPOCHS", "2")
    monkeypatch.setenv("FEDLOOM_ROUNDS", "")
    values = gather(tmp_path, b"lr = 0.1\nlocal_epochs = 1\nrounds = 7", lr="0.3")
    assert (values["lr"], values["local_epochs"], values["rounds"]) == (0.3, 2, 7)


def test_a_file_from_notepad_reads_like_a_clean_one(tmp_path):
    values = gather(tmp_path, "\ufeffalpha = 1\r\nout = 'C:\\résultats'\r\n".encode())
    assert (values["alpha"], str(values["out"])) == (1, "C:\\résultats")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"local-epochs = 2", "local-epochs in .* is not a setting. Did you mean local_epochs"),
        (b"LR = 2", "Did you mean lr"),
        (b"rounds = true", "rounds in .* is True, but it is not a switch"),
        (b"rounds = 2.5", "rounds in .* is 2.5: should be a valid integer"),
        (b"lr = nan", "lr in .* is nan"),
        (b"lr = 0,1", "not valid TOML.*line 1"),
        ("lr = 1".encode("utf-16"), "not UTF-8"),
        (b"clients = 2\nmin_clients = 3", "min_clients is 3, but there are only 2 clients"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        gather(tmp_path, content)


def test_the_folder_name_follows_every_experiment_setting_but_rounds():
    def name(**values):
        return Experiment.from_values(values).folder_name()

    # Pinned: if this name changed, users' runs would no longer be found.
    assert name() == "cifar10_a0.5_f0.5_lr0.01_s42_c7bb06"
    assert name() == name(rounds=99, port=1, model="small-cnn", min_clients=2, lr=0.01)
    assert len({name(), name(momentum=0.8), name(clients=9), name(model="mlp")}) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --fraction 1.5", "--fraction is '1.5': should be less than or equal to 1"),
        (
            "run --dataset cifar",
            "no folder and none of cifar10, mnist, fashion-mnist, digits. Did you mean cifar10?",
        ),
        ("run --model vit", "or a function as in my_net.py:build"),
        ("run --classes cat,dog", "Private data is with its owners"),
        ("server --classes cat,Cat", "two or more different names"),
        ("server --dataset digits --image-size 64", "image_size is for your own images"),
        ("server --classes a,b --share-data", "only a built-in, public data set"),
        ("run --local-epoch 2", "Did you mean --local-epochs?"),
        ("run --config nowhere.toml", "Cannot read nowhere.toml"),
        ("run --data-dir nowhere", "data_dir nowhere does not exist"),
        ("run --device tpu", "device is 'tpu'"),
        ("run --clients 5000", "at most 256 processes"),
        ("run --dataset digits --clients 20 --min-samples 100", "need 2,000 samples"),
        ("run --port {port}", "is in use"),
        ("server --port {port}", "is in use"),
        ("client --lr 0.1", "client has no option --lr"),
    ],
)
def test_wrong_input_is_one_line_and_status_2_before_any_client(
    fedloom, tmp_path, arguments, message
):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        [line] = fedloom.start(arguments.format(port=taken.getsockname()[1])).wait(2).splitlines()
    assert message in line
    assert not (tmp_path / "runs").exists()


def test_help_imports_no_torch_and_shows_only_the_commands_own_settings():
    command = [sys.executable, "-X", "importtime", "-m", "fedloom", "client", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "pydantic" in result.stderr and "torch" not in result.stderr
    assert "--invite-file" in result.stdout and "--alpha" not in result.stdout


def test_no_worker_is_replaced_while_the_command_exits():
    """A pool's thread starts a new worker when one dies, and the exit kills them all."""
    program = """
import multiprocessing
from fedloom.cli import exiting

def replace_worker():
    try:
        multiprocessing.get_context("spawn").Process(target=print).start()
    except AssertionError:
        print("not started")

exiting.terminal.restore = replace_worker  # This is called after the workers have been killed.
exiting.exit_now(130)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (130, "not started\n", "")
