"""Two promises to users, checked by running each release beside today's code on this machine.

1. A program written against a release keeps working, and gives the same bits. Where a default
   has changed, it does so after the changelog's upgrade step.
2. A run that a release has stored opens whole, and can be extended.

`test_stored.py` checks the second promise on files that are kept in the repository. A server and a
client of different protocol numbers do not train together, and the newer one says so.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import safetensors.torch

from cases import FORMAT_1_CASES, FORMAT_2_CASES, PRETRAINED_CASES, PRIVATE_CASES, SITES
from fedloom.common.updates.weights import checksum
from support import (
    ROOT,
    free_port,
    free_ports,
    hashes,
    lacking,
    metrics,
    wait_until,
    without_coverage,
)
from support.pretrained import pictures, questions, tiny_bert, tiny_timm
from support.tables import clinics, patients, save

FIRST, SECOND = "4b26842", "9f1aa05"  # They write checkpoints of format 1 and 2.
PROGRAM = Path(__file__).with_name("cases.py")
TRAFFIC = "bytes_up", "bytes_down"
NEW_METRICS = "test_sensitivity", "test_specificity", "test_average_precision"
# Under masks or DP, a simulation no longer stores class counts that real sites would not send.
NOW_WITHHELD = {("table-masks", "partition.csv"), ("table-record", "partition.csv")}

# A simulation of the first release passed a model's attributes on from client to client.
FIRST_SIMULATED = [name for name in FORMAT_1_CASES if name != "attributes"]
SIMULATED = {
    "first": (FIRST, FIRST_SIMULATED),
    "second": (SECOND, [*FORMAT_1_CASES, *FORMAT_2_CASES]),
    "pretrained": (SECOND, [*PRETRAINED_CASES]),
}
NETWORKED = {
    FIRST: [
        *("fedavg", "fednova", "scaffold", "topk", "central", "local-masks", "batchnorm"),
        *("tied-fednova", "frozen", "attributes"),
    ],
    SECOND: ["masks", "frozen", "record", "median", "personal", "task-file", *PRIVATE_CASES],
}


class Version:
    """One version of fedloom, in which a test can start Python programs."""

    def __init__(self, processes, package):
        self.processes, self.package = processes, package

    def python(self, *words):
        path = {} if self.package == ROOT / "api" else {"PYTHONPATH": str(self.package.parent)}
        return self.processes.execute(sys.executable, "-u", *words, env=os.environ | path)

    def command(self, line):
        """Start this version's `fedloom` command."""
        return self.python("-c", "from fedloom.cli.main import main; main()", *line.split())

    def start(self, *words):
        """Start `cases.py`, and check that it has imported this version."""
        process = self.python(PROGRAM, *words)
        assert process.expect(r"(?m)^(/.+)\n")[1] == str(self.package)
        return process


@pytest.fixture
def today(fedloom):
    return Version(fedloom, ROOT / "api")


