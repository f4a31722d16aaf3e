"""Files that a release has written, kept in tests/stored, still open through the public commands.

Release 9f1aa05 wrote these, from made-up data:

    format-2-table/         `fedloom server --target ill --compare-alone`, after two rounds with
                            three sites that held the tables of `support.tables.clinics`
    site-results/           what the first of those sites kept with `client --out`
    ledger-format-N.json    two uploads under local DP and, in format 2, 20 steps of record DP
    invites.json            two named invites, of which one is revoked

tests/server/test_resume.py resumes format-1/ and format-2/, which hold a user's own model.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow.csv
import pytest
import safetensors.torch
import torch

import fedloom as api
from fedloom.common.invite import InviteCode
from fedloom.common.updates.weights import checksum
from fedloom.server.transport.authentication import InviteFile, hash_token
from support import ROOT, events, free_port, hashes, metrics, wait_until, without_coverage
from support.tables import clinics, patients, rows_of, save

STORED = ROOT / "tests/stored"
QUIET = {"verbose": False, "device": "cpu"}
SERVER = {"linger": 0, "dashboard": False, "report": False, "wait_for_all": True, **QUIET}
SERVER["wait_timeout"] = 40
CLIENT = {"reconnect_timeout": 40, **QUIET}
# What the release's `predict` and `evaluate` gave for `patients(5, seed=7)`.
CHANCES_OF_ILLNESS = [0.68060796, 0.20135727, 0.44323828, 0.82404095, 0.19969739]
LOSS = 0.368


@pytest.fixture(params=["format-2-table", "site-results"])
def folder(request, tmp_path):
    save(tmp_path / "new.csv", patients(5, seed=7))
    return shutil.copytree(STORED / request.param, tmp_path / "stored")


def test_a_stored_model_predicts_evaluates_and_exports_as_it_did(fedloom, folder, tmp_path):
    fedloom.start("predict stored new.csv --out answers.csv").wait()
    chances = [float(row["probability_Ill"]) for row in rows_of(tmp_path / "answers.csv")]
    assert chances == pytest.approx(CHANCES_OF_ILLNESS, abs=1e-6)

    output = fedloom.start("evaluate stored --test-data new.csv").wait()
    assert f"loss {LOSS:.3f}" in " ".join(output.split()) and "on 5 rows" in output

    fedloom.start("export stored --format safetensors --out model.safetensors").wait()
    exported = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert checksum(exported) == hashes(STORED / "format-2-table")[-1]


def test_the_report_of_a_stored_run_has_its_comparison(fedloom, tmp_path):
    shutil.copytree(STORED / "format-2-table", tmp_path / "run")
    fedloom.start("report run").wait()
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "alone" in page and "91.7" in page  # the second site's accuracy


def test_a_stored_run_on_private_tables_is_extended_to_the_model_of_a_new_one(tmp_path):
    clinics(tmp_path / "clinics")

    def federate(out, **more):
        port, earlier_joins = free_port(), len(events(out, "join")) if out.exists() else 0

        def join(place, site):
            def is_next():
                begun = (out / "events.jsonl").exists()
                return begun and len(events(out, "join")) >= earlier_joins + place

            wait_until(is_next, "the sites before it")  # Shards go by the order of joining.
            table, state = tmp_path / f"clinics/{site}.csv", tmp_path / f"state-{out.name}-{site}"
            api.join(f"127.0.0.1:{port}", local_data=table, name=site, state_dir=state, **CLIENT)

        with ThreadPoolExecutor(3) as threads:
            sites = threads.map(join, range(3), "abc")
            settings = {"target": "ill", "clients": 3, "compare_alone": True, "rounds": 3}
            api.serve(**settings, **more, port=port, out=out, **SERVER)
            list(sites)
        return out

    stored = STORED / "format-2-table"
    extended = federate(shutil.copytree(stored, tmp_path / "extended"))
    rows = [*map(without_coverage, metrics(extended))]
    assert rows[:3] == metrics(stored) and len(rows) == 4
    assert (extended / "schema.toml").read_text() == (stored / "schema.toml").read_text()
    new = federate(tmp_path / "new", defaults_version=1)
    # The stored rounds may have been trained on another processor, which rounds differently.
    models = (safetensors.torch.load_file(run / "model.safetensors") for run in (extended, new))
    torch.testing.assert_close(*models)
    sites = (pyarrow.csv.read_csv(run / "sites.csv").to_pylist() for run in (extended, new))
    for extended_site, new_site in zip(*sites, strict=True):
        assert extended_site == pytest.approx(new_site, abs=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_ledger_goes_on_counting(tmp_path, version):
    ledger = shutil.copy(STORED / f"ledger-format-{version}.json", tmp_path / "ledger.json")
    before, port = json.loads(ledger.read_text()), free_port()
    with ThreadPoolExecutor() as threads:
        site = threads.submit(
            api.join, f"127.0.0.1:{port}", dp_budget=9, dp_ledger=ledger, **CLIENT
        )
        settings = {"dataset": "digits", "model": "mlp", "clients": 1, "rounds": 1}
        noise = {"dp": "local", "dp_noise_multiplier": 10}
        api.serve(**settings, **noise, port=port, out=tmp_path / "run", **SERVER)
        site.result()
    after = json.loads(ledger.read_text())
    assert after["uploads"] == 3 and after["cost"] == pytest.approx(1.5 * before["cost"])
    assert after.get("records", []) == before.get("records", [])


def test_stored_invites_are_listed_and_match_their_codes(fedloom, tmp_path):
    (state := tmp_path / "state").mkdir()
    shutil.copy(STORED / "invites.json", state)
    fedloom.start("invite add west --state-dir state").expect("127.0.0.1:50051/")
    listing = fedloom.start("invite list --state-dir state").wait()
    assert all(text in listing for text in ("North Clinic", "south", "revoked", "west"))

    code = InviteCode.parse("000G-40R4-0M30-E209-7W4G-GDVQ-FB70-JAP0")  # of no real certificate
    north, south, _ = InviteFile(state).read().invites
    assert north.token_sha256 == hash_token(code.authorization)
    assert north.is_valid_for(code.fingerprint) and not south.is_valid_for(code.fingerprint)
