"""No figure that covers fewer than five rows leaves a site, whether it is real or simulated."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from torch.utils.data import TensorDataset

import fedloom
from fedloom.client.privacy.small_scores import shareable_scores
from fedloom.common.messages import EvaluateResponse
from fedloom.common.privacy.small_counts import shareable_counts
from fedloom.common.settings import Experiment
from fedloom.common.tables.source import LabeledTable
from fedloom.lab.reports.runs import read_run
from fedloom.lab.reports.summary import summarize
from support import free_port, own, pictures
from support.tables import QUIET, clinics, patients, rows_of, save, simulate
from support.views import write_report


@contextmanager
def warnings_given():
    """Yield a list that receives the text of each warning when the block ends."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught]


def federate(tmp_path, sites, **settings):
    """Serve a run to real sites, each given by its arguments. Return all results or errors."""
    port = free_port()

    def join(name, arguments):
        folders = {"out": tmp_path / f"kept-{name}", "state_dir": tmp_path / f"state-{name}"}
        try:
            return fedloom.join(
                f"127.0.0.1:{port}", name=name, verbose=False, **folders, **arguments
            )
        except fedloom.InputError as error:
            return error

    with ThreadPoolExecutor(len(sites)) as pool:
        joined = {name: pool.submit(join, name, arguments) for name, arguments in sites.items()}
        served = fedloom.serve(
            port=port, clients=len(sites), linger=0, out=tmp_path / "served", **QUIET, **settings
        )
    return served, {name: future.result() for name, future in joined.items()}


@pytest.mark.parametrize(
    ("counts", "of_part", "sent"),
    [
        ([40, 5, 0], [], [40, 5, 0]),
        ([40, 4, 30], [], []),  # From 40, 30 and the total, the server would find the 4.
        ([40, 9], [20, 3], []),  # From the holdout's 6 and these 9, it would find the 3.
    ],
)
def test_a_small_class_count_takes_the_others_with_it(counts, of_part, sent):
    assert shareable_counts(counts, of_part) == sent


def test_scores_need_five_rows_and_not_even_their_being_undefined_is_sent():
    four, five = (EvaluateResponse(rows, {"loss": 0.5}, ["f1"]) for rows in (4, 5))
    assert shareable_scores(four, None) == EvaluateResponse(withheld=["f1", "loss"])
    assert shareable_scores(five, None) == five


@pytest.mark.parametrize(("ones", "count"), [(4, 0), (5, 20)])
def test_the_sum_of_a_target_does_not_give_a_small_class_count(tmp_path, ones, count):
    file = save(tmp_path / "a.csv", {"age": [30] * 20, "ill": [1] * ones + [0] * (20 - ones)})
    experiment = Experiment.from_values({"target": "ill", "solver": "sgd", "holdout": 0})
    summary = LabeledTable.read(file, experiment.table).summarize(experiment)
    assert summary.sums(["ill"])[0] == count


@pytest.mark.slow
def test_real_and_simulated_sites_withhold_the_same_and_still_see_their_own(tmp_path):
    folder = clinics(tmp_path / "sites", (200,))
    settings = {
        "target": "ill",
        "solver": "sgd",
        "rounds": 2,
        "holdout": 0.5,
        "validation": 0,
        "compare_alone": True,
    }
    save(folder / "rare.csv", patients(60, 5) | {"ill": ["Ill"] * 4 + ["Well"] * 56})
    save(folder / "few.csv", patients(3, 1))
    sites = {name: {"local_data": folder / f"{name}.csv"} for name in ("a", "few", "rare")}
    with warnings_given() as said:
        simulated = simulate(folder, tmp_path / "simulated", **settings)
        served, kept = federate(
            tmp_path, sites, wait_for_all=False, min_clients=2, join_timeout=1, **settings
        )

    assert "an update from fewer than 5" in str(kept["few"])
    assert own.bits(served) == own.bits(simulated)
    withheld = "1 of 2 sites withheld AUC, average precision, balanced accuracy, sensitivity"
    assert sum(withheld in text for text in said) == 2
    for result in served, simulated:
        rows = {row["site"]: row for row in rows_of(result.folder / "sites.csv")}
        assert rows.keys() == {"a", "rare"} and rows["rare"]["accuracy_together"]
        assert [rows["rare"][c] for c in ("auc_together", "auc_alone_low", "better")] == [""] * 3
        # The pooled AUC is that of the one site whose tally was sent, up to the histogram's bins.
        pooled = result.history[-1]["holdout_auc"]
        assert pooled == pytest.approx(float(rows["a"]["auc_together"]), abs=0.02)
        assert result.history[-1]["sites_in_auc"] == 1
        counts = rows_of(result.folder / "partition.csv")
        [rare] = [row for row in counts if row["(withheld)"] == rows["rare"]["samples"]]
        assert rare["Ill"] == rare["Well"] == ""
        assert sum(row["Well"] not in ("", "0") for row in counts) == 1
    assert rows_of(tmp_path / "kept-rare/sites.csv")[0]["auc_together"]
    page = write_report([served.folder], tmp_path / "report").read_text()
    assert "<td>withheld<td>withheld" in page and "a simulation" not in page
    assert "one of its ranges may hold fewer" in page


