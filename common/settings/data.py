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
    NameList,
    NameOrPath,
    PairList,
    SettingsGroup,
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


TaskFile = Annotated[UserPath, AfterValidator(_check_python_file)]
ColumnName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class DataSettings(SettingsGroup):
    """Settings that choose the data set and split it into one shard for each client."""

    title = "Data and shards"

    dataset: NameOrPath = "cifar10"
    """The data to split: cifar10, mnist, fashion-mnist, digits, a folder with a subfolder of
    images for each class, or images in Parquet files. With `target`, a table, or a folder with one
    table for each site. With `task`, any path that the task's `data` function reads."""
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] = 10
    """How many shards the training set is split into, one for each client."""
    partition: Literal["dirichlet", "balanced-dirichlet", "sorted", "iid", "natural"] = "dirichlet"
    """How the samples are assigned to shards. natural: a shard for each writer, which is a folder
    in WRITER/CLASS/*.png or a value of `site_column`. That also sets `clients`."""
    alpha: Annotated[float, Field(gt=0)] = 0.5
    """The Dirichlet concentration: 0.1 is very skewed, and 100 is almost IID."""
    min_classes: Count = 2
    """The minimum number of classes in a shard."""
    min_samples: Count = 10
    """The minimum number of samples in a shard."""
    slices_per_client: Count = 2
    """With the sorted partition: how many slices of the label-sorted data a shard gets."""
    noniid_ratio: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of the shards that follow `partition`. The others are IID."""
    recalibration_samples: Annotated[int, Field(ge=0, le=1_000_000_000)] = 0
    """How many training images the server keeps for itself, to recompute BatchNorm's statistics
    after each round."""
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of its data that each client sets aside to score the model. The default is 0.2 if
    there is no test set."""
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of its training data that each client sets aside to make choices on: the best
    round, `patience`, a threshold or a penalty. It never includes the holdout. The default is 0.1
    for a table's columns, except under dp or with `buffer`."""
    image_size: Annotated[int, Field(ge=4, le=1024)] = 32
    """Crop your own images to a square, and scale them to this many pixels a side."""
    grey: bool = False
    """Read your own images with one channel instead of three."""
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    """How many bits your own 16-bit images use, such as 12. Unset: the brightest pixel in the
    folder decides, which record dp does not allow."""
    label_column: ColumnName | None = None
    """For images in Parquet files: the column of their labels. Unset: the files' metadata or the
    columns' names decide."""
    defaults_version: Annotated[int, Field(ge=1, le=2)] = 2
    """Which defaults apply to the settings that you leave out. 1 is for repeating the results of
    earlier releases, and also chooses the holdout by position. A stored run keeps the version
    with which it began."""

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

    title = "Tables"

    target: ColumnName | None = None
    """The column to predict. The data is then a table: CSV, Excel, Parquet or JSON Lines. Without
    `dataset`, each client brings its own."""
    time: ColumnName | None = None
    """The column of each row's time to an event, or to the end of its follow-up. `target` then says
    whether the event happened, and the model is a Cox regression, stratified by site."""
    text: ColumnName | None = None
    """A column of texts, which is then the model's only input. It needs `pretrained`."""
    site_column: ColumnName | None = None
    """Split the one file in `dataset` into a site for each value of this column. For images in
    Parquet files: the column of their writers, for a natural partition."""
    group: ColumnName | None = None
    """A column, such as patient_id, whose rows stay together in training or in the holdout. Under
    record dp, each group is one record. Unset: an identifier column whose values repeat, which
    record dp refuses. none: each row stands alone."""
    ignore: NameList | None = None
    """Columns to leave out, as in name,address."""
    categorical: NameList | None = None
    """Columns whose values are categories, even if they are numbers or look like identifiers."""
    numeric: NameList | None = None
    """Columns whose values are numbers, even if they look like identifiers or classes. In these
    columns <5, $5 and 5% are all read as 5."""
    positive: NameList | None = None
    """The values in `target` that count as "yes", as in 1,2,3,4. All others count as "no"."""
    missing: PairList | None = None
    """Values that stand for a missing value, as in chol=0,smoker=unknown."""
    not_missing: NameList | None = None
    """Values such as NA that are classes in `target`, and not missing. Unset: any that `classes`
    or `positive` names."""
    columns: NameList | None = None
    """The names of the columns, in order, for files that have no header."""
    describe: bool = False
    """Before the model is fitted, describe each column by site, pooled and by outcome, in
    description.csv and the report. It warns of a site whose column differs sharply."""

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

    title = "Your own files, on the server"

    task: TaskFile | None = None
    """A Python file whose functions give your own model, data or training. Each machine names its
    own copy."""
    init: UserPath | None = None
    """Start from these weights: a state_dict saved by safetensors or torch.save."""
    test_data: UserPath | None = None
    """The test set: a folder with a subfolder of images for each class, a table, or a path for the
    task's `data` function. Without `dataset`, each client brings its own training data."""
    schema: UserPath | None = None  # type: ignore[assignment]
    """A file with a table's columns, categories and scales, such as a run's schema.toml. The sites
    are then not asked to describe their columns."""
    classes: Annotated[str, BeforeValidator(_join_class_names)] | None = None
    """The names of the classes, as in cat,dog. Without `dataset`, each client brings its own
    data."""
