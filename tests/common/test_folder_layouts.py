"""Which of a folder's subfolders are parts and which are classes, and what is said of them."""

import json
import os
import zlib

import numpy as np
import pytest
from PIL import Image

from fedloom.common.data.image_cache import load_images
from fedloom.common.data.source import read_image_folder
from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment, MachineSettings
from fedloom.common.tasks.data import LoadOptions
from fedloom.common.tasks.registry import create_task
from support import free_port


def make(root, layout):
    """`layout` is as in "train/a:10 train/b:5"."""
    for place, number in (entry.split(":") for entry in layout.split()):
        (root / place).mkdir(parents=True, exist_ok=True)
        rng = np.random.RandomState(zlib.crc32(os.fsencode(place)))
        for index in range(int(number)):
            pixels = rng.randint(0, 256, (4, 4), np.uint8)
            Image.fromarray(pixels).save(root / place / f"{index}.png")
    return root


def server_notes(settings, machine):
    return create_task(settings).load_server_data(LoadOptions(machine)).notes


def experiment(**values):
    return Experiment.from_values({"image_size": 4, "clients": 1, "min_samples": 1} | values)


def found(root, machine):
    """For each class, its numbers of training and of test images."""
    dataset = create_task(experiment(dataset=str(root))).dataset
    train, test = (load_images(dataset, s, machine).labels.tolist() for s in ("train", "test"))
    return {name: (train.count(i), test.count(i)) for i, name in enumerate(dataset.classes)}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("TRAIN", "Validation"),
        ("training_set", "test_set"),
        ("trainset", "valset"),
        ("TrainingData", "TestImages"),
        ("train2017", "val2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train", "holdout"),
    ],
)
def test_parts_are_known_by_their_usual_names(tmp_path, machine, train, test):
    make(tmp_path, f"{train}/a:7 {train}/b:6 {test}/A:3 {test}/b:2")
    assert list(found(tmp_path, machine).values()) == [(7, 3), (6, 2)]


@pytest.mark.parametrize(
    ("beside", "counts"),
    [
        ("test:4 valid/a:3", (10, 3)),
        ("test/unknown:4 valid/a:3", (10, 3)),
        ("test/a:4 valid/a:3", (10, 4)),
        ("testing/a:4 val/a:3", (10, 3)),
        ("test:4", (8, 2)),
        ("", (8, 2)),
    ],
)
def test_the_test_images_are_the_first_labelled_part_or_a_fifth(tmp_path, machine, beside, counts):
    classes = found(make(tmp_path, f"train/a:10 train/b:10 {beside}"), machine)
    assert list(classes) == ["a", "b"] and classes["a"] == counts


@pytest.mark.parametrize(
    "layout",
    [
        "car:5 train:5",
        "car/2024:5 train/2024:5",
        "invalid:5 valid:5",
        "test_tube/x:5 train_station/x:5",
        "eval:5 sleep:5 training:5",
    ],
)
def test_classes_that_only_sound_like_parts_stay_classes(tmp_path, machine, layout):
    names = [entry.split(":")[0].split("/")[0] for entry in layout.split()]
    assert found(make(tmp_path, layout), machine) == dict.fromkeys(names, (4, 1))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("Training:5 Testing:5", "Training has no images by class"),
        ("train/cat:5 train/dog:5 test/cats:5 test/dogs:5", "no class in common.* cats"),
        ("A:5 a:5 b:5", "'A' and 'a', whose names differ only in case"),
        ("train/a:5 train/b:5 test/B:5 test/b:5", "test has the folders 'B' and 'b'"),
        ("Train/a:5 train/b:5 test/b:5", "'Train' and 'train'"),
        ("a\u200bb:5 a\u200cb:5", r"'a\\u200bb' and 'a\\u200cb'"),
    ],
)
def test_a_folder_that_could_mean_two_things_is_refused(tmp_path, machine, layout, message):
    make(tmp_path, layout)
    if len(list(tmp_path.rglob("*.png"))) < 5 * len(layout.split()) or (
        layout.startswith("Train/") and len(list(tmp_path.iterdir())) < 3
    ):
        pytest.skip("this file system ignores case")
    with pytest.raises(InputError, match=message):
        found(tmp_path, machine)