@pytest.mark.slow
def test_a_site_with_few_images_sends_neither_its_counts_nor_its_scores(tmp_path):
    folder = pictures.fill(tmp_path / "images", [0], slice(9))
    pictures.fill(folder, [1], slice(3))
    settings = {"classes": "one,zero", "rounds": 1, "image_size": 8, "holdout": 0.3}
    with warnings_given() as said:
        served, kept = federate(tmp_path, {"a": {"local_data": folder}}, **settings)
    [counts] = rows_of(served.folder / "partition.csv")
    assert (counts["one"], counts["zero"]) == ("", "") and 8 <= int(counts["(withheld)"]) < 12
    assert [c for c in served.history[-1] if c.startswith("holdout")] == ["holdout_clients"]
    assert any("scores of 1 of 1 site are withheld" in text for text in said)
    assert "holdout_loss" in kept["a"].history[-1]


def test_a_simulated_table_of_four_rows_is_left_out_and_other_tiny_clients_are_not(tmp_path):
    clinics(tmp_path / "clinics", sizes=(90, 60, 4))
    with pytest.warns(UserWarning, match="4 rows to train on"):
        result = simulate(tmp_path / "clinics", tmp_path / "run", holdout=0, solver="sgd")
    assert result.history[-1]["participants"] == 2

    tiny = TensorDataset(own.X[:4] + 1, own.Y[:4])
    assert own.simulate(train=[*own.sites(), tiny], holdout=0).history[-1]["participants"] == 4

    shards = {"clients": 30, "min_samples": 4, "partition": "iid", "holdout": 0.25, "rounds": 1}
    last = own.simulate(train=own.DATA, **shards).history[-1]
    assert last["participants"] == 30 and "holdout_loss" in last


@pytest.mark.filterwarnings("ignore:nobody scores")
@pytest.mark.parametrize(
    "privacy", [{"secure_aggregation": True}, {"dp": "record", "dp_noise_multiplier": 1}]
)
def test_a_simulation_says_what_it_was_and_keeps_no_class_counts_under_privacy(tmp_path, privacy):
    folder = own.simulate(out=tmp_path / "run", rounds=1, **privacy).folder
    for row in rows_of(folder / "partition.csv"):
        assert {count for name, count in row.items() if name != "shard"} == {"0"}
    run = read_run(folder)
    assert not any(map(any, run.counts.values()))
    assert summarize([run], None).notes[0].startswith("This run was a simulation.")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_masked_real_sites_send_no_class_counts_and_pool_the_simulations_scores(tmp_path):
    folder = clinics(tmp_path / "sites", (200, 100))
    save(folder / "c.csv", patients(60, 5) | {"ill": ["Ill"] * 4 + ["Well"] * 56})
    settings = {"target": "ill", "solver": "exact", "holdout": 0.5, "ignore": "cost"}
    simulated = fedloom.simulate(dataset=folder, out=tmp_path / "simulated", **QUIET, **settings)
    sites = {name: {"local_data": folder / f"{name}.csv"} for name in "abc"}
    served, _ = federate(tmp_path, sites, **settings)
    assert {row["Ill"] for row in rows_of(served.folder / "partition.csv")} == {""}
    assert served.history[-1]["holdout_auc"] == simulated.history[-1]["holdout_auc"]
    assert "sites_scored" not in served.history[-1]
    real, expected = (rows_of(each.folder / "calibration.csv") for each in (served, simulated))
    assert real and real == expected
