"""Find and read the files of the built-in data sets: Parquet, CIFAR's pickles, and MNIST's IDX."""

import gzip
import io
import pickle
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import InputError
from .catalog import ImageDatasetSpec, Labels, OnProgress, Pixels, Split

LabeledPixels = tuple[Pixels, Labels]
_Reader = Callable[[Sequence[Path], OnProgress], LabeledPixels]


@dataclass(frozen=True)
class SplitFiles:
    """The files that hold one split of an image data set, and a function that reads them.

    Attributes:
        files: The files. The decoded images are cached until one of them changes.
        read: A function that reads the images and labels, and reports its progress.
        cache_key: Anything besides the files' content that affects the decoded images.
        notes: A function that returns remarks for the user. Call it after `read`.
    """

    files: tuple[Path, ...]
    read: Callable[[OnProgress], LabeledPixels]
    cache_key: str = ""
    notes: Callable[[], list[str]] = list


def find_split_files(dataset: ImageDatasetSpec, split: Split, data_dir: Path) -> SplitFiles | None:
    """Return the files of a built-in data set's split, or None if none of them is in `data_dir`.

    Raises:
        InputError: If only some of the files are there.
    """
    if dataset.name == "digits":
        return SplitFiles((), partial(_read_digits, split))
    if data_dir.is_file():
        if dataset.name != "cifar10" or not tarfile.is_tarfile(data_dir):
            raise InputError(f"data_dir {data_dir} is a file. Name the folder with the data set.")
        return _all_or_none([data_dir], partial(_read_cifar_archive, split))
    find = _find_cifar if dataset.name == "cifar10" else _find_idx
    for subfolder in (f"{dataset.name}/download", dataset.name, *dataset.subfolders, "."):
        if found := find(data_dir / subfolder, split):
            return found
    return None


def _find_cifar(folder: Path, split: Split) -> SplitFiles | None:
    if parquet_files := sorted(folder.glob(f"{split}-?????-of-?????.parquet")):
        num_parts = parquet_files[0].stem[-5:]
        names = [f"{split}-{index:05}-of-{num_parts}.parquet" for index in range(int(num_parts))]
        return _all_or_none([folder / name for name in names], _read_parquet)
    batch_files = [folder / name for name in _cifar_batch_names(split)]
    if found := _all_or_none(batch_files, _read_cifar_batches):
        return found
    return _all_or_none([folder / "cifar-10-python.tar.gz"], partial(_read_cifar_archive, split))


def _find_idx(folder: Path, split: Split) -> SplitFiles | None:
    prefix = "train" if split == "train" else "t10k"
    files = []
    for kind in ("images-idx3", "labels-idx1"):
        name = f"{prefix}-{kind}-ubyte"
        # Unpacking on Windows turns the hyphen before "idx" into a dot.
        spellings = [folder / each for each in (name, name.replace("-idx", ".idx"), f"{name}.gz")]
        files.append(next((path for path in spellings if path.is_file()), spellings[-1]))
    return _all_or_none(files, _read_idx)


def _all_or_none(files: list[Path], read: _Reader) -> SplitFiles | None:
    """Return a data set's files if all exist, or None if none does. Raise if only some exist."""
    missing = [path for path in files if not path.is_file()]
    if len(missing) == len(files):
        return None
    if missing:
        raise InputError(f"The data file {missing[0]} is missing. Restore it.")
    return SplitFiles(tuple(files), partial(read, files))


@contextmanager
def naming_file_on_error(path: Path) -> Iterator[None]:
    """Turn any exception from parsing a data file into an error that names the file."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(
            f"The data file {path} is damaged or unreadable ({cause}). Replace it with a good copy."
        ) from error


def _concatenate(parts: Iterable[LabeledPixels]) -> LabeledPixels:
    images, labels = zip(*parts, strict=True)
    return np.concatenate(images), np.concatenate(labels)


def _read_parquet(files: Sequence[Path], on_progress: OnProgress) -> LabeledPixels:
    import pyarrow.parquet
    from PIL import Image

    parts = []
    for path in files:
        with naming_file_on_error(path), pyarrow.parquet.ParquetFile(path) as file:
            done = 0
            for batch in file.iter_batches(1000, use_threads=False):
                encoded = batch["img"].field("bytes").to_pylist()
                images = (Image.open(io.BytesIO(png)).convert("RGB") for png in encoded)
                pixels = np.stack([np.asarray(image) for image in images])
                parts.append((pixels, np.array(batch["label"].to_pylist(), np.int64)))
                done += len(batch)
                on_progress(f"Decoding {path.name}", done, file.metadata.num_rows)
            if not done:
                raise ValueError("it has no rows")
    return _concatenate(parts)


def _cifar_batch_names(split: Split) -> list[str]:
    return [f"data_batch_{index}" for index in range(1, 6)] if split == "train" else ["test_batch"]


class _ArrayOnlyUnpickler(pickle.Unpickler):
    """Loads only NumPy arrays from CIFAR-10's pickles, because a pickle can run any code."""

    ALLOWED = (
        "numpy.ndarray",
        "numpy.dtype",
        "numpy._core.multiarray._reconstruct",
        "numpy._core.numeric._frombuffer",
        "_codecs.encode",
    )

    def find_class(self, module: str, name: str) -> Any:
        """Return the class or function that the pickle names, if it is an allowed one."""
        module = module.replace("numpy.core", "numpy._core")
        if f"{module}.{name}" not in self.ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def _read_cifar_batch(file: IO[bytes]) -> LabeledPixels:
    batch = _ArrayOnlyUnpickler(file, encoding="latin1").load()
    batch = {key.decode() if isinstance(key, bytes) else key: batch[key] for key in batch}
    images = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return images, np.array(batch["labels"], np.int64)


def _read_cifar_batches(files: Sequence[Path], on_progress: OnProgress) -> LabeledPixels:
    batches = []
    for path in files:
        with naming_file_on_error(path), path.open("rb") as file:
            batches.append(_read_cifar_batch(file))
    return _concatenate(batches)


def _read_cifar_archive(
    split: Split, files: Sequence[Path], on_progress: OnProgress
) -> LabeledPixels:
    [path] = files
    names = _cifar_batch_names(split)
    batches = {}
    with naming_file_on_error(path), tarfile.open(path) as archive:
        for member in archive:
            name = Path(member.name).name
            if name in names and (file := archive.extractfile(member)):
                batches[name] = _read_cifar_batch(file)
                on_progress(f"Unpacking {path.name}", len(batches), len(names))
        if missing := [name for name in names if name not in batches]:
            raise ValueError(f"it has no {missing[0]}")
    return _concatenate(batches.values())


def _read_idx(files: Sequence[Path], on_progress: OnProgress) -> LabeledPixels:
    images = _read_idx_array(files[0], dimensions=3)
    labels = _read_idx_array(files[1], dimensions=1)
    return images[..., None], labels.astype(np.int64)


def _read_idx_array(path: Path, dimensions: int) -> Pixels:
    with naming_file_on_error(path):
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if raw[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError("it does not begin as an IDX file of bytes does")
        shape = np.frombuffer(raw, ">u4", dimensions, offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * dimensions).reshape(shape)


def _read_digits(split: Split, on_progress: OnProgress) -> LabeledPixels:
    """Read scikit-learn's digits. Every fifth image belongs to the test split."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    is_test = np.arange(len(digits.target)) % 5 == 0
    rows = is_test if split == "test" else ~is_test
    images = np.rint(digits.images[rows, :, :, None] * (255 / 16)).astype(np.uint8)
    return images, digits.target[rows].astype(np.int64)
