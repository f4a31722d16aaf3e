"""The two promises to users, with each release running beside today's code on this machine.

1. A program written against a release keeps working, to the same bits, and so does its protocol.
2. What a release has stored opens whole, and goes on.
"""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import safetensors.torch

from cases import CASES
from fedloom.common.updates.weights import checksum
from support import ROOT, free_ports, lacking, metrics

RELEASES = {"format-1": "4b26842"}
PROGRAM = Path(__file__).with_name("cases.py")
# A simulation of format 1 passed a model's attributes on from client to client.
SIMULATED = [name for name in CASES if name != "attributes"]
NETWORKED = [
    *("fedavg", "fednova", "scaffold", "topk", "central", "local-masks", "batchnorm"),
    *("tied-fednova", "frozen", "attributes"),
]


class Version:
    def __init__(self, processes, package):
        self.processes, self.package = processes, package

    def start(self, *words):
        path = {} if self.package == ROOT / "api" else {"PYTHONPATH": str(self.package.parent)}
        process = self.processes.execute(sys.executable, "-u", *words, env=os.environ | path)
        if words[0] == PROGRAM:
            assert process.expect(r"(?m)^(/.+)\n")[1] == str(self.package)
        return process


@pytest.fixture
def today(fedloom):
    return Version(fedloom, ROOT / "api")


@pytest.fixture(params=RELEASES)
def release(request, fedloom, tmp_path):
    """The release's folders, arranged as they install."""
    commit, package = RELEASES[request.param], tmp_path / "release/fedloom"
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        lacking(f"this checkout lacks the released commit {commit}: fetch its whole history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(package)
    shutil.copytree(package / "api", package, dirs_exist_ok=True)
    return Version(fedloom, package)


def results(folder, names):
    """For each case and round: the model's hash, taken from its file, and the row's figures."""

    def result(name, row):
        file = folder / name / f"models/round-{int(row['round']):04}.safetensors"
        hashed = checksum(safetensors.torch.load_file(file))
        free = ["seconds", "bytes_up", "bytes_down"] + ["model_sha256"] * ("frozen" in name)
        return {"file": hashed} | {column: row[column] for column in row if column not in free}

    found = {name: [result(name, row) for row in metrics(folder / name)] for name in names}
    assert all(len({row["file"] for row in rows}) > 2 for rows in found.values())
    return found


def together(*processes):
    for process in processes:
        process.wait(timeout=360)


def test_a_released_program_gives_the_same_bits_and_its_runs_go_on(release, today, tmp_path):
    together(
        release.start(PROGRAM, "simulate", "old", 3, *SIMULATED),
        today.start(PROGRAM, "simulate", "new", 3, *SIMULATED),
    )
    assert results(tmp_path / "new", SIMULATED) == results(tmp_path / "old", SIMULATED)

    stored = {name: metrics(tmp_path / "old" / name) for name in SIMULATED}
    shutil.copytree(tmp_path / "old", tmp_path / "migrated")
    together(
        release.start(PROGRAM, "simulate", "old", 4, *SIMULATED),
        today.start(PROGRAM, "simulate", "migrated", 4, *SIMULATED),
    )
    assert results(tmp_path / "migrated", SIMULATED) == results(tmp_path / "old", SIMULATED)
    for name, rows in stored.items():
        extended = metrics(tmp_path / "migrated" / name)
        assert extended[:4] == rows and len(extended) == (4 if "budget" in name else 5)
    old, new = (metrics(tmp_path / side / "frozen")[4] for side in ("old", "migrated"))
    assert old["model_sha256"] == new["model_sha256"]


@pytest.mark.slow
def test_released_and_todays_peers_train_together_to_the_same_bits(release, today, tmp_path):
    federations = {
        "released": (release, [release] * 3),
        "new-server": (today, [release, release, today]),
        "old-server": (release, [today, today, release]),
    }
    for folder, (server, clients) in federations.items():
        arguments = folder, free_ports(len(NETWORKED)), *NETWORKED
        together(
            server.start(PROGRAM, "serve", *arguments),
            *(client.start(PROGRAM, "join", *arguments) for client in clients),
        )
    today.start(PROGRAM, "simulate", "simulated", 3, *NETWORKED).wait()
    expected = results(tmp_path / "released", NETWORKED)
    for folder in "new-server", "old-server", "simulated":
        assert results(tmp_path / folder, NETWORKED) == expected, folder
