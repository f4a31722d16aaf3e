"""A client for each writer: in WRITER/CLASS folders, or in a column of Parquet files."""

import io
import json
import os
import shutil
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from fedloom.common.combination_checks import check_settings
from fedloom.common.data import writer_folders
from fedloom.common.errors import InputError
from fedloom.common.settings import config, setting_names
from fedloom.lab.run_setup import prepare_run, resolve_command_settings

WRITERS = "ann/cat:10 ann/dog:5 w10/dog:10 w2/Cat:5"


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def pictures(layout):
    """Yield the folder and the content of each image in a layout such as "ann/cat:10 bob/dog:5"."""
    for place, number in (entry.split(":") for entry in layout.split()):
        rng = np.random.RandomState(zlib.crc32(place.encode()))
        for _ in range(int(number)):
            yield place, png(rng.randint(0, 256, (4, 4), np.uint8))


def make(root, layout):
    for index, (place, content) in enumerate(pictures(layout)):
        (root / place).mkdir(parents=True, exist_ok=True)
        (root / place / f"{index}.png").write_bytes(content)
    return root


def hub_file(path, layout, classes=("cat", "dog"), declared=True, **columns):
    """Write a Parquet file with FEMNIST's columns."""
    rows = [(*place.split("/"), content) for place, content in pictures(layout)]
    femnist = {
        "image": [{"bytes": content, "path": None} for _, _, content in rows],
        "writer_id": [writer for writer, _, _ in rows],
        "hsf_id": [index % 3 for index in range(len(rows))],
        "character": [classes.index(name) if name in classes else -1 for _, name, _ in rows],
    }
    features = {"image": {"_type": "Image"}, "character": {"_type": "ClassLabel", "names": classes}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if declared else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(femnist | columns, metadata=metadata), path)
    return path


def prepare(root, **values):
    values = {"dataset": str(root), "image_size": 4, "grey": True} | values
    values["cache_dir"] = os.environ["FEDLOOM_CACHE_DIR"]
    check_settings(values, setting_names(config.SIMULATION_GROUPS))
    return prepare_run(resolve_command_settings(values, has_all_data=True))


def natural(root, **values):
    return prepare(root, partition="natural", **values).data


def shards(data):
    """Return the class and the pixels of each writer's training images."""
    pixels, labels = data.train.images.pixels, data.train.labels
    return {
        name: {(data.classes[labels[row]], pixels[row].tobytes()) for row in data.partition.rows(s)}
        for s, name in enumerate(data.site_names)
    }


def test_each_writer_gets_its_own_images_and_the_others_are_for_testing(tmp_path):
    run = prepare(make(tmp_path, WRITERS), partition="natural")
    assert run.task.experiment.data.clients == 3 and run.data.classes == ("cat", "dog")
    assert run.data.site_names == ("ann", "w2", "w10")
    found = shards(run.data)
    tested = {image.tobytes() for image in run.data.test_source.images.pixels}
    assert len(tested) == 6  # A fifth of 15 cats and of 15 dogs.
    for file in tmp_path.rglob("*.png"):
        writer, name = file.parts[-3:-1]
        pixels = np.asarray(Image.open(file)).tobytes()
        assert ((name.lower(), pixels) in found[writer]) != (pixels in tested)
    assert sum(map(len, found.values())) == 24


@pytest.mark.parametrize(
    "test", ["test/cy/cat:2 test/cy/dog:1 test/ann/dog:2", "val/cat:2 val/dog:3"]
)
def test_a_test_part_is_by_writer_or_by_class(tmp_path, test):
    data = natural(make(tmp_path, f"train/ann/cat:4 train/ann/dog/old:3 train/bob/dog:1 {test}"))
    assert data.counts == {"cat": [4, 0], "dog": [3, 1]}
    assert np.bincount(data.test_source.labels).tolist() == [2, 3]


def test_writers_may_be_named_like_the_classes(tmp_path):
    make(tmp_path, "data/train/0/0:1 data/train/1/1:2 data/test/0/1:3 other/1/0:4")
    assert natural(tmp_path / "data").test_source.labels.tolist() == [1] * 3
    assert natural(tmp_path / "data", test_data=tmp_path / "other").test_source.labels.sum() == 0