@pytest.fixture
def release(commit, fedloom, tmp_path):
    """The code of the released `commit`, with its folders arranged as they install."""
    package = tmp_path / "release/fedloom"
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        lacking(f"this checkout lacks the released commit {commit}: fetch its whole history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(package)
    shutil.copytree(package / "api", package, dirs_exist_ok=True)
    return Version(fedloom, package)


def write_inputs(folder, names):
    """Write the files that the named cases read."""
    # A real site now withholds some scores unless each class has five rows in its holdout.
    clinics(folder / "clinics", (200, 170, 150) if PRIVATE_CASES.keys() & names else (90, 60, 50))
    save(folder / "public.csv", patients(60, seed=9))
    pictures(folder / "pictures")
    shutil.copy(PROGRAM.with_name("user_task.py"), folder / "task.py")
    if PRETRAINED_CASES.keys() & names:
        tiny_bert(folder / "bert")
        tiny_timm(folder / "resnet")
        for seed, site in enumerate(SITES):
            questions(folder / f"questions/{site}.csv", seed=seed)


def rounded(text):
    """Round the numbers in a text to 12 digits. The releases added up an AUC in another order."""
    return re.sub(r"\d+\.\d+", lambda number: f"{float(number[0]):.12g}", text)


def results(folder, names, commit):
    """Return what must not change in each case: each round's model and row, and the tables."""

    def of_round(name, row):
        file = folder / name / f"models/round-{int(row['round']):04}.safetensors"
        kept = {column: row[column] for column in row if column not in ("seconds", *TRAFFIC)}
        kept = {c: value for c, value in without_coverage(kept).items() if c not in NEW_METRICS}
        if "holdout_auc_std" in kept:
            kept["holdout_auc_std"] = rounded(kept["holdout_auc_std"])
        if name == "table-split":  # A holdout of one class no longer has a balanced accuracy.
            kept.pop("holdout_balanced_accuracy_std", None)
            kept.pop("holdout_auc_std", None)  # One site has an AUC, so there is no spread.
        if commit == FIRST and "frozen" in name:
            del kept["model_sha256"]  # Format 2 hashes frozen tensors separately.
        return {"file": checksum(safetensors.torch.load_file(file))} | kept

    found = {}
    for name in names:
        rows = [of_round(name, row) for row in metrics(folder / name)]
        assert len({row["file"] for row in rows}) > 2, f"{name} has not trained"
        found |= {(name, int(row["round"])): row for row in rows}
        for table in "partition.csv", "schema.toml", "sites.csv":
            if (folder / name / table).exists() and (name, table) not in NOW_WITHHELD:
                text = (folder / name / table).read_text()
                found[name, table] = rounded(text) if table == "sites.csv" else text
    return found


def traffic(folder, names):
    """Return the bytes sent each way in each round of each case."""
    return {
        (name, row["round"], column): int(row[column])
        for name in names
        if name != "buffered"  # There, timing decides in which round a transfer is counted.
        for row in metrics(folder / name)
        for column in TRAFFIC
        if row[column]
    }


def site_results(folder, names):
    """Return the model and the scores that each site with a private table has kept."""
    kept = [f"{name}-{site}" for name in names if name in PRIVATE_CASES for site in SITES]
    return {
        name: (
            checksum(safetensors.torch.load_file(folder / name / "model.safetensors")),
            rounded((folder / name / "metrics.csv").read_text()),
            rounded((folder / name / "sites.csv").read_text()),
        )
        for name in kept
    }


def together(*processes):
    """Wait until all processes have succeeded, and fail as soon as one of them fails."""

    def is_decided():
        statuses = [process.poll() for process in processes]
        return any(statuses) or None not in statuses

    wait_until(is_decided, "the processes to end", timeout=360)
    for process in sorted(processes, key=lambda process: not process.poll()):
        process.wait()


def federate(version, folder, names):
    """Run each named case with a server and three clients, as processes on this machine."""
    port = free_ports(len(names))
    together(
        version.start("serve", folder, port, *names),
        *(version.start("join", folder, port, site, *names) for site in SITES),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("commit", "names"), SIMULATED.values(), ids=SIMULATED)
def test_a_released_program_gives_the_same_bits_and_its_runs_go_on(
    release, today, tmp_path, commit, names
):
    def results_in(side):
        return results(tmp_path / side, names, commit)

    write_inputs(tmp_path, names)
    together(release.start("simulate", "old", 3, *names), today.start("simulate", "new", 3, *names))
    assert results_in("new") == results_in("old")
    if commit != FIRST:  # That release sent tied and frozen tensors which no later one sends.
        # A message may gain or lose a field from one release to the next.
        released = pytest.approx(traffic(tmp_path / "old", names), abs=200)
        assert traffic(tmp_path / "new", names) == released

    stored = {name: metrics(tmp_path / "old" / name) for name in names}
    shutil.copytree(tmp_path / "old", tmp_path / "migrated")
    together(
        release.start("simulate", "old", 4, *names), today.start("simulate", "migrated", 4, *names)
    )
    assert results_in("migrated") == results_in("old")
    for name, rows in stored.items():
        extended = [*map(without_coverage, metrics(tmp_path / "migrated" / name))]
        assert extended[:4] == rows and len(extended) == (4 if "budget" in name else 5)
        assert hashes(tmp_path / "migrated" / name) == hashes(tmp_path / "old" / name)


@pytest.mark.slow
@pytest.mark.parametrize("commit", [SECOND])
def test_a_released_run_with_a_holdout_under_record_dp_opens_but_is_not_extended(
    release, today, tmp_path
):
    clinics(tmp_path / "clinics")
    save(tmp_path / "public.csv", patients(60, seed=9))
    run = "simulate --dataset clinics --target ill --test-data public.csv --holdout 0.2 --out run"
    run += " --dp record --dp-noise-multiplier 1 --workers 1 --no-report"
    release.command(f"{run} --rounds 2").wait()
    stored = metrics(tmp_path / "run")

    refused = today.command(f"{run} --rounds 3")
    refused.expect("cannot train any further")
    wait_until(lambda: refused.poll() is not None, "the refusal")
    assert refused.poll() != 0
    today.command(f"{run} --rounds 2").wait()
    today.command("evaluate run").wait()
    assert metrics(tmp_path / "run") == stored


@pytest.mark.slow
@pytest.mark.parametrize("commit", [SECOND])
def test_a_released_run_that_took_writers_for_classes_goes_on(release, today, tmp_path):
    for seed, writer in enumerate(["ann", "bob"]):
        pictures(tmp_path / "writers" / writer, each=10, seed=seed)
    run = "simulate --dataset writers --clients 2 --model linear --workers 1 --no-report"
    release.command(f"{run} --rounds 1").wait()
    today.command(f"{run} --rounds 2").wait()
    [folder] = (tmp_path / "runs").iterdir()
    release.command(f"{run} --rounds 2 --out whole").wait()
    assert len(hashes(folder)) == 3 and hashes(folder) == hashes(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("commit", NETWORKED)
def test_a_federation_gives_the_same_bits_as_a_released_one_and_as_a_simulation(
    release, today, tmp_path, commit
):
    names = NETWORKED[commit]
    write_inputs(tmp_path, names)
    federate(release, "old", names)
    federate(today, "new", names)
    assert results(tmp_path / "new", names, commit) == results(tmp_path / "old", names, commit)
    assert site_results(tmp_path / "new", names) == site_results(tmp_path / "old", names)

    # In these cases each real client brings its own data, which a simulation does not have.
    names = [name for name in names if name not in ("task-file", *PRIVATE_CASES)]
    today.start("simulate", "simulated", 3, *names).wait()
    expected = results(tmp_path / "old", names, commit)
    assert results(tmp_path / "simulated", names, commit) == expected


@pytest.mark.slow
@pytest.mark.parametrize("commit", [FIRST, SECOND])
@pytest.mark.parametrize("newer", ["server", "client"])
def test_the_newer_peer_says_to_install_the_same_version_and_nothing_trains(
    release, today, tmp_path, newer
):
    advice, port = "Install the same version of fedloom on both", free_port()
    server_version, client_version = (today, release) if newer == "server" else (release, today)
    run = "--dataset digits --model mlp --clients 1 --rounds 1 --no-dashboard --out run"
    server = server_version.command(f"server {run} --port {port}")
    server.expect("Round 0")
    client = client_version.command(f"client 127.0.0.1:{port}")
    wait_until(lambda: client.poll() is not None, "the client to leave")
    assert client.poll() != 0 and server.poll() is None

    speaker = server if newer == "server" else client
    speaker.expect(advice)
    assert sum(advice in line for line in speaker.output.splitlines()) == 1
    assert "Traceback" not in server.output + client.output
    assert [row["round"] for row in metrics(tmp_path / "run")] == ["0"]
