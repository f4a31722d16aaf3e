"""Test predict, evaluate and export on tables and images, against hand calculations."""

import csv
import datetime
import io
import json
import math
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import fedloom as api
from fedloom.cli import terminal
from fedloom.common.errors import InputError
from fedloom.common.inference.onnx_export import check_trace, trace
from fedloom.common.tables.schema import Schema
from support import metrics
from support.commands import printed
from support.pictures import NET

COLUMNS = [
    {"name": "Age", "kind": "number", "mean": 50, "scale": 10},
    {"name": "pain", "kind": "category", "categories": ["Dull ache", "Übel", "2"]},
]
# For Age, its missing-value flag, the three categories of pain, and their missing-value flag
WEIGHTS = [1.0, 0.25, 0.5, -2.0, 3.0, -0.75]
ROWS = "Age,pain\n60,Dull ache\n45,Übel\n,2\n50,\n70,new\n"
SCORES = [1.5, -2.5, 3.25, -0.75, 2.0]
CHANCES = [1 / (1 + math.exp(-score)) for score in SCORES]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def call(*words):
        return printed(capsys, *words)

    return call


@pytest.fixture
def write(tmp_path):
    def make(text, name="new.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return make


def site_folder(folder, classes=("No", "Yes"), columns=COLUMNS):
    """Write a site's result folder that holds a linear model with the weights WEIGHTS."""
    kind = {"kind": "category", "categories": classes}
    target = {"name": "ill"} | (kind if classes else {"kind": "number", "mean": 200, "scale": 40})
    folder.mkdir()
    (folder / "schema.toml").write_bytes(Schema(target=target, columns=columns).toml.encode())
    weight = torch.tensor([[0.0] * 6, WEIGHTS] if classes else [WEIGHTS])
    tensors = {"output.weight": weight, "output.bias": torch.zeros(len(weight))}
    save_file(tensors, folder / "model.safetensors")
    (folder / "metrics.csv").write_text("round,holdout_loss\n6,0.5\n7,0.4\n")
    return folder


@pytest.fixture
def site(tmp_path):
    return site_folder(tmp_path / "site")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Train an MLP for three classes, on files with no header and the target in the middle."""
    folder, rng = tmp_path_factory.mktemp("trained"), np.random.default_rng(0)
    for name, size in ("all.csv", 240), ("test.csv", 40):
        ages, pains = rng.normal(50, 10, size).round(1), rng.choice(["dull", "sharp", "?"], size)
        grades = np.array(["low", "mid", "high"])[np.digitize(ages, [45, 55])]
        lines = map("{},{},{}\n".format, ages, grades, pains)
        (folder / name).write_text("".join(lines))
    api.simulate(
        dataset=str(folder / "all.csv"),
        test_data=folder / "test.csv",
        out=folder / "run",
        target="grade",
        columns="age,grade,pain",
        model="mlp",
        partition="iid",
        clients=2,
        rounds=2,
        keep_every=1,
        workers=1,
        report=False,
        verbose=False,
    )
    return folder / "run"


def parsed(text, separator=","):
    return list(csv.DictReader(io.StringIO(text, newline=""), delimiter=separator))


def numbers(rows, name):
    return [float(row[name]) for row in rows]


def answers_of(path, **inputs):
    session = onnxruntime.InferenceSession(str(path))
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def test_predict_keeps_the_rows_and_adds_the_answers(run, site, write, tmp_path):
    said = run("predict", site, write(ROWS), "--out", "more/out.csv")
    text = (tmp_path / "more/out.csv").read_bytes().decode()
    assert text.startswith("\ufeffAge,pain,prediction,probability_No,probability_Yes\n")
    assert [line.rsplit(",", 3)[0] for line in text.splitlines()[1:]] == ROWS.splitlines()[1:]
    rows = parsed(text)
    assert [row["prediction"] for row in rows] == ["Yes", "No", "Yes", "No", "Yes"]
    assert numbers(rows, "probability_Yes") == pytest.approx(CHANCES, abs=1e-8)
    assert numbers(rows, "probability_No") == pytest.approx([1 - c for c in CHANCES], abs=1e-8)
    assert "5 rows" in said.out and "round 7" in said.out
    assert "missing in 2 rows" in said.err and "unknown category in 1 row (new)" in said.err


def test_a_regression_answers_in_the_targets_units(run, write, tmp_path):
    rows = parsed(run("predict", site_folder(tmp_path / "site", ()), write(ROWS)).out)
    assert list(rows[0]) == ["Age", "pain", "prediction"]
    assert numbers(rows, "prediction") == [260, 100, 330, 170, 280]


def test_rows_keep_their_order_across_blocks(run, site, write, monkeypatch):
    monkeypatch.setattr("fedloom.lab.inference.prediction_files.BATCH_CELLS", 10)
    monkeypatch.setattr("fedloom.common.inference.tables.FEATURES_PER_BLOCK", 12)
    rows = parsed(run("predict", site, write(ROWS)).out)
    assert numbers(rows, "probability_Yes") == pytest.approx(CHANCES, abs=1e-8)
    rows = json.loads(run("predict", site, "new.csv", "--json").out)
    found = {row["row"]: row["probabilities"]["Yes"] for row in rows}
    assert found == pytest.approx(dict(enumerate(CHANCES, 1)), abs=1e-8)


@pytest.mark.parametrize(
    ("text", "more"),
    [
        ("PAIN\tnote\t age \till\n dull  ACHE\tx\t60\tMaybe\n", ()),
        ("Clinic list\n\npain;age\nDull ache;60,0\n", ()),
        ("Dull ache,60\n", ("--columns", "pain,age")),
    ],
)
def test_one_row_has_one_answer_however_it_is_written(run, site, write, text, more):
    chances = {"No": pytest.approx(1 - CHANCES[0]), "Yes": pytest.approx(CHANCES[0])}
    printed = json.loads(run("predict", site, write(text), "--json", *more).out)
    assert printed == [{"row": 1, "prediction": "Yes", "probabilities": chances}]


def test_a_file_with_no_header_has_the_runs_columns_with_or_without_target(run, trained, write):
    texts = "61,low,dull\n", "61,dull\n", "pain,age\ndull,61\n"
    found = [run("predict", trained, write(text), "--json").out for text in texts]
    assert found[0] == found[1] == found[2]
    with pytest.raises(InputError, match="does not have the run's 3 columns"):
        run("predict", trained, write("61,low,dull,4\n"))
    with pytest.raises(InputError, match="no column pain"):
        run("predict", trained, write("age,grade\n61,low\n"))


def test_a_files_name_does_not_change_which_error_it_gets(run, trained, write):
    with pytest.raises(InputError, match="is empty"):
        run("predict", trained, write("", "with--columns.csv"))


def test_other_units_get_a_warning(run, site, write):
    months = "".join(f"{12 * age},2\n" for age in range(40, 60))
    assert "other units" in run("predict", site, write(f"age,pain\n{months}")).err


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        ("age,pains\n60,2\n", (), r"no column pain\. Did you mean pains"),
        ("a,b\n60,2\n", (), "lacks 2 columns that the model needs: Age, pain"),
        ("age,pain\n60,2\nold,2\n", (), "row 3, column age: 'old' is no number"),
        (ROWS, ("--round", "best"), "keeps only the last"),
        (ROWS, ("--top", "1"), "Leave out --top"),
        (ROWS, ("--out", "new.csv"), "the file that is read"),
        (ROWS, ("--out", "site/../site/metrics.csv"), "a run's own files"),
        (ROWS, ("--out", "site"), "is a folder"),
        (ROWS, ("--out", "out.xls"), r"writes no \.xls file"),
        (ROWS, ("--out", "new.csv/out.csv"), "Cannot write"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(run, site, write, tmp_path, text, more, message):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    table, before = write(text), files()
    with pytest.raises(InputError, match=message):
        run("predict", site, table, *more)
    assert files() == before


def test_the_runs_data_and_models_are_not_overwritten(run, trained, write):
    with pytest.raises(InputError, match="the run's own data"):
        run("predict", trained, write("61,dull\n"), "--out", trained.parent / "all.csv")
    for name in "model", "checkpoint", "models/best":
        with pytest.raises(InputError, match="a run's own files"):
            run("export", trained, "--out", trained / f"{name}.safetensors")


def test_the_servers_out_is_not_predicts(run, site, write, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLOOM_OUT", "one.csv")
    assert run("predict", site, write(ROWS), "--config", write('out = "two.csv"', "c.toml")).out
    assert [path.name for path in tmp_path.glob("*.csv")] == ["new.csv"]


def test_cells_stay_as_they_were_and_none_is_a_formula(run, write, tmp_path):
    kept = ["007", "-1.5", "+3", "-1e-3", "-5%", "-", "1.50", 'a "b",\nc', " x ", "a;b"]
    formulas = ["=1+1", "@x", "+cmd", "-1+2", " =1", "\t=1"]
    text = io.StringIO()
    csv.writer(text).writerows([["age", "=h", "pain"], *([60, c, 2] for c in kept + formulas)])
    site = site_folder(tmp_path / "site", ("-1", "=Yes"))
    run("predict", site, write(text.getvalue()), "--out", "out.csv")
    rows = parsed((tmp_path / "out.csv").read_bytes().decode("ascii"))
    assert [row["'=h"] for row in rows] == kept + [f"'{cell}" for cell in formulas]
    assert {row["prediction"] for row in rows} == {"'=Yes"}

    run("predict", site, "new.csv", "--out", "out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    expected = ["=h", "007", -1.5, *kept[2:], *formulas]
    assert [cell.value for cell in sheet["B"]] == expected
    assert {cell.data_type for row in sheet for cell in row} == {"n", "s"}
    assert [cell.value for cell in sheet[2]][3:] == ["=Yes", 0.01798621, 0.98201379]


def test_a_class_called_minus_one_keeps_its_name_in_partition_csv(write, tmp_path):
    table = write("x,y\n" + "".join(f"{n % 7},{n % 2 * 2 - 1}\n" for n in range(80)))
    settings = {"clients": 2, "rounds": 1, "workers": 1, "partition": "iid", "out": "run"}
    api.simulate(dataset=str(table), target="y", report=False, verbose=False, **settings)
    assert (tmp_path / "run/partition.csv").read_text().startswith("shard,-1,1\n")


def test_a_workbook_converts_text_only_if_nothing_is_lost(run, site, write):
    texts = ["#N/A", "1.234", "1234567890123456", "2023-02-30", "1900-01-05"]
    converted = {
        "0,12345678901234566": 0.12345678901234566,
        "2024-02-29 13:30:00": datetime.datetime(2024, 2, 29, 13, 30),
        "a\x07_x0041_": "a_x0007__x005F_x0041_",  # Excel decodes these, and openpyxl does not.
    }
    rows = "".join(f"60,5;2;{cell}\n" for cell in [*texts, *converted])
    table = write(f"age;pain;note\n{rows}")
    run("predict", site, table, "--out", "out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx")["Predictions"]
    assert [cell.value for cell in sheet["C"][1:]] == [*texts, *converted.values()]
    assert (sheet["A2"].value, sheet["C2"].data_type) == (60.5, "s")


def test_a_refused_workbook_leaves_no_rows_on_the_disk(run, site, write, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    table = write(f"age,pain,note\n60,2,short\n60,2,{'x' * 32_768}\n")
    with pytest.raises(InputError, match="more than the 32,767 letters"):
        run("predict", site, table, "--out", "out.xlsx")
    assert {path.name for path in tmp_path.iterdir()} == {"site", "new.csv"}


def test_added_columns_leave_the_users_own_alone(run, site, write):
    [row] = parsed(run("predict", site, write("age,pain,Prediction\n60,Dull ache,mine\n")).out)
    assert list(row)[2:] == ["Prediction", "prediction_2", "probability_No_2", "probability_Yes_2"]
    assert (row["Prediction"], row["prediction_2"]) == ("mine", "Yes")


def test_semicolons_and_decimal_commas_come_back(run, site, write, tmp_path):
    run("predict", site, write("age;pain;x\n60,0;Dull ache;-1,5\n"), "--out", "out.csv")
    line = (tmp_path / "out.csv").read_text().splitlines()[1]
    assert line == "60,0;Dull ache;-1,5;Yes;0,18242552;0,81757448"


def test_a_workbook_and_a_parquet_file_keep_their_values(run, site, tmp_path):
    day = datetime.datetime(2024, 2, 29)
    own = {"id": 12345678901234, "code": "007", "seen": day, "age": 60, "pain": "Dull ache"}
    book = openpyxl.Workbook()
    for row in own, own.values():
        book.active.append(list(row))
    book.save("new.xlsx")
    [row] = parsed(run("predict", site, "new.xlsx").out)
    assert list(row.values())[:6] == [str(own["id"]), "007", "2024-02-29", "60", "Dull ache", "Yes"]
    run("predict", site, "new.xlsx", "--out", "out.xlsx")
    assert list(openpyxl.load_workbook("out.xlsx").active.values)[1][:6] == (*own.values(), "Yes")

    table = pa.Table.from_pylist([own | {"tags": [1, 2], "empty": None}])
    pyarrow.parquet.write_table(table, "new.parquet")
    run("predict", site, "new.parquet", "--out", "out.parquet")
    written = pyarrow.parquet.read_table("out.parquet")
    assert written.select(range(7)).to_pylist() == table.to_pylist()
    assert written["probability_Yes"].to_pylist() == pytest.approx(CHANCES[:1])
    [row] = parsed(run("predict", site, "new.parquet").out)
    assert (row["seen"], row["tags"], row["empty"]) == ("2024-02-29 00:00:00", "[1, 2]", "")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_no_cell_can_drive_the_terminal(run, site, write, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    said = run("predict", site, write("age,pain,\x1b[1m\n" + "60,x\x1b[2Jy,1\n" * 50))
    assert all("x?[2Jy" in text and "\x1b" not in text for text in said)
    assert ("Yes         73.1%" in said.out and "Not shown: 10 rows" in said.out) == is_terminal


def test_the_preview_shows_markup_as_text_and_fits_the_terminal(run, site, write, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(terminal.console, "width", 52)
    said = run("predict", site, write("note,age,pain\n[red]a :smile: [/b],60,Dull ache\n"))
    assert [line.rstrip() for line in said.out.splitlines()] == [
        "note                 age  prediction  probability",
        "[red]a :smile: [/b]  60   Yes         81.8%",
        "Not shown: 1 column. --out predictions.csv writes all.",
    ]


def test_evaluate_scores_a_sites_model(run, site, write, tmp_path):
    def with_targets(*targets):
        return write("".join(map("{},{}\n".format, ROWS.splitlines(), ("ill", *targets))))

    table = with_targets("Yes", "No", "no", "", "Yes")
    said = run("evaluate", site, "--test-data", table, "--json")
    loss = -sum(map(math.log, [CHANCES[0], 1 - CHANCES[1], 1 - CHANCES[2], CHANCES[4]])) / 4
    scores = json.loads(said.out)
    # Wilson's interval for three of four.
    assert scores.pop("intervals")["accuracy"] == pytest.approx([0.3006, 0.9544], abs=1e-4)
    assert scores == {
        "round": 7,
        "samples": 4,
        "accuracy": 0.75,
        "loss": pytest.approx(loss),
        "balanced_accuracy": 0.75,
        "auc": 0.5,
        "average_precision": pytest.approx((1 / 2 + 2 / 3) / 2),
        "sensitivity": 1,
        "specificity": 0.5,
        "class_accuracy": {"No": 0.5, "Yes": 1},
    }
    assert "1 row with no ill" in said.err
    with pytest.raises(InputError, match="Name one with --test-data"):
        run("evaluate", site)
    with pytest.raises(InputError, match="no column ill"):
        run("evaluate", site, "--test-data", write(ROWS))

    table, regression = with_targets(250, 100, 330, 190, 280), site_folder(tmp_path / "other", ())
    scores = json.loads(run("evaluate", regression, "--test-data", table, "--json").out)
    assert (scores["mae"], scores["rmse"]) == pytest.approx((6, 10))


def test_evaluate_repeats_the_runs_own_scores(run, trained):
    for number in 1, 2:
        scores = json.loads(run("evaluate", trained, "--round", number, "--json").out)
        for name in "accuracy", "loss":
            assert scores[name] == pytest.approx(float(metrics(trained)[number][f"test_{name}"]))
    assert "on 40 rows" in run("evaluate", trained).out


def test_a_site_answers_as_the_server_does(run, trained, write, tmp_path):
    (tmp_path / "site").mkdir()
    for name in "model.safetensors", "schema.toml":
        shutil.copy(trained / name, "site")
    table = write("age,pain\n61,dull\n40,\n")
    assert run("predict", "site", table).out == run("predict", trained, table).out
    shutil.copy(site_folder(tmp_path / "other") / "schema.toml", "site")
    with pytest.raises(InputError, match="does not fit its schema"):
        run("predict", "site", table)


def test_export_writes_the_weights_of_any_kept_round(run, trained, site, tmp_path):
    run("export", trained, "--round", 1, "--format", "safetensors", "--out", "weights")
    first = load_file(trained / "models/round-0001.safetensors")
    torch.testing.assert_close(load_file("weights"), first, rtol=0, atol=0)
    (site / "schema.toml").unlink()  # as after a run on images
    run("export", site, "--out", "site.safetensors")
    assert load_file("site.safetensors")["output.weight"][1].tolist() == WEIGHTS


def test_onnx_prepares_the_cells_itself(run, site, tmp_path):
    run("export", site, "--format", "onnx", "--out", "m.onnx")
    assert onnx.load("m.onnx").ir_version == 7
    ages = np.array([60, 45, np.nan, 50, 70])
    for pains in ["Dull ache", "Übel", "2", "", "new"], [" dULL aChe", "übel ", "2.0", "N/A", "2x"]:
        found = answers_of("m.onnx", Age=ages, pain=np.array(pains, object))
        assert list(found) == ["prediction", "probability_No", "probability_Yes"]
        assert found["prediction"].tolist() == ["Yes", "No", "Yes", "No", "Yes"]
        assert found["probability_Yes"] == pytest.approx(CHANCES, abs=1e-6)
    alone = answers_of("m.onnx", Age=ages[3:4], pain=np.array([""], object))
    assert alone["probability_Yes"] == pytest.approx(CHANCES[3:4], abs=1e-6)

    columns = [COLUMNS[0] | {"name": "prediction"}, COLUMNS[1]]
    run("export", site_folder(tmp_path / "other", (), columns), "--out", "r.onnx")
    found = answers_of("r.onnx", prediction=ages, pain=np.array(pains, object))
    assert found["prediction_2"] == pytest.approx([260, 100, 330, 170, 280])


def test_onnxruntime_agrees_with_predict_on_a_trained_model(run, trained):
    rows = parsed(run("predict", trained, trained.parent / "test.csv", "--round", 1).out)
    run("export", trained, "--round", 1, "--out", "m.onnx")
    pains = np.array([row["pain"] for row in rows], object)
    found = answers_of("m.onnx", age=np.array(numbers(rows, "age")), pain=pains)
    assert list(found) == list(rows[0])[3:]
    assert found.pop("prediction").tolist() == [row["prediction"] for row in rows]
    for name, chances in found.items():
        assert chances == pytest.approx(numbers(rows, name), abs=1e-6)


def test_a_missing_extra_names_its_command(run, site, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match=r"pip install '\.\[export\]'"):
        run("export", site, "--out", "m.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("has_onnxruntime", [True, False])
def test_a_trace_that_suits_only_some_batch_sizes_is_refused(monkeypatch, has_onnxruntime):
    class Apply(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x)

    if not has_onnxruntime:
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    example = {"x": torch.ones(2, 4)}
    for function, cause in (
        (lambda x: x / len(x), r"test_table_models\.py, line \d+ turns a tensor"),
        (lambda x: x if x.sum() > 0 else -x, r"test_table_models\.py, line \d+ turns a tensor"),
        (lambda x: x if x.shape[0] < 9 else -x, "Not all values of rows"),
    ):
        with pytest.raises(InputError, match=cause):
            trace(Apply(function), example, {0: "rows"})
    model = Apply(lambda x: x / 2 if x.shape[0] > 1 else x)
    traced = trace(model, example, {0: "rows"})
    assert Path(__file__).name.encode() not in traced
    check_trace(traced, model, {"x": torch.rand(3, 4)})
    with pytest.raises(InputError, match="would give other answers"):
        check_trace(traced, model, {"x": torch.ones(1, 4)})


def train_on_images(folder, model):
    pixels = np.random.default_rng(0).integers(0, 256, (48, 8, 8, 3), np.uint8)
    for index, image in enumerate(pixels):
        (place := folder / "photos" / "abcd"[index // 12]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(place / f"{index:02}.png")
    settings = {"clients": 1, "workers": 1, "rounds": 1, "image_size": 8, "out": "run"}
    api.simulate(model, dataset="photos", report=False, verbose=False, **settings)
    return pixels


@pytest.mark.slow
@pytest.mark.filterwarnings("error::DeprecationWarning", "error::FutureWarning")
def test_onnx_of_an_image_run_takes_plain_pixels(run, tmp_path):
    pixels = train_on_images(tmp_path, "small-cnn")
    run("predict", "run", "photos/a", "--out", "out.csv")
    with pytest.raises(InputError, match="trained on images"):
        run("predict", "run", "out.csv")
    printed = json.loads(run("predict", "run", "photos/a", "--json").out)
    assert [list(row) for row in printed] == [["image", "prediction", "probabilities"]] * 12
    run("export", "run", "--out", "m.onnx")
    rows, found = (
        parsed((tmp_path / "out.csv").read_text()),
        answers_of("m.onnx", image=pixels[:12]),
    )
    assert [row["prediction"] for row in printed] == [row["prediction"] for row in rows]
    assert found.pop("prediction").tolist() == [row["prediction"] for row in rows]
    for name, chances in found.items():
        assert chances == pytest.approx(numbers(rows, name), abs=1e-5)


@pytest.mark.slow
def test_a_model_that_onnx_would_get_wrong_is_refused(run, write, tmp_path):
    write(NET.format(width=4), "net.py")
    pixels = train_on_images(tmp_path, "net.py:build")
    with pytest.raises(InputError, match=r"net\.py, line 10 .* x\.shape\[0\] for len\(x\)"):
        run("export", "run", "--out", "m.onnx")
    write(NET.format(width=4).replace("len(x)", "x.shape[0]"), "mended.py")
    run("export", "run", "--model", "mended.py:build", "--out", "m.onnx")
    assert len(answers_of("m.onnx", image=pixels[:5])["prediction"]) == 5