def test_a_writer_of_one_image_keeps_it_and_no_copy_of_it_is_tested(tmp_path):
    make(tmp_path, "all/cat:20 all/dog:20")
    for file in sorted(tmp_path.glob("all/cat/*")):
        (tmp_path / f"w{file.stem}/cat").mkdir(parents=True)
        shutil.copy(file, tmp_path / f"w{file.stem}/cat")
    data = natural(tmp_path, clients_per_round=15)
    assert data.counts == {"cat": [20] + [1] * 20, "dog": [16] + [0] * 20}
    assert data.test_source.labels.tolist() == [1] * 4


def test_a_moved_image_changes_the_data_even_after_a_settled_scan(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_folders, "SETTLING_NANOSECONDS", 0)
    make(tmp_path, "train/ann/cat:2 train/ann/dog:2 train/bob/dog:2 test/cat:1")
    before = natural(tmp_path)
    (tmp_path / "train/ann/dog/2.png").rename(tmp_path / "train/bob/dog/2.png")
    after = natural(tmp_path)
    assert (before.counts["dog"], after.counts["dog"]) == ([2, 2], [1, 3])
    assert before.train.fingerprint != after.train.fingerprint


def test_what_is_left_out_is_said(tmp_path):
    (tmp_path / "empty/cat").mkdir(parents=True)
    notes = natural(make(tmp_path, f"{WRITERS} ann:1")).notes
    assert "Skipped (not a folder of images, or outside the class folders): empty/" in notes
    assert f"Skipped (not in a class folder): ann{os.sep}30.png" in notes


@pytest.mark.parametrize(
    ("layout", "tops"),
    [
        (WRITERS, "ann,w10,w2"),
        ("train/a/x:5 train/a/y:5 train/b/x:5 test/a/x:1", "a,b"),
        ("a/0:5 a/1:5 b/1:5 b/2:5 c/2:5 c/3:5 d/3:5 d/4:5", "a,b,c,d"),
    ],
)
def test_recurring_subfolders_are_refused_until_one_reading_is_chosen(tmp_path, layout, tops):
    make(tmp_path, layout)
    with pytest.raises(InputError, match=f"two ways.*--partition natural.*--classes {tops}$"):
        prepare(tmp_path)
    small = {"clients": 1, "min_samples": 1}
    chosen = prepare(tmp_path, classes=tops, **small).data
    released = prepare(tmp_path, defaults_version=1, **small).data
    assert ",".join(chosen.classes) == tops and chosen.partition_hash == released.partition_hash


@pytest.mark.parametrize(
    "layout",
    [
        "cat/images:5 dog/images:5",
        "cat/siamese:5 cat/manx:5 cat/other:5 dog/pug:5 dog/collie:5 dog/other:5",
        "cat:20 cat/old:2 cat/new:2 dog:20 dog/old:2 dog/new:2",
    ],
)
def test_classes_with_subfolders_of_their_own_stay_classes(tmp_path, layout):
    assert prepare(make(tmp_path, layout), clients=1, min_samples=1).data.classes == ("cat", "dog")


@pytest.mark.parametrize(
    ("layout", "values", "message"),
    [
        ("cat:5 dog:5", {}, "needs a folder for each writer"),
        ("a/cat:5 b/cat:5", {}, "one class, cat"),
        ("a/train/cat:5 a/test/cat:5 b/train/dog:5", {}, "Put the split first"),
        ("train/a/cat:1 train/a/dog:1 test/b/cats:1 test/c/dogs:1", {}, "No folder in .*test"),
        (WRITERS, {"clients": 4}, "clients is 4, but .* has 3 writers"),
        (WRITERS, {"clients_per_round": 4}, r"between min_clients \(2\) and clients \(3\)"),
        (WRITERS, {"min_samples": 3}, "min_samples has no effect with partition natural"),
        (WRITERS, {"classes": "cat,fox"}, "has the class dog, which is not one of this run's"),
        (WRITERS, {"site_column": "w"}, "site_column is for images in Parquet files"),
    ],
)
def test_a_wrong_natural_partition_says_what_to_do(tmp_path, layout, values, message):
    with pytest.raises(InputError, match=message):
        natural(make(tmp_path, layout), **values)


@pytest.mark.parametrize(
    "values", [{"dataset": "digits"}, {"classes": "a,b"}, {"dataset": "t.csv", "target": "y"}]
)
def test_data_without_writers_has_no_natural_partition(values):
    with pytest.raises(InputError, match="partition natural needs images by writer"):
        check_settings({"partition": "natural"} | values)


