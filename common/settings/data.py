"""Settings of the data: the data set and its shards, tables, and the server's input files."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from ..traits import PartTraits, Trait
from .group import (
    CUSTOM,
    Count,
    FilePath,
    NameList,
    NameOrPath,
    PairList,
    Placeholder,
    Section,
    SettingsGroup,
    Share,
    UserPath,
    ignored_unless,
)

DATASET_NAMES = ("cifar10", "mnist", "fashion-mnist", "digits")
MAX_CLIENTS = 100_000
PRIVATE = "private"  # The value of `dataset` when each client has its own data.

# The settings that say how one data set is split into shards.
PARTITION_SETTINGS = (
    "partition",
    "alpha",
    "min_classes",
    "min_samples",
    "slices_per_client",
    "noniid_ratio",
)
# The settings that apply only to images that fedloom itself reads and batches.
IMAGE_SETTINGS = (
    "image_size",
    "grey",
    "bit_depth",
    "label_column",
    "augment",
    "normalize",
    "flip",
    "shift",
    "even_batches",
    "adjust_logits",
)


def _check_python_file(path: Path) -> Path:
    if path.suffix != ".py":
        raise ValueError("should be a Python file, as in task.py")
    return path


def _join_class_names(given: object) -> str:
    """Normalize a list of class names, or a comma-separated string, to "cat,dog"."""
    entries = given if isinstance(given, list | tuple) else str(given).split(",")
    names = [name for entry in entries if (name := str(entry).strip())]
    are_distinct = len({name.casefold() for name in names}) == len(names)
    if len(names) < 2 or not are_distinct or any("," in name for name in names):
        raise ValueError("should be two or more different names, with commas between")
    return ",".join(names)


TaskFile = Annotated[UserPath, AfterValidator(_check_python_file), Placeholder("FILE.py")]
ColumnName = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=200),
    Placeholder("COLUMN"),
]
ColumnList = Annotated[NameList, Placeholder("COLUMNS")]


class DataSettings(SettingsGroup):
    """Settings that choose the data set and split it into one shard for each client."""

    section = Section.DATA

    dataset: NameOrPath = "cifar10"
    """A data set such as digits, or a path. The built-in data sets are cifar10, mnist,
    fashion-mnist and digits. A path names a folder with a subfolder of images for each class, or
    images in Parquet files. With `target`, it names a table, or a folder with one table for each
    site. With `task`, it is passed to the task's `data` function."""
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] = 10
    """Number of clients. The training set is split into this many parts, called shards, one for
    each client."""
    partition: Literal["dirichlet", "balanced-dirichlet", "sorted", "iid", "natural"] = "dirichlet"
    """How to split the data. `dirichlet` gives each client a random mix of the classes.
    `balanced-dirichlet` does the same with more even shard sizes. `sorted` gives each client only a
    few classes, and `iid` splits at random. `natural` makes one client for each writer (the person
    or device that an image comes from), and so also sets `clients`. A writer is a top folder in
    WRITER/CLASS/*.png, or a value of `site_column`."""
    alpha: Annotated[float, Field(gt=0)] = 0.5
    """How alike clients are: 0.1 skewed, 100 IID. This is the concentration of the Dirichlet
    distribution from which each client's mix of classes is drawn."""
    min_classes: Count = 2
    """Minimum number of classes in a shard."""
    min_samples: Count = 10
    """Minimum number of samples in a shard."""
    slices_per_client: Count = 2
    """Slices in each shard of the sorted partition. That partition sorts the data by label and cuts
    it into slices."""
    noniid_ratio: Annotated[Share, Field(ge=0, le=1)] = 1.0
    """Share of the shards that are skewed. These follow `partition`, and the others are IID."""
    recalibration_samples: Annotated[int, Field(ge=0, le=1_000_000_000)] = 0
    """Number of training images that the server keeps. It uses them to recompute the BatchNorm
    statistics after each round."""
    holdout: Annotated[Share, Field(ge=0, lt=1)] = 0.0
    """Share of each client's data kept for testing. The client does not train on this part, and
    evaluates the model on it. If there is no test set, the default is 0.2."""
    validation: Annotated[Share, Field(ge=0, lt=1)] = 0.0
    """Share of each client's training data kept for validation. It is used to choose the best
    round, a decision threshold or a ridge penalty, and for `patience`. It is separate from the
    holdout. For a model of a table's columns the default is 0.1, except with `dp` or `buffer`."""
    image_size: Annotated[int, Field(ge=4, le=1024)] = 32
    """Width and height of your own images, in pixels. Each is cropped to a square and resized."""
    grey: bool = False
    """Read your own images as grayscale. They then have one channel instead of three."""
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    """Number of bits that your 16-bit images use, such as 12. By default it is inferred from the
    brightest pixel in the folder. Record-level DP does not allow that, so give it there."""
    label_column: ColumnName | None = None
    """Column with the labels of images in Parquet files. By default it is found from the files'
    metadata or column names."""
    defaults_version: Annotated[int, Field(ge=1, le=2)] = 2
    """Version of the default settings. Use 1 to reproduce results of earlier releases, which also
    chose the holdout by row position. A resumed run keeps the version with which it began."""

    @property
    def sets_rows_aside(self) -> bool:
        """Return whether clients keep a holdout or a validation set out of training."""
        return bool(self.holdout or self.validation)

    @property
    def split_name(self) -> str:
        """Return the partition's name for display, such as "dirichlet, alpha 0.5"."""
        if self.partition.endswith("dirichlet"):
            return f"{self.partition}, alpha {self.alpha:g}"
        return self.partition

    def parts(self) -> Iterator[PartTraits]:
        """Declare which options the chosen data set and partition method exclude or ignore."""
        yield self._dataset_part()
        if self.defaults_version == 1:
            reason = "That version chooses the holdout by position. Start a new run to use groups."
            yield PartTraits("defaults_version 1", ignores={"group": reason})
        yield self._partition_part()
        if self.validation:
            yield PartTraits("validation", traits={Trait.UPLOADS_SUMS})
        if not self.recalibration_samples:
            yield PartTraits("no recalibration", tolerates=["recalibration_samples"])

    def _dataset_part(self) -> PartTraits:
        name = f"dataset {self.dataset}"
        no_writers = {Trait.NEEDS_WRITERS: "it has no writers. Name your own with --dataset."}
        if self.dataset in DATASET_NAMES:
            reasons = {
                setting: f"{setting} is for your own images. Leave it out."
                for setting in ("image_size", "grey", "bit_depth", "label_column", "classes")
            }
            reasons["site_column"] = "site_column splits your own data. Name it with --dataset."
            return PartTraits(name, ignores=reasons, forbids=no_writers)
        reasons = {"share_data": "It sends only a built-in, public data set. Leave it out."}
        if self.dataset == PRIVATE:
            reasons["recalibration_samples"] = (
                "It needs training images on the server, and the data is private. Leave it out."
            )
            reasons["site_column"] = "site_column splits one file. Name it with --dataset."
            reasons["label_column"] = "It is for Parquet files. Name them with --dataset."
            return PartTraits(name, ignores=reasons, forbids=no_writers)
        return PartTraits(
            name, ignores=reasons, tolerates=IMAGE_SETTINGS if self.dataset == CUSTOM else ()
        )

    def _partition_part(self) -> PartTraits:
        if self.partition == "natural":
            names = "min_classes", "min_samples", "slices_per_client", "noniid_ratio"
            reason = "Each writer keeps its own images, however few. Leave it out."
            return PartTraits(
                "partition natural",
                traits={Trait.NEEDS_WRITERS},
                ignores=dict.fromkeys((*names, "recalibration_samples"), reason),
                tolerates=["alpha"],
            )
        unused = []
        if not self.partition.endswith("dirichlet"):
            unused.append("alpha")
        if self.partition == "iid":
            unused.append("noniid_ratio")
        if self.noniid_ratio == 0:  # Every shard is IID.
            unused += ["partition", "alpha", "slices_per_client"]
        return PartTraits(
            f"partition {self.partition}",
            ignores=ignored_unless(self.partition, {"slices_per_client": ["sorted"]}),
            tolerates=unused,
        )


