"""Finding and reading the files in which people keep the built-in data sets."""

import gzip
import io
import pickle
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import InputError
from .catalog import Dataset, Labels, OnProgress, Pixels, Split

Rows = tuple[Pixels, Labels]


@dataclass(frozen=True)
class Copy:
    """The files that hold one split, and the reader for their format."""

    files: tuple[Path, ...]
    read: Callable[["Copy", Split, OnProgress], Rows]
    recipe: str = ""  # whatever else than the files' content decides what is read
    notes: Callable[[], list[str]] = list  # what the user should know, once it is read


def find_copy(dataset: Dataset, split: Split, data_dir: Path) -> Copy | None:
    """None if nothing of this split is there, and an error if only a part of it is."""
    if dataset.name == "digits":
        return Copy((), _read_digits)
    if data_dir.is_file():
        if dataset.name != "cifar10" or not tarfile.is_tarfile(data_dir):
            raise InputError(f"data_dir {data_dir} is a file. Name the folder with the data set.")
        return Copy((data_dir,), _read_archive)
    find = _find_cifar if dataset.name == "cifar10" else _find_idx
    for folder in (f"{dataset.name}/download", dataset.name, *dataset.folders, "."):
        if copy := find(data_dir / folder, split):
            return copy
    return None


def _find_cifar(folder: Path, split: Split) -> Copy | None:
    if found := sorted(folder.glob(f"{split}-?????-of-?????.parquet")):
        parts = found[0].stem[-5:]
        names = [f"{split}-{index:05}-of-{parts}.parquet" for index in range(int(parts))]
        return _whole([folder / name for name in names], _read_parquet)
    if copy := _whole([folder / name for name in _batch_names(split)], _read_batches):
        return copy
    return _whole([folder / "cifar-10-python.tar.gz"], _read_archive)


def _find_idx(folder: Path, split: Split) -> Copy | None:
    part = "train" if split == "train" else "t10k"
    files = []
    for kind in ("images-idx3", "labels-idx1"):
        name = f"{part}-{kind}-ubyte"
        # Unpacking on Windows turns the hyphen before "idx" into a dot.
        spellings = [folder / n for n in (name, name.replace("-idx", ".idx"), f"{name}.gz")]
        files.append(next((path for path in spellings if path.is_file()), spellings[-1]))
    return _whole(files, _read_idx)


def _whole(files: list[Path], read: Callable[[Copy, Split, OnProgress], Rows]) -> Copy | None:
    missing = [path for path in files if not path.is_file()]
    if len(missing) == len(files):
        return None
    if missing:
        raise InputError(f"The data file {missing[0]} is missing. Restore it.")
    return Copy(tuple(files), read)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn whatever a parser raises into an error that names the file."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(
            f"The data file {path} is damaged or unreadable ({cause}). Replace it with a good copy."
        ) from error


def _read_parquet(copy: Copy, split: Split, on_progress: OnProgress) -> Rows:
    import pyarrow.parquet
    from PIL import Image

    images, labels = [], []
    for path in copy.files:
        with _reading(path), pyarrow.parquet.ParquetFile(path) as file:
            done = 0
            for batch in file.iter_batches(1000, use_threads=False):
                encoded = batch["img"].field("bytes").to_pylist()
                opened = (Image.open(io.BytesIO(png)).convert("RGB") for png in encoded)
                images.append(np.stack([np.asarray(image) for image in opened]))
                labels.append(np.array(batch["label"].to_pylist(), np.int64))
                done += len(batch)
                on_progress(f"Decoding {path.name}", done, file.metadata.num_rows)
            if not done:
                raise ValueError("it has no rows")
    return np.concatenate(images), np.concatenate(labels)


def _batch_names(split: Split) -> list[str]:
    return [f"data_batch_{index}" for index in range(1, 6)] if split == "train" else ["test_batch"]


class _ArraysOnly(pickle.Unpickler):
    """CIFAR-10's own format is a pickle, which could name any code to run."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if f"{module}.{name}" not in (
            *("numpy.ndarray", "numpy.dtype", "_codecs.encode"),
            *("numpy._core.multiarray._reconstruct", "numpy._core.numeric._frombuffer"),
        ):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def _read_batch(file: IO[bytes]) -> Rows:
    batch = _ArraysOnly(file, encoding="latin1").load()
    batch = {key.decode() if isinstance(key, bytes) else key: batch[key] for key in batch}
    images = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return images, np.array(batch["labels"], np.int64)


def _join(batches: Iterable[Rows]) -> Rows:
    images, labels = zip(*batches, strict=True)
    return np.concatenate(images), np.concatenate(labels)


def _read_batches(copy: Copy, split: Split, on_progress: OnProgress) -> Rows:
    def read(path: Path) -> Rows:
        with _reading(path), path.open("rb") as file:
            return _read_batch(file)

    return _join(map(read, copy.files))


def _read_archive(copy: Copy, split: Split, on_progress: OnProgress) -> Rows:
    names, batches = _batch_names(split), {}
    with _reading(copy.files[0]), tarfile.open(copy.files[0]) as archive:
        for member in archive:
            if (name := Path(member.name).name) in names and (file := archive.extractfile(member)):
                batches[name] = _read_batch(file)
                on_progress(f"Unpacking {copy.files[0].name}", len(batches), len(names))
        if missing := [name for name in names if name not in batches]:
            raise ValueError(f"it has no {missing[0]}")
    return _join(batches.values())


def _read_idx(copy: Copy, split: Split, on_progress: OnProgress) -> Rows:
    def read(path: Path, dimensions: int) -> Pixels:
        with _reading(path):
            raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            if raw[:4] != bytes([0, 0, 8, dimensions]):
                raise ValueError("it does not begin as an IDX file of bytes does")
            shape = np.frombuffer(raw, ">u4", dimensions, offset=4)
            return np.frombuffer(raw, np.uint8, offset=4 + 4 * dimensions).reshape(shape)

    return read(copy.files[0], 3)[..., None], read(copy.files[1], 1).astype(np.int64)


def _read_digits(copy: Copy, split: Split, on_progress: OnProgress) -> Rows:
    from sklearn.datasets import load_digits

    digits = load_digits()
    rows = (np.arange(len(digits.target)) % 5 == 0) == (split == "test")
    images = np.rint(digits.images[rows, :, :, None] * (255 / 16)).astype(np.uint8)
    return images, digits.target[rows].astype(np.int64)
