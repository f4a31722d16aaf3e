"""Reading the copies that people have, and downloading from a local mock of the hub."""

import dataclasses
import gzip
import hashlib
import http.server
import io
import os
import pickle
import tarfile
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fedloom.common.data.catalog import DATASETS, RemoteFile
from fedloom.common.data.image_cache import load_images
from fedloom.common.errors import FedloomError, InputError
from fedloom.common.settings import MachineSettings
from support import free_port, hashes, lacking, metrics

RNG = np.random.RandomState(0)
PIXELS, LABELS = RNG.randint(0, 256, (200, 32, 32, 3), np.uint8), np.arange(200) % 10
GREY = PIXELS[:, :28, :28, 0]
TRAIN, TEST = (f"{split}-00000-of-00001.parquet" for split in ("train", "test"))


def parquet(rows=slice(None)):
    def png(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": None}

    table = pa.table({"img": list(map(png, PIXELS[rows])), "label": LABELS[rows]})
    pq.write_table(table, file := io.BytesIO())
    return file.getvalue()


def batch(rows):
    data = PIXELS[rows].transpose(0, 3, 1, 2).reshape(-1, 3072)
    return pickle.dumps({b"data": data, b"labels": LABELS[rows].tolist()}, protocol=2)


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return header + array.astype(np.uint8).tobytes()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def batches():
    parts = np.split(np.random.RandomState(1).permutation(200), 5)
    return {f"cifar-10-batches-py/data_batch_{i}": batch(rows) for i, rows in enumerate(parts, 1)}


@pytest.fixture
def load(tmp_path):
    def load(data_dir, name="cifar10", split="train", dataset=None):
        machine = MachineSettings(data_dir=data_dir, cache_dir=tmp_path / "cache")
        # With a closed port as its URL, a test that goes wrong cannot reach the real one.
        closed = dataclasses.replace(DATASETS[name], url=f"http://127.0.0.1:{free_port()}")
        return load_images(dataset or closed, split, machine)

    return load


def test_every_format_and_row_order_gives_the_same_rows(load, tmp_path):
    shuffled = RNG.permutation(200)
    halves = {f"plain_text/train-0000{i}-of-00002.parquet": parquet(shuffled[i::2]) for i in (0, 1)}
    torchvision = write(tmp_path / "torchvision", batches())
    archive = write(tmp_path / "packed", {"notes.txt": b""}) / "cifar-10-python.tar.gz"
    with tarfile.open(archive, "w:gz") as file:
        file.add(torchvision / "cifar-10-batches-py", "cifar-10-batches-py")

    first = load(write(tmp_path / "données [1]", {TRAIN: parquet()}))
    rows = {(image.tobytes(), label) for image, label in zip(PIXELS, LABELS, strict=True)}
    assert {(i.tobytes(), y) for i, y in zip(first.pixels, first.labels, strict=True)} == rows
    places = [write(tmp_path / "hub", halves), torchvision, torchvision / "cifar-10-batches-py"]
    for other in map(load, [*places, archive, archive.parent]):
        assert np.array_equal(other.pixels, first.pixels)
        assert np.array_equal(other.labels, first.labels)
        assert other.fingerprint == first.fingerprint


@pytest.mark.parametrize(
    ("name", "pattern", "pack"),
    [
        ("mnist", "train-{}-idx{}-ubyte.gz", gzip.compress),
        ("mnist", "MNIST/raw/train-{}-idx{}-ubyte", bytes),
        ("mnist", "train-{}.idx{}-ubyte", bytes),
        ("fashion-mnist", "FashionMNIST/raw/train-{}-idx{}-ubyte.gz", gzip.compress),
    ],
)
def test_idx_files_are_found_as_people_keep_them(load, tmp_path, name, pattern, pack):
    files = {pattern.format("images", 3): idx(GREY), pattern.format("labels", 1): idx(LABELS)}
    images = load(write(tmp_path / "data", {n: pack(b) for n, b in files.items()}), name)
    assert sorted(map(bytes, images.pixels[images.labels == 3])) == sorted(
        image.tobytes() for image in GREY[LABELS == 3]
    )


def test_a_changed_file_is_decoded_again_and_so_is_a_damaged_cache(load, tmp_path):
    whole = load(write(tmp_path / "data", {TRAIN: parquet()})).fingerprint
    part = load(write(tmp_path / "data", {TRAIN: parquet(slice(50))})).fingerprint
    assert whole != part
    next(tmp_path.glob("cache/decoded/*/pixels.npy")).write_bytes(b"\x93NUMPY")
    assert load(tmp_path / "data").pixels.shape == (50, 32, 32, 3)


IMAGES, ITS_LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
BAD_COPIES = [
    ("cifar10", lambda: {TRAIN: parquet()[:5000]}, f"{TRAIN} is damaged"),
    ("cifar10", lambda: {TRAIN: b""}, f"{TRAIN} is damaged"),
    ("cifar10", lambda: {"train-00000-of-00002.parquet": parquet()}, "00001-of-00002.* missing"),
    ("cifar10", lambda: {TEST: parquet()}, "train files of cifar10 are missing"),
    ("cifar10", lambda: dict(list(batches().items())[:4]), "data_batch_5 is missing"),
    ("cifar10", lambda: dict.fromkeys(batches(), pickle.dumps(os.getcwd)), "it refers to .*getcwd"),
    ("cifar10", lambda: {"cifar-10-python.tar.gz": b"<html>"}, "tar.gz is damaged"),
    ("mnist", lambda: {IMAGES: idx(GREY)[:-9], ITS_LABELS: idx(LABELS)}, f"{IMAGES} is damaged"),
    ("mnist", lambda: {IMAGES: idx(GREY)}, f"{ITS_LABELS}.gz is missing"),
    ("mnist", lambda: {IMAGES: idx(GREY), ITS_LABELS: idx(LABELS[1:])}, "are not mnist"),
    ("mnist", lambda: {IMAGES: idx(GREY), ITS_LABELS: idx(LABELS + 5)}, "labels up to 14"),
]


@pytest.mark.parametrize(("name", "files", "message"), BAD_COPIES)
def test_a_bad_copy_is_named_in_one_line(load, tmp_path, name, files, message):
    with pytest.raises(InputError, match=message) as caught:
        load(write(tmp_path / "data", files()), name)
    assert "\n" not in str(caught.value)


def test_real_cifar10_has_its_known_counts_and_means(real_data, machine):
    machine = machine.model_copy(update={"data_dir": real_data})
    train, test = (load_images(DATASETS["cifar10"], s, machine) for s in ("train", "test"))
    assert np.bincount(train.labels).tolist() == [5000] * 10
    assert np.bincount(test.labels).tolist() == [1000] * 10
    assert train.pixels.mean((0, 1, 2)) == pytest.approx([125.3069, 122.9504, 113.8654], abs=1e-4)


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_real_idx_data_has_its_known_size_and_statistics(request, load, name):
    folder = Path("/usr/share/datasets")
    if name == "mnist":
        folder = request.getfixturevalue("real_data")
    elif not (folder / name).exists():
        lacking("Debian's dataset-fashion-mnist is not installed")
    pixels = load(folder, name).pixels
    assert pixels.shape == (60_000, 28, 28, 1)
    assert pixels.mean() / 255 == pytest.approx(DATASETS[name].mean[0], abs=1e-4)
    assert len(load(folder, name, "test").labels) == 10_000


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200 if self.path.rsplit("/", 1)[1] in self.server.files else 404)
        self.end_headers()

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        content = hub.files[self.path.rsplit("/", 1)[1]]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if hub.hold and len(hub.requests) == 1:
            self.wfile.write(content[: len(content) // 2])
            hub.hold.wait(60)
        else:
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.requests, server.hold = {TRAIN: parquet(), TEST: parquet()}, [], None
        server.sha256 = hashlib.sha256(parquet()).hexdigest()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        yield server
        server.shutdown()


def expect_checksum(sha256):
    files = {s: (RemoteFile(n, "sha256", sha256),) for s, n in (("train", TRAIN), ("test", TEST))}
    return dataclasses.replace(DATASETS["cifar10"], files=files)


def trust_the_mock(sha256):
    DATASETS["cifar10"] = expect_checksum(sha256)


def test_ten_clients_on_an_empty_cache_download_once_though_one_is_killed(fedloom, hub, tmp_path):
    port, hub.hold = free_port(), threading.Event()
    own = write(tmp_path / "own", {TRAIN: parquet(), TEST: parquet()})
    server = fedloom.start(
        f"server --port {port} --rounds 1 --wait-for-all --linger 0 --out run --data-dir", own
    )
    command = f"client 127.0.0.1:{port} --cache-dir empty"
    start = partial(fedloom.start, command, prepare=partial(trust_the_mock, hub.sha256))
    downloader = start()
    downloader.expect("Downloading train-00000-of-00001.parquet")
    others = [start() for _ in range(9)]
    server.expect("10 of 10 connected")
    downloader.kill()
    for process in [*others, start(), server]:
        process.wait()
    hub.hold.set()

    revision = "0b2714987fa478483af9968de7c934580d0bb9a2"
    # The killed download and one more, and no client fetches the test set.
    assert hub.requests == [f"/datasets/uoft-cs/cifar10/resolve/{revision}/plain_text/{TRAIN}"] * 2
    assert [path.name for path in (tmp_path / "empty/cifar10/download").iterdir()] == [TRAIN]
    assert metrics(tmp_path / "run")[-1]["participants"] == "5"


@pytest.mark.parametrize("fault", ["checksum is wrong", "404"])
def test_a_failed_download_gives_advice_and_leaves_nothing(load, hub, tmp_path, fault):
    files = dict(hub.files)
    hub.files = {} if fault == "404" else {TRAIN: parquet(slice(50))}
    with pytest.raises(FedloomError, match=f"{fault}.*--data-dir.*HF_ENDPOINT"):
        load(None, dataset=expect_checksum(hub.sha256))
    assert not list(tmp_path.glob("cache/cifar10/download/*"))
    hub.files = files
    assert len(load(None, dataset=expect_checksum(hub.sha256)).labels) == 200


def test_a_download_of_several_files_goes_on_where_it_stopped(load, hub):
    files = {
        f"{IMAGES}.gz": gzip.compress(idx(GREY)),
        f"{ITS_LABELS}.gz": gzip.compress(idx(LABELS)),
    }
    remotes = tuple(
        RemoteFile(name, "md5", hashlib.md5(b).hexdigest()) for name, b in files.items()
    )
    mnist = dataclasses.replace(DATASETS["mnist"], url="{hub}", files={"train": remotes})
    hub.files = dict([next(iter(files.items()))])
    with pytest.raises(FedloomError, match="404"):
        load(None, dataset=mnist)
    hub.files = files
    assert len(load(None, dataset=mnist).labels) == 200
    assert hub.requests.count(f"/{IMAGES}.gz") == 1


def test_a_client_with_another_copy_is_refused_and_one_without_gets_its_shard(fedloom, tmp_path):
    port = free_port()
    ours = write(tmp_path / "ours", {TRAIN: parquet(), TEST: parquet()})
    other = write(tmp_path / "other", {TRAIN: parquet(slice(199))})
    settings = f"--clients 2 --rounds 2 --data-dir {ours}"
    server = fedloom.start(f"server {settings} --port {port} --share-data --linger 0 --out shared")
    refused = fedloom.start(f"client 127.0.0.1:{port} --data-dir {other}").wait(2)
    assert "copy of the data differs: partition_hash" in refused
    clients = [fedloom.start(f"client 127.0.0.1:{port} --cache-dir empty") for _ in range(2)]
    assert all("the shard comes from the server" in client.wait() for client in clients)
    server.wait()
    fedloom.start(f"run {settings} --out local").wait()
    assert hashes(tmp_path / "shared") == hashes(tmp_path / "local")


def test_without_share_data_a_client_with_no_copy_is_told_how_to_get_one(fedloom, tmp_path):
    port = free_port()
    ours = write(tmp_path / "ours", {TRAIN: parquet(), TEST: parquet()})
    fedloom.start(f"server --port {port} --data-dir {ours}")
    assert "--data-dir" in fedloom.start(f"client 127.0.0.1:{port} --cache-dir empty").wait(1)