class TableSettings(SettingsGroup):
    """Settings that say which column of a table to predict, and how to read the others."""

    section = Section.TABLES

    target: ColumnName | None = None
    """Column to predict, if the data is a table. A table is a CSV, Excel, Parquet or JSON Lines
    file. Without `dataset`, each client brings its own table."""
    time: ColumnName | None = None
    """Column with the time to an event, for survival analysis. For a row without an event it holds
    the length of follow-up. `target` then says whether the event happened, and the model is a Cox
    regression, stratified by site."""
    text: ColumnName | None = None
    """Column of texts to use as the model's only input. It needs `pretrained`."""
    site_column: ColumnName | None = None
    """Column that says which site each row belongs to. The file in `dataset` is split into one site
    for each value. For images in Parquet files, it is the column of writers for the natural
    partition."""
    group: ColumnName | None = None
    """Column that identifies related rows, such as patient_id. Rows with the same value are all
    used for training or all held out, and record-level DP protects them as one record. The value
    `none` treats every row separately. By default an identifier column with repeated values is
    used, but record-level DP refuses to make that choice for you."""
    ignore: ColumnList | None = None
    """Columns to leave out, such as name,address."""
    categorical: ColumnList | None = None
    """Columns to treat as categories. Use it for columns that look like numbers or identifiers."""
    numeric: ColumnList | None = None
    """Columns to treat as numbers. Use it for columns that look like identifiers or classes. In
    these columns, <5, $5 and 5% are all read as 5."""
    positive: Annotated[NameList, Placeholder("VALUES")] | None = None
    """Values of `target` that mean "yes", such as 1,2,3,4. All other values mean "no"."""
    missing: PairList | None = None
    """Codes for missing values, such as chol=0,smoker=unknown. The flag can be repeated."""
    not_missing: Annotated[NameList, Placeholder("VALUES")] | None = None
    """Values of `target`, such as NA, that are classes and not missing values. By default these are
    the values that `classes` or `positive` names."""
    columns: NameList | None = None
    """Column names, in order, for files that have no header."""
    describe: bool = False
    """Compute summary statistics of each column before fitting. They are given for each site, for
    all sites together and by outcome, in description.csv and the report. You are warned if a column
    at one site differs greatly from the other sites."""

    @property
    def group_column(self) -> str | None:
        """Return the column that `group` names, or None if it is unset or says none."""
        return None if (self.group or "none").casefold() == "none" else self.group

    def parts(self) -> Iterator[PartTraits]:
        """Declare that --describe uploads statistics, and which settings --text leaves unused."""
        if self.describe:
            yield PartTraits("describe", traits={Trait.UPLOADS_STATISTICS})
        if self.text:
            reason = "With text, no other column is used. Leave out this setting."
            unused = "ignore", "categorical", "numeric", "describe"
            yield PartTraits(f"text {self.text}", ignores=dict.fromkeys(unused, reason))


# pydantic warns about the field `schema`, because its models have a deprecated method of that name.
warnings.filterwarnings("ignore", 'Field name "schema" in "ServerFiles" shadows')


class ServerFiles(SettingsGroup):
    """Settings that name the user's own code, weights and test data on the server."""

    section = Section.FILES

    task: TaskFile | None = None
    """Python file with your own model, data or training code. Each machine must name its own copy
    of the file."""
    init: FilePath | None = None
    """File with the initial weights. It holds a state_dict saved by safetensors or torch.save."""
    test_data: UserPath | None = None
    """Test set on which the server evaluates the model. It is a folder with a subfolder of images
    for each class, a table, or a path for the task's `data` function. Without `dataset`, each
    client brings its own training data."""
    schema: FilePath | None = None  # type: ignore[assignment]
    """File that lists a table's columns, categories and scales. A run writes one as schema.toml.
    With it, the server does not ask the sites to describe their columns."""
    classes: Annotated[str, BeforeValidator(_join_class_names), Placeholder("NAMES")] | None = None
    """Class names, such as cat,dog. Without `dataset`, each client brings its own data."""