def test_parquet_files_give_the_same_shards_as_folders(tmp_path):
    folders = natural(make(tmp_path / "folders", "ann/cat:10 ann/dog:5 w10/dog:10 w2/cat:5"))
    hub_file(tmp_path / "hub/data/train-00000-of-00002.parquet", "w2/cat:5 ann/dog:5")
    hub_file(tmp_path / "hub/data/train-00001-of-00002.parquet", "w10/dog:10 ann/cat:10")
    hub_file(tmp_path / "hub/data/test-00000-of-00001.parquet", "cy/secret:3")
    data = prepare(tmp_path / "hub", site_column="Writer_ID").data
    assert shards(data) == shards(folders) and data.partition_hash == folders.partition_hash
    reason = "no labels, or not the training or test split"
    assert f"Skipped ({reason}): data/test-00000-of-00001.parquet" in data.notes


def test_parquet_classes_may_differ_only_in_case(tmp_path):
    hub_file(tmp_path / "train.parquet", "x/a:3 x/A:2 y/a:1", classes=("0", "A", "a"))
    hub_file(tmp_path / "validation.parquet", "z/a:2", classes=("a", "A"))
    data = prepare(tmp_path, site_column="writer_id").data
    assert data.counts == {"0": [0, 0], "A": [2, 0], "a": [3, 1]}
    assert data.test_source.labels.tolist() == [2, 2]


def test_a_parquet_file_without_metadata_can_be_split_in_any_way(tmp_path):
    file = hub_file(tmp_path / "all.parquet", "x/cat:10 y/dog:10", declared=False)
    assert prepare(file, site_column="writer_id").data.counts == {"0": [8, 0], "1": [0, 8]}
    data = prepare(file, label_column="hsf_id", partition="iid", clients=1).data
    assert data.classes == ("0", "1", "2") and not data.site_names


@pytest.mark.parametrize(
    ("columns", "values", "message"),
    [
        ({}, {"site_column": "writer"}, "no column writer.*Did you mean writer_id"),
        ({}, {"site_column": None, "partition": "natural"}, "--site-column writer_id"),
        ({}, {"partition": "iid"}, "site_column is for --partition natural"),
        ({"writer_id": ["x"] * 9 + [None]}, {}, "writer_id has no value in 1 of the 10 rows"),
        ({"character": [0] * 9 + [-1]}, {}, "character has no value in 1 of the 10 rows"),
        ({"character": [0] * 9 + [2]}, {}, "labels beyond its 2 classes"),
        (
            {"image": [{"bytes": b"no"}] * 10},
            {},
            r"10 images: row 1 of \S+ \(cannot identify image\)",
        ),
        ({"declared": False, "label": [0] * 10}, {}, "any of character, label.*--label-column"),
        ({}, {"target": "character", "image_size": 32, "grey": False}, "--label-column character"),
    ],
)
def test_a_wrong_parquet_file_says_what_to_do(tmp_path, columns, values, message):
    file = hub_file(tmp_path / "all.parquet", "x/cat:5 y/dog:5", **columns)
    with pytest.raises(InputError, match=message):
        prepare(file, **{"site_column": "writer_id"} | values)


def test_a_missing_parquet_file_is_noticed(tmp_path):
    hub_file(tmp_path / "train-00000-of-00002.parquet", "x/cat:5 y/dog:5")
    with pytest.raises(InputError, match="one of 2 files, and its folder has 1"):
        prepare(tmp_path, site_column="writer_id")


@pytest.mark.slow
def test_real_clients_train_as_simulated_ones_and_the_report_names_the_writers(fedloom, tmp_path):
    make(tmp_path / "data", "ann/cat:15 ann/dog:15 bob/dog:10 tiny/cat:1")
    same = (
        "--dataset data --partition natural --image-size 4 --model linear --fraction 1 --rounds 2"
    )
    fedloom.start(f"simulate {same} --workers 1 --out simulated").wait()
    fedloom.start(f"run {same} --linger 0 --report --out real").wait()
    simulated, real = (tmp_path / run / "model.safetensors" for run in ("simulated", "real"))
    assert simulated.read_bytes() == real.read_bytes()
    writers = (tmp_path / "real/writers.csv").read_text("utf-8-sig")
    assert writers.split() == ["shard,writer", "0,ann", "1,bob", "2,tiny"]
    assert "2: tiny" in (tmp_path / "real/report.html").read_text("utf-8")
