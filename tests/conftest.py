import asyncio
import inspect
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import free_port
from support.lan import Lan
from support.processes import Processes

os.environ["GRPC_VERBOSITY"] = "NONE"
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
torch.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run an `async def` test on a loop of its own."""
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    asyncio.run(test(**{n: pyfuncitem.funcargs[n] for n in inspect.signature(test).parameters}))
    return True


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """No test sees the user's settings, cache or invite, and none can reach the real hub."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("FEDLOOM_") and not name.startswith("FEDLOOM_TESTS_"):
                patch.delenv(name)
            if name.lower().endswith("_proxy") or name == "FORCE_COLOR":
                patch.delenv(name)
        patch.setenv("FEDLOOM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("FEDLOOM_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        # The default privacy ledger is in the user's profile, whatever the state folder is.
        profile = tmp_path_factory.mktemp("profile")
        patch.setenv("XDG_STATE_HOME", str(profile))
        patch.setattr("fedloom.common.settings.privacy.DEFAULT_STATE_DIR", profile / "fedloom")
        patch.setenv("FEDLOOM_REPORT", "0")  # Drawing takes seconds; the report's tests turn it on.
        patch.setenv("FEDLOOM_DASHBOARD_PORT", "0")
        patch.setenv("FEDLOOM_DEVICE", "cpu")
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
        yield


@pytest.fixture(autouse=True)
def no_kept_bases(own_environment):
    """Clients keep frozen tensors across runs, so one test could change what the next is sent."""
    shutil.rmtree(Path(os.environ["FEDLOOM_CACHE_DIR"], "bases"), ignore_errors=True)


@pytest.fixture
def fedloom(tmp_path):
    processes = Processes(tmp_path)
    yield processes
    processes.end_all()


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("FEDLOOM_TESTS_DATA")):
        pytest.skip("FEDLOOM_TESTS_DATA does not name a folder with cifar10/ and mnist/")
    return Path(folder)


@pytest.fixture(scope="session")
def machine(own_environment):
    from fedloom.common.settings import MachineSettings

    return MachineSettings(cache_dir=os.environ["FEDLOOM_CACHE_DIR"], device="cpu")


@pytest.fixture
def lan(fedloom):
    network = Lan(fedloom)
    yield network
    network.close()
