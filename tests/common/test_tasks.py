"""Choosing a run's task, and the spec from which every machine builds the same one."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedloom.common.errors import FedloomError, InputError
from fedloom.common.messages import decode_settings, encode_settings
from fedloom.common.settings import Experiment
from fedloom.common.tasks.data import LoadOptions
from fedloom.common.tasks.registry import choose_task, create_task, rebuild_task
from fedloom.common.tasks.spec import TaskSpec
from fedloom.common.tasks.user_code import UserCode
from fedloom.lab.simulation.work_items import WorkerSetup, new_trainer

MODEL = UserCode(lambda: nn.Linear(2, 2))
MODEL_AND_DATA = MODEL.with_data(TensorDataset(torch.zeros(4, 2), torch.arange(4) % 2), None)


@pytest.fixture
def table(tmp_path):
    rows = (f"{row // 3},{'yes' if row % 2 else 'no'}\n" for row in range(60))
    (path := tmp_path / "secret-folder.csv").write_text("age,ill\n" + "".join(rows))
    return path


@pytest.mark.parametrize(
    ("settings", "code", "expected"),
    [
        ({}, UserCode(), "ImageTask"),
        ({"dataset": "digits"}, MODEL, "ImageTask"),
        ({"classes": "cat,dog"}, MODEL, "ImageTask"),
        ({"dataset": "private"}, MODEL, "CustomTask"),
        ({"dataset": "private"}, MODEL_AND_DATA, "CustomTask"),
        ({"pretrained": "timm/resnet18"}, UserCode(), "PretrainedImageTask"),
        ({"target": "ill"}, UserCode(), "TableTask"),
        ({"schema": Path("schema.toml")}, UserCode(), "TableTask"),
        ({"target": "ill", "text": "note", "pretrained": "bert"}, UserCode(), "TextTask"),
    ],
)
def test_the_settings_and_the_code_choose_the_task(settings, code, expected):
    assert choose_task(Experiment.from_values(settings), code).__name__ == expected


def test_a_client_follows_the_servers_choice_unless_it_supplies_data_in_code():
    experiment = Experiment.from_values({"dataset": "private"})
    assert choose_task(experiment, MODEL, "ImageTask").__name__ == "ImageTask"
    assert choose_task(experiment, MODEL_AND_DATA, "ImageTask").__name__ == "CustomTask"


def test_a_client_refuses_a_task_that_it_lacks_and_a_garbled_spec():
    with pytest.raises(InputError, match=r"os\.system, which this fedloom lacks"):
        choose_task(Experiment.from_values({}), UserCode(), "os.system")
    with pytest.raises(FedloomError, match="description of its task is invalid"):
        TaskSpec.decode('{"kind": 3}')


def test_a_client_builds_the_servers_model_from_a_spec_that_names_no_path(table):
    experiment = Experiment.from_values({"dataset": str(table), "target": "ill", "clients": 2})
    server = create_task(experiment)
    sent = server.spec.encode()
    assert table.stem not in sent

    settings = decode_settings(encode_settings(experiment))
    client = rebuild_task(settings, TaskSpec.decode(sent), UserCode())
    assert type(client) is type(server) and list(client.classes) == ["no", "yes"]
    torch.testing.assert_close(*(task.initial_model(1).state_dict() for task in (client, server)))


def test_private_tables_give_a_complete_task_only_with_a_schema(table, machine):
    waiting = create_task(Experiment.from_values({"target": "ill", "clients": 2}))
    assert waiting.needs_schema
    assert waiting.load_server_data(LoadOptions(machine)).counts == {"samples": [0, 0]}

    settings = {"dataset": str(table), "target": "ill", "clients": 2}
    task = waiting.with_schema(create_task(Experiment.from_values(settings)).spec.schema)
    assert not task.needs_schema
    assert task.load_server_data(LoadOptions(machine)).counts == {"no": [0, 0], "yes": [0, 0]}


def test_a_worker_accepts_a_collate_that_is_meant_for_the_servers_test_set(machine):
    """A worker gets the user's code without the test set."""
    code = UserCode(collate=list)
    setup = WorkerSetup.of(Experiment.from_values({"dataset": "digits"}), machine, code)
    assert new_trainer(setup, setup.load_with(code)).model.parameters
    with pytest.raises(InputError, match="collate is for your own data"):
        create_task(setup.experiment, code).load_server_data(LoadOptions(machine))
