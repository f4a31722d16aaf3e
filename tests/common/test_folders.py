"""Folders of images, as people really keep them."""

import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from fedloom.common.data import image_folders
from fedloom.common.data.image_cache import load_images
from fedloom.common.data.source import make_client_shards, read_image_folder
from fedloom.common.data.user_data import UserDataSource
from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment
from fedloom.common.tasks.registry import create_task
from support.pictures import fill

# Dark at the top and light at the bottom, so that a turn shows.
UPRIGHT = Image.fromarray(np.repeat([[40], [200]], 24, 0).repeat(48, 1).astype(np.uint8))


def dataset(**values):
    return create_task(Experiment.from_values({"image_size": 4} | values)).dataset


def read(folder, classes="cat,dog"):
    return read_image_folder(dataset(classes=classes), folder, lambda *_: None)


def sideways(path):
    (exif := Image.Exif())[0x0112] = 6  # as a phone that is held upright stores it
    UPRIGHT.rotate(90).convert("RGB").save(path, exif=exif)


def transparent(path):
    black = Image.new("RGBA", UPRIGHT.size)
    black.putalpha(UPRIGHT.point(lambda grey: 255 - grey))
    black.save(path)


def wide(path):
    (canvas := Image.new("L", (144, 48))).paste(UPRIGHT, (48, 0))
    canvas.save(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("phone.JPG", sideways),
        ("clear.PNG", transparent),
        ("wide.bmp", wide),
        ("print.jpeg", UPRIGHT.convert("CMYK").save),
        ("palette.gif", UPRIGHT.save),
        ("large.webp", UPRIGHT.resize((900, 900), Image.NEAREST).save),
        ("new.avif", UPRIGHT.convert("RGB").save),
        ("scan.tif", Image.fromarray(np.asarray(UPRIGHT).astype(np.uint16) * 257).save),
        ("scan.png", Image.fromarray(np.asarray(UPRIGHT).astype(np.uint16) * 257).save),
    ],
)
def test_every_kind_of_file_gives_the_same_picture(tmp_path, name, save):
    (tmp_path / "cat").mkdir()
    save(tmp_path / "cat" / name)
    [pixels] = read(tmp_path).images.pixels
    assert pixels.shape == (4, 4, 3)
    assert np.abs(pixels[0] - 40.0).max() < 25 and np.abs(pixels[3] - 200.0).max() < 25


def test_classes_match_by_name_and_strays_are_passed_over(tmp_path):
    for place in "Dog ", unicodedata.normalize("NFD", "éland/2024"), "__MACOSX/dog", ".git":
        (tmp_path / place).mkdir(parents=True)
        UPRIGHT.save(tmp_path / place / "a.png")
    (tmp_path / "notes").mkdir()
    for stray in "README.txt", "Dog /Thumbs.db", "Dog /._a.png", "notes/todo.md":
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "Dog /loop").symlink_to(tmp_path)
    assert sorted(read(tmp_path, "cat,dog,fox,éland").labels) == [1, 3]
    assert dataset(test_data=tmp_path).classes == ("Dog", "éland")


def test_an_unknown_class_and_every_damaged_image_are_named(tmp_path, monkeypatch):
    (tmp_path / "dogs").mkdir()
    UPRIGHT.save(good := tmp_path / "dogs/good.jpg")
    with pytest.raises(InputError, match=r"dogs is not a class .* Did you mean dog\?"):
        read(tmp_path)
    (tmp_path / "dogs/cut.jpg").write_bytes(good.read_bytes()[:-20])
    (tmp_path / "dogs/empty.png").touch()
    with pytest.raises(InputError, match=r"2 images: .*cut.jpg .*truncated.*empty.png"):
        read(tmp_path, "cat,dogs")
    with pytest.raises(InputError, match="has no images by class"):
        read(tmp_path / "dogs")
    with pytest.raises(InputError, match=r"Cannot read the folder .*nowhere"):
        read(tmp_path / "nowhere")
    monkeypatch.setattr(image_folders, "MAX_DECODED_BYTES", 100)
    with pytest.raises(InputError, match="Lower --image-size"):
        read(tmp_path, "cat,dogs")


def test_a_folder_comes_apart_by_content_or_as_its_train_and_test(tmp_path, machine):
    first = fill(tmp_path / "first", [0, 1], slice(20))
    renamed = shutil.copytree(first, tmp_path / "renamed")
    for index, file in enumerate(sorted(renamed.glob("*/*"), reverse=True)):
        file.rename(file.with_stem(f"x{index}"))
    fill(tmp_path / "ready/Train", [0, 1], slice(7)), fill(tmp_path / "ready/val", [1], slice(7, 9))

    def splits(folder):
        return [load_images(dataset(dataset=str(folder)), s, machine) for s in ("train", "test")]

    train, test = splits(first)
    assert (np.bincount(train.labels).tolist(), np.bincount(test.labels).tolist()) == (
        [16, 16],
        [4, 4],
    )
    assert not {p.tobytes() for p in train.pixels} & {p.tobytes() for p in test.pixels}
    assert [part.fingerprint for part in splits(renamed)] == [train.fingerprint, test.fingerprint]
    assert [len(part.labels) for part in splits(tmp_path / "ready")] == [14, 2]


def test_a_holdout_is_disjoint_from_what_is_trained_on():
    source = UserDataSource(range(200), "data")
    train, held, _ = make_client_shards(
        source, np.arange(100, 140), Experiment.from_values({"holdout": 0.25})
    )
    assert 2 <= len(held) <= 18 and set(train.rows) == set(range(100, 140)) - set(held.rows)
    train, held, _ = make_client_shards(
        source, np.arange(1), Experiment.from_values({"holdout": 0.9})
    )
    assert (train.rows.tolist(), held) == ([0], None)
