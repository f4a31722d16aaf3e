"""However a run ends, its report says how, and no result of an earlier ending remains."""

import html
import signal
import sys

import pytest

import fedloom as api
from fedloom.lab.reports.runs import read_run
from support import events, free_port, metrics, wait_until
from support.tables import clinics, simulate

DIGITS = "--dataset digits --model linear --clients 2 --out run --report"


def page(folder):
    return html.unescape((folder / "report.html").read_text(encoding="utf-8"))


def last_round(folder):
    return read_run(folder).rows[-1]["round"]


@pytest.mark.slow
def test_an_extension_replaces_the_finished_report_however_it_ends(fedloom, tmp_path):
    folder = tmp_path / "run"
    fedloom.start(f"simulate {DIGITS} --workers 1 --rounds 1").wait()
    assert "Finished 1 round" in page(folder) and (folder / "curves.png").exists()

    killed = fedloom.start(f"simulate {DIGITS} --workers 1 --rounds 9999 --round-pause 0.2")
    killed.expect("Round 3/")
    assert read_run(folder).describe_outcome().startswith("Still running, with ")
    killed.kill()
    assert not [*folder.glob("report.html"), *folder.glob("*.png"), *folder.glob("*.pdf")]
    assert read_run(folder).describe_outcome().endswith("Its process was probably killed.")

    for command, number, name in (
        ("simulate --workers 2", signal.SIGTERM, "SIGTERM"),
        ("run", signal.SIGINT, "Ctrl-C"),
    ):
        process = fedloom.start(f"{command} {DIGITS} --rounds 9999")
        process.expect(r"Round \d+/")
        process.send(number)
        assert "The report is in" in process.wait(130)
        assert f"Interrupted after {last_round(folder)} of 9,999 rounds, by {name}." in page(folder)
        assert "Finished" not in page(folder)
    assert not [*folder.glob("earlier-*")]


@pytest.mark.slow
@pytest.mark.parametrize("table", ["grid", "tune"])
def test_an_interrupted_sweep_logs_the_signal_and_keeps_no_old_report(fedloom, tmp_path, table):
    (tmp_path / "sweep.toml").write_text(f"seeds = [1, 2]\n[{table}]\nlr = [0.1, 0.001]")
    folder = tmp_path / "run"
    command = f"sweep sweep.toml {DIGITS} --workers 1"
    fedloom.start(f"{command} --rounds 1").wait()
    fedloom.start(f"{command} --rounds 1 --no-report").wait()  # No run changes.
    assert (folder / "report.html").exists() and (folder / "accuracy.png").exists()
    (folder / "notes.txt").write_text("mine")

    extension = fedloom.start(f"{command} --rounds 9999 --round-pause 0.2")
    [first] = folder.glob("*_lr0.1_s1_*")
    wait_until(lambda: last_round(first) > 1, "the extension to train")
    extension.send(signal.SIGINT)
    extension.wait(130)
    left = {path.name for path in folder.iterdir() if not path.name.startswith("digits_")}
    assert left - {"sweep.json", ".written"} == {"notes.txt"}
    assert read_run(first).describe_outcome().endswith("of 9,999 rounds, by Ctrl-C.")


@pytest.mark.slow
def test_a_server_that_has_no_round_yet_is_reported(fedloom, tmp_path):
    folder = tmp_path / "run"
    command = f"server --target ill --solver sgd --rounds 3 --port {free_port()} --out run --report"
    server = fedloom.start(command)
    server.expect("Waiting for clients")
    assert "Still running, with 0 of 3 rounds" in fedloom.start("report run").wait()
    server.send(signal.SIGTERM)
    server.wait(130)
    assert "Interrupted after 0 of 3 rounds, by SIGTERM." in page(folder)

    server = fedloom.start(command)
    server.expect("Waiting for clients")
    server.kill()
    assert not [*folder.glob("report.html"), *folder.glob("summary.*")]
    assert "probably killed" in fedloom.start("report .").wait()


@pytest.mark.slow
def test_a_failure_is_in_the_report_and_is_still_raised(tmp_path):
    def on_round(row):
        if row["round"] == 2:
            raise api.FedloomError("The <b>disk</b> is full.")

    with pytest.raises(api.FedloomError, match="disk"):
        simulate(
            clinics(tmp_path / "sites"), tmp_path / "run", rounds=5, on_round=on_round, report=True
        )
    assert "Failed after 2 of 5 rounds: " in page(tmp_path / "run")
    assert "<b>disk" not in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert (tmp_path / "run/curves.png").exists() and len(events(tmp_path / "run", "error")) == 1


def test_a_report_that_cannot_be_written_does_not_hide_the_error(tmp_path, capsys):
    def on_round(row):
        (tmp_path / "run/report.html").mkdir(exist_ok=True)
        raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine"):
        simulate(clinics(tmp_path / "sites"), tmp_path / "run", on_round=on_round, report=True)
    assert "Write it later with `fedloom report`" in capsys.readouterr().out


def test_a_run_is_not_finished_until_the_stages_after_training_are(tmp_path):
    folder, sites = tmp_path / "run", clinics(tmp_path / "sites")
    derived = [folder / name for name in ("sites.csv", "calibration.csv", "importance.csv")]
    simulate(sites, folder, rounds=1, compare_alone=True)
    assert all(path.exists() for path in derived)

    def on_round(row):
        if row["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate(sites, folder, rounds=2, compare_alone=True, on_round=on_round)
    assert read_run(folder).describe_outcome() == "Interrupted after 2 of 2 rounds, by Ctrl-C."
    assert not any(path.exists() for path in derived)

    simulate(sites, folder, rounds=2, compare_alone=True)
    assert read_run(folder).describe_outcome() == "Finished 2 rounds."
    assert all(path.exists() for path in derived)


def test_an_edited_report_is_moved_aside_and_not_deleted(tmp_path):
    folder, sites = tmp_path / "run", clinics(tmp_path / "sites")
    simulate(sites, folder, rounds=1)
    (folder / "report.html").write_text("Finished, with my notes")
    simulate(sites, folder, rounds=1)
    assert page(folder) == "Finished, with my notes"
    simulate(sites, folder, rounds=2)
    assert not (folder / "report.html").exists()
    assert page(folder / "earlier-1") == "Finished, with my notes"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM cannot be handled on Windows")
def test_sigterm_still_ends_a_python_program_after_its_report(fedloom, tmp_path):
    call = "simulate(dataset='digits', model='linear', rounds=9999, out='run', report=True)"
    process = fedloom.execute(sys.executable, "-c", f"import fedloom; fedloom.{call}")
    wait_until(lambda: len(metrics(tmp_path / "run")) > 2)
    process.send(signal.SIGTERM)
    process.wait(-signal.SIGTERM)
    assert "of 9,999 rounds, by SIGTERM." in page(tmp_path / "run")
