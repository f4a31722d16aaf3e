"""Which build of PyTorch `make` installs. The only index that is asked is a folder."""

import importlib.util
import os
import subprocess
import sys
import venv
import zipfile
from dataclasses import replace

import pytest

from support import ROOT

spec = importlib.util.spec_from_file_location("install_torch", ROOT / "scripts/install_torch.py")
script = importlib.util.module_from_spec(spec)
spec.loader.exec_module(script)

LAPTOP = script.Host("Linux", "x86_64", gpu=None, own_index=False, torch=None)


@pytest.fixture
def plain_pip(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)  # This turns every config file off.
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, True),
        ({"torch": "2.13.0+cpu"}, True),
        ({"torch": "2.13.0"}, False),
        ({"gpu": "NVIDIA"}, False),
        ({"gpu": "AMD"}, False),
        ({"own_index": True}, False),
        ({"system": "Darwin", "processor": "arm64"}, False),
    ],
)
def test_only_linux_with_no_gpu_and_no_choice_of_its_own_takes_the_cpu_build(change, expected):
    assert script.takes_cpu_build(replace(LAPTOP, **change)) == expected


@pytest.mark.parametrize(
    ("paths", "gpu"),
    [
        (["proc/driver/nvidia"], "NVIDIA"),
        (["usr/lib/wsl/lib/libcuda.so"], "NVIDIA"),
        (["dev/kfd", "opt/rocm"], "AMD"),
        (["dev/kfd"], None),
    ],
)
def test_a_gpu_is_known_by_its_driver(tmp_path, paths, gpu):
    for path in paths:
        (tmp_path / path).mkdir(parents=True)
    assert script.find_gpu(tmp_path) == gpu


def test_an_index_counts_from_a_variable_and_from_a_file(plain_pip, monkeypatch, tmp_path):
    assert not script.has_own_index()
    with monkeypatch.context() as patch:
        patch.setenv("PIP_EXTRA_INDEX_URL", tmp_path.as_uri())
        assert script.has_own_index()
    (tmp_path / "pip.conf").write_text(f"[install]\nindex-url = {tmp_path.as_uri()}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert script.has_own_index()


def test_an_intel_mac_is_told_that_there_is_no_pytorch_for_it():
    with pytest.raises(SystemExit, match="does not exist for Intel Macs"):
        script.install(replace(LAPTOP, system="Darwin"))


@pytest.mark.slow
def test_both_packages_come_from_the_cpu_index_or_it_says_so(
    plain_pip, monkeypatch, tmp_path, capsys
):
    venv.create(tmp_path / "environment", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", str(tmp_path / "environment/bin/python")]
    monkeypatch.setattr(script, "PIP", pip)
    index = tmp_path / "index"
    script.install(LAPTOP, index.as_uri())
    assert "Going on with PyPI's build" in capsys.readouterr().out

    for name in "torch", "torchvision":
        (index / name).mkdir(parents=True)
        file = f"{name}-99+cpu-py3-none-any.whl"
        (index / name / "index.html").write_text(f'<!DOCTYPE html><a href="{file}">{file}</a>')
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 99+cpu\nRequires-Dist: sympy\n"
        with zipfile.ZipFile(index / name / file, "w") as wheel:
            wheel.writestr(f"{name}-99+cpu.dist-info/METADATA", metadata)
            wheel.writestr(f"{name}-99+cpu.dist-info/WHEEL", "Wheel-Version: 1.0\n")
            wheel.writestr(f"{name}-99+cpu.dist-info/RECORD", "")
    script.install(LAPTOP, index.as_uri())
    installed = subprocess.check_output([*pip, "freeze"], text=True)
    assert installed.split() == ["torch==99+cpu", "torchvision==99+cpu"]
