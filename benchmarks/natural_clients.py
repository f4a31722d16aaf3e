"""The processor time until natural clients are ready to train, beside that of reading their images.

    python benchmarks/natural_clients.py [--writers 3400] [--images 200] [folders] [parquet]

The data has FEMNIST's shape: gray PNG images of 28 pixels a side, in 62 classes. To make it
quickly, a few thousand different files are linked or repeated. The plain reader decodes each with
Pillow into one array. Ready means all that `fedloom simulate` does before round 1 with an empty
cache: it lists, decodes, splits, sorts and caches the images, opens the run, and loads a worker's
data. No time includes the imports.
"""

# ruff: noqa: PTH102, PTH118

import argparse
import io
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from fedloom.common.settings import OutputSettings, ServerLimits
from fedloom.lab.run_setup import prepare_run, resolve_command_settings
from fedloom.lab.simulation.work_items import WorkerSetup

SIDE, CLASSES, IMAGES_PER_CLASS = 28, 62, 50


def encode_images():
    """Return PNG files of a few dark strokes on white, by class."""
    rng = np.random.RandomState(0)

    def draw():
        strokes = np.where(rng.rand(7, 7) < 0.2, 0, 255).astype(np.uint8)
        Image.fromarray(strokes).resize((SIDE, SIDE)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    return [[draw() for _ in range(IMAGES_PER_CLASS)] for _ in range(CLASSES)]


def draw_rows(writers, images):
    """Return the writer, the class and the variant of each image."""
    rng, size = np.random.RandomState(1), writers * images
    owners = np.arange(writers).repeat(images)
    columns = owners, rng.randint(CLASSES, size=size), rng.randint(IMAGES_PER_CLASS, size=size)
    return np.stack(columns, 1).tolist()


def write_folders(root, encoded, rows):
    (originals := root.with_name("originals")).mkdir()
    for label, variants in enumerate(encoded):
        for variant, content in enumerate(variants):
            (originals / f"{label}_{variant}").write_bytes(content)
    root.mkdir()
    for writer in {writer for writer, _, _ in rows}:
        os.mkdir(f"{root}/w{writer}")
    for writer, label in {(writer, label) for writer, label, _ in rows}:
        os.mkdir(f"{root}/w{writer}/c{label}")
    for number, (writer, label, variant) in enumerate(rows):
        os.link(f"{originals}/{label}_{variant}", f"{root}/w{writer}/c{label}/{number}.png")


def write_parquet(root, encoded, rows):
    columns = {
        "image": [{"bytes": encoded[label][variant], "path": ""} for _, label, variant in rows],
        "writer_id": [f"w{writer}" for writer, _, _ in rows],
        "character": [label for _, label, _ in rows],
    }
    root.mkdir()
    file = root / "train-00000-of-00001.parquet"
    pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=1000)


def folder_files(root):
    return [os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names]


def parquet_files(root):
    cells = pyarrow.parquet.read_table(root, use_threads=False)["image"].combine_chunks()
    return map(io.BytesIO, cells.field("bytes").to_pylist())


def read_plainly(files, count):
    pixels = np.empty((count, SIDE, SIDE), np.uint8)
    for index, file in enumerate(files):
        with Image.open(file) as image:
            pixels[index] = np.asarray(image)


def get_ready(values, writers):
    values = resolve_command_settings(values, has_all_data=True)
    prepared = prepare_run(values)
    with prepared.open(OutputSettings.from_values(values), ServerLimits()) as run:
        WorkerSetup.of(run.experiment, prepared.machine).load_data()
        assert len(run.sample_counts.samples) == writers


def seconds(function):
    began = time.process_time()
    function()
    return time.process_time() - began


def compare(layout, writers, images):
    write, find_files, settings = LAYOUTS[layout]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write(root := folder / "data", encode_images(), draw_rows(writers, images))
        values = {"dataset": str(root), "image_size": SIDE, "grey": True, **settings}
        values["cache_dir"] = folder / "cache"
        plain = seconds(lambda: read_plainly(find_files(root), writers * images))
        first = seconds(lambda: get_ready(values | {"out": folder / "first"}, writers))
        again = seconds(lambda: get_ready(values | {"out": folder / "again"}, writers))
        print(  # Deleting the files may take minutes.
            f"{layout}, {writers:,} writers of {images} images: read in {plain:.1f} s, ready in "
            f"{first:.1f} s ({first / plain:.2f} times), and from the cache in {again:.1f} s",
            flush=True,
        )


LAYOUTS = {
    "folders": (write_folders, folder_files, {"partition": "natural"}),
    "parquet": (write_parquet, parquet_files, {"site_column": "writer_id"}),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layouts", nargs="*", default=list(LAYOUTS), help="folders or parquet")
    parser.add_argument("--writers", type=int, default=3400)
    parser.add_argument("--images", type=int, default=200)
    arguments = parser.parse_args()
    for name in arguments.layouts:
        compare(name, arguments.writers, arguments.images)
