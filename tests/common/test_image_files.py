"""Files of more than 8 bits, HEIC, and files that cannot be read."""

import os
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from fedloom.common.data import image_files
from fedloom.common.data.image_cache import load_images
from fedloom.common.data.image_files import BitDepthConverter, read_images
from fedloom.common.data.image_folders import bit_depth_converter
from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment
from fedloom.common.tasks.registry import create_task


def save(path, value, dtype):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((4, 4), value, dtype)).save(path)
    return path


def greys(files, scale=None):
    return read_images(files, (4, 4, 1), scale or BitDepthConverter(files))[:, 0, 0, 0].tolist()


def splits(root, machine):
    dataset = create_task(Experiment.from_values({"dataset": str(root), "image_size": 4})).dataset
    return [load_images(dataset, split, machine) for split in ("train", "test")]


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("uint16", [3, 250], [3, 250]),
        ("uint16", [12, 1000], [3, 250]),
        ("uint16", [48, 4000], [3, 250]),
        ("uint16", [768, 64000], [3, 250]),
        ("uint16", [768, 4096], [3, 16]),
        ("int32", [12, 1000], [3, 250]),
        ("float32", [-0.01, 0.2, 1.02], [0, 51, 255]),
        ("float32", [3, 250], [3, 250]),
    ],
)
def test_deep_images_share_one_scale_so_a_dark_one_stays_dark(tmp_path, dtype, values, expected):
    assert greys([save(tmp_path / f"{v}.tif", v, dtype) for v in values]) == expected


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int32", -1000), ("int32", 70_000), *(("float32", v) for v in (np.nan, -2, 3, 4000))],
)
def test_values_on_no_known_scale_are_refused_by_file(tmp_path, dtype, value):
    with pytest.raises(InputError, match=rf"scan.tif \(its .* run from {value}"):
        greys([save(tmp_path / "scan.tif", value, dtype)])


def test_16_bit_colour_is_read_unless_it_would_be_black(tmp_path):
    def png(value):  # Pillow cannot write these.
        rows = (b"\0" + np.full(12, value, ">u2").tobytes()) * 4
        chunks = [b"IHDR" + struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0)]
        chunks += [b"IDAT" + zlib.compress(rows), b"IEND"]
        framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
        (path := tmp_path / f"{value}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
        return path

    assert greys([png(1000), png(64000)]) == [3, 250]
    with pytest.raises(InputError, match=r"1000.png \(it has 16-bit colour"):
        greys([png(1000)])


def test_both_parts_and_later_images_have_the_scale_of_the_whole_folder(tmp_path, machine):
    root = tmp_path / "scans"
    for name, value in ("train/a", 40), ("train/b", 1000), ("test/a", 200):
        save(root / name / "1.png", value, "uint16")
    train, test = splits(root, machine)
    assert (train.pixels.max(), test.pixels.max()) == (250, 50)
    assert "read as 10-bit" in train.notes[0]
    new = [save(tmp_path / "new.png", 200, "uint16")]
    assert greys(new, bit_depth_converter(new, root)) == [50]
    save(root / "test/a/2.png", 64000, "uint16")
    assert splits(root, machine)[0].pixels.max() == 3


def test_heic_is_read(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), (90,) * 3)).save(tmp_path / "1.HEIC")
    assert greys([tmp_path / "1.HEIC"]) == [pytest.approx(90, abs=2)]


@pytest.mark.parametrize("name", ["phone.heic", "renamed.jpg"])
def test_without_its_decoder_heic_is_an_error_with_the_cure(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(image_files, "_register_heic", image_files._register_heic.__wrapped__)
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    files = [save(tmp_path / "1.png", 7, "uint8"), tmp_path / name]
    assert greys(files[:1]) == [7]
    with pytest.raises(InputError, match=f"1 image: .*{name} .*pip install pillow-heif"):
        greys(files)


@pytest.mark.skipif(os.name != "posix", reason="needs links and named pipes")
def test_broken_links_and_pipes_are_named_like_any_damaged_image(tmp_path, machine):
    save(tmp_path / "a/1.png", 1000, "uint16"), save(tmp_path / "b/1.png", 1, "uint8")
    (tmp_path / "b/gone.png").symlink_to("nowhere")
    (tmp_path / "b/loop.png").symlink_to("loop.png")
    os.mkfifo(tmp_path / "b/pipe.png")
    with pytest.raises(InputError, match=r"3 images: .*gone.png .*loop.png .*pipe.png "):
        splits(tmp_path, machine)
