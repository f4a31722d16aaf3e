"""What the Ray pool asks of Ray, with a stand-in for it. `test_simulation.py` runs a real one."""

import pickle
import socket
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fedloom.common.errors import FedloomError, InputError
from fedloom.common.federation import PartialSum
from fedloom.common.settings import Experiment, MachineSettings
from fedloom.common.updates.layout import BLOCK
from fedloom.lab.simulation.ray_pool import RayPool
from fedloom.lab.simulation.work_items import WorkerSetup
from fedloom.server.aggregation.update_metrics import add_to_drift, client_drift

ADDRESS = "127.0.0.1:6379"
MIXED = [{"CPU": 8.0}, {"CPU": 4.0, "GPU": 2.0}]


class FakeRay:
    def __init__(self):
        self.resources, self.sent, self.dialled = [{"CPU": 8.0}], [], []
        # Earlier tests may have imported a user's modules, which the pool registers here.
        self.cloudpickle = SimpleNamespace(register_pickle_by_value=lambda module: None)

    def init(self, address, **options):
        self.address = address

    def nodes(self):
        return [{"Alive": True, "Resources": each} for each in self.resources]

    def put(self, value):
        self.sent.append(pickle.dumps(value.source))
        return value

    def remote(self, **options):
        self.options = options

        async def call(function, job, material):
            self.sent.append(pickle.dumps(job))
            self.answered = function(job, material)
            return self.answered

        return lambda function: SimpleNamespace(remote=lambda *given: call(function, *given))

    def shutdown(self):
        self.address = None


@pytest.fixture
def ray(monkeypatch):
    fake = FakeRay()

    def dial(where, timeout):
        fake.dialled.append(where)
        return SimpleNamespace(close=int)

    monkeypatch.setitem(sys.modules, "ray", fake)
    monkeypatch.setattr(socket, "create_connection", dial)
    return fake


@dataclass
class Echo:
    setup: WorkerSetup

    def __call__(self, material):
        return self.setup


@pytest.mark.parametrize(
    ("resources", "device", "gpus", "size", "in_job"),
    [
        (MIXED, "auto", 1, 2, "auto"),
        (MIXED, "cuda:1", 1, 2, "cuda"),
        (MIXED, "cpu", 0, 12, "cpu"),
        (MIXED[:1], "auto", 0, 8, "cpu"),
    ],
)
async def test_a_job_reserves_the_gpu_that_it_uses(
    ray, machine, resources, device, gpus, size, in_job
):
    ray.resources, machine = resources, machine.model_copy(update={"device": device})
    pool = RayPool(ADDRESS, None, machine)
    setup = await pool.run(
        Echo(WorkerSetup.of(Experiment.from_values({"dataset": "digits"}), machine))
    )
    assert (ray.options["num_gpus"], pool.size, setup.machine.device) == (gpus, size, in_job)


def test_a_cluster_without_gpus_is_refused_for_cuda_and_left(ray):
    with pytest.raises(InputError, match="no room"):
        RayPool(ADDRESS, None, MachineSettings(device="cuda"))
    assert ray.address is None


@pytest.mark.parametrize(
    ("given", "passed", "port"),
    [
        (ADDRESS, ADDRESS, 6379),
        ("ray://127.0.0.1", "ray://127.0.0.1:10001", 10001),
        ("ray://127.0.0.1:20001", "ray://127.0.0.1:20001", 20001),
    ],
)
def test_addresses_have_rays_own_default_port(ray, given, passed, port):
    RayPool(given, None, MachineSettings())
    assert (ray.address, ray.dialled) == (passed, [("127.0.0.1", port)])


def test_the_wrong_kind_of_address_is_told_the_right_ones(ray):
    def no_node_here(**options):
        raise ConnectionError(f"Failed to connect to Ray cluster at {ADDRESS}")

    ray.init = no_node_here
    for address in ADDRESS, "http://127.0.0.1:8265":
        with pytest.raises(FedloomError, match="ray://HOST:10001 on any other"):
            RayPool(address, None, MachineSettings())


async def test_no_path_of_one_system_is_sent_to_the_nodes(ray, machine, monkeypatch):
    setup = WorkerSetup.of(
        Experiment.from_values({"dataset": "digits", "init": "first.pt"}), machine
    )
    material = setup.load_data()
    material = replace(
        material,
        source=replace(
            material.source, dataset=replace(material.source.dataset, root=Path("photos"))
        ),
    )
    monkeypatch.setattr(WorkerSetup, "load_data", lambda self: material)

    assert await RayPool(ADDRESS, None, machine).run(Echo(setup)) == setup
    native = type(Path()).__name__.encode()
    assert native in pickle.dumps(setup)
    assert [native in message for message in ray.sent] == [False, False]


@dataclass
class Summing(Echo):
    def __call__(self, material):
        drift = PartialSum()
        add_to_drift(drift, torch.ones(8 * BLOCK, dtype=torch.float64) / 2**20, 8 * BLOCK)
        return drift


async def test_a_partial_sum_comes_back_at_its_own_size(ray, machine):
    job = Summing(WorkerSetup.of(Experiment.from_values({"dataset": "digits"}), machine))
    drift = await RayPool(ADDRESS, None, machine).run(job)
    assert len(ray.answered) == pytest.approx(4 * 8 * BLOCK, rel=0.01)
    add_to_drift(drift, torch.zeros(8 * BLOCK, dtype=torch.float64), 8 * BLOCK)
    assert client_drift(drift) == pytest.approx((8 * BLOCK) ** 0.5 / 2**20)