def test_names_that_are_not_utf8_stay_apart_also_between_machines(tmp_path, machine):
    try:
        dog, horse = os.fsdecode(b"\xb9\xb7"), os.fsdecode(b"\xc2\xed")  # in GBK
        make(tmp_path, f"ours/{dog}:5 ours/{horse}:10 theirs/{horse}:1")
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only Unicode names")
    assert found(tmp_path / "ours", machine) == {r"\xb9\xb7": (4, 1), r"\xc2\xed": (8, 2)}

    def read(folder, classes):
        dataset = create_task(experiment(classes=classes)).dataset
        return read_image_folder(dataset, tmp_path / folder, lambda *_: None).labels.tolist()

    with pytest.raises(InputError, match="is not a class of this run"):
        read("theirs", r"cat,\xb9\xb7")
    assert read("theirs", "cat,??") == [1]  # as release 0.1 names the class
    with pytest.raises(InputError, match="is not a class of this run"):
        read("ours", "cat,??")


def test_the_cache_follows_the_layout_and_is_not_trusted_from_an_earlier_reader(tmp_path):
    root, machine = (
        make(tmp_path / "p", "train/a:10 train/b:10"),
        MachineSettings(cache_dir=tmp_path / "c"),
    )
    assert found(root, machine)["a"] == (8, 2)
    assert found(make(root, "val/a:3"), machine)["a"] == (10, 3)

    make(flat := tmp_path / "flat", "a:5 b:5")
    dataset = create_task(experiment(dataset=str(flat))).dataset
    machine = MachineSettings(cache_dir=tmp_path / "old")
    right = load_images(dataset, "train", machine).fingerprint
    files = sorted(flat.resolve().glob("*/*"))
    stamp = [[str(p), p.stat().st_size, p.stat().st_mtime_ns] for p in files]  # as 0.1 writes it
    [about] = tmp_path.glob("old/decoded/*/about.json")
    about.write_text(json.dumps({"stamp": stamp, "fingerprint": "wrong"}))
    assert load_images(dataset, "train", machine).fingerprint == right


def test_what_was_found_is_the_same_from_the_cache_and_unsaid_for_built_in_data(tmp_path, machine):
    make(tmp_path, "train/a:7 train/b:6 train/empty:0 valid/a:3 test:2")
    for _ in range(2):
        assert server_notes(experiment(dataset=str(tmp_path)), machine) == [
            "Found 13 training images in 2 of 2 classes: a 7, b 6",
            "Found 3 test images in 1 of 2 classes: a 3, b 0",
            "Skipped (not a folder of images, or outside the class folders): test/, train/empty/",
        ]
    assert not server_notes(Experiment.from_values({"dataset": "digits"}), machine)


def test_server_and_client_print_what_they_found_and_the_clients_stays_there(fedloom, tmp_path):
    make(tmp_path, "test/a:3 test/b:2 photos/a:7 photos/b:6 photos/diary:0")
    settings = "--test-data test --clients 1 --rounds 1 --image-size 4 --model mlp --linger 0"
    server = fedloom.start(f"server {settings} --port {(port := free_port())} --out run")
    client = fedloom.start(f"client 127.0.0.1:{port} --local-data photos").wait()
    assert "Found 13 images in 2 of 2 classes: a 7, b 6" in client
    assert "Skipped (not a folder of images, or outside the class folders): diary/" in client
    said = server.wait()
    assert "Found 5 test images in 2 of 2 classes: a 3, b 2" in said
    assert "diary" not in said + (tmp_path / "run/events.jsonl").read_text("utf-8")
