"""From files to sites: one site's own table, or all the sites of a run on one machine."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from ..data.catalog import Labels
from ..data.partition import Partition, hold_apart, partition
from ..errors import InputError
from ..files import user_path
from ..settings import Experiment, TableSettings
from ..settings.table import names_in
from ..text import count, plain
from .agreement import agree
from .features import encode, encode_targets, oddities, texts_in
from .profile import MOST_CODES, Profile, as_categories, is_present, key_in, profiles
from .reading import read_table, tables_in
from .schema import Schema
from .shards import TableSource, TextSource
from .table import Table, fold

MOST_SITES = 1_000


@dataclass(frozen=True, eq=False)
class LabeledTable:
    """A table, and those of its rows that have a target."""

    table: Table
    rows: Labels

    @classmethod
    def read(cls, path: Path, settings: TableSettings) -> "LabeledTable":
        target = settings.target or ""
        table = read_table(
            path, names_in(settings.columns), [*map(fold, filter(None, (target, settings.text)))]
        )
        if not len(rows := np.flatnonzero(is_present(table.column(key_in(table, target))))):
            raise InputError(f"{path} has no row with a value in {target}.")
        return cls(table, rows)

    def describe(self) -> str:
        table, unused = self.table, len(self.table) - len(self.rows)
        rest = f" {count(unused, 'row')} with no target will not be used." * bool(unused)
        return (
            f"{table.path}: {count(len(table), 'row')}, {count(len(table.names), 'column')}.{rest}"
        )

    def profile(self, experiment: Experiment) -> Profile:
        """Of the rows that it trains on, if it is one site's."""
        rows = hold_apart(self.rows, experiment.data.holdout, experiment.schedule.seed)[0]
        return profiles(self.table, [rows], experiment.table)[0]

    def source(self, schema: Schema) -> TableSource:
        rows = self.rows if len(self.rows) < len(self.table) else slice(None)
        targets = encode_targets(self.table, schema)[rows]
        if schema.is_text:
            return TextSource(schema, texts_in(self.table, schema.columns[0].name)[rows], targets)
        return TableSource(
            schema,
            encode(self.table, schema, labelled=self.rows[-1] == len(self.table) - 1)[rows],
            targets,
        )


@dataclass(frozen=True, eq=False)
class SiteTables:
    """The tables that `dataset` names, as they were read."""

    files: Sequence[LabeledTable]
    names: Sequence[str]  # empty if there is one file, which `partition` is to split
    owner: Labels  # by row, through all the files


@dataclass(frozen=True, eq=False)
class PartitionedTable:
    source: TableSource
    split: Partition
    names: Sequence[str]
    findings: Sequence[str]
    warnings: Sequence[str]


def read_sites(path: Path, settings: TableSettings) -> SiteTables:
    files = tables_in(path) if path.is_dir() else [path]
    if not 0 < len(files) <= MOST_SITES:
        raise InputError(
            f"{path} should hold from 1 to {MOST_SITES:,} tables, and has {len(files):,}."
        )
    if settings.site_column and path.is_dir():
        raise InputError(f"site_column splits one file, and {path} has a file for each site.")
    # A program may change a file between two runs.
    stamps = tuple((f.resolve(), f.is_file() and f.stat().st_mtime_ns) for f in files)
    return _sites(tuple(files), stamps, path.is_dir(), settings)


@lru_cache(maxsize=2)
def _sites(
    paths: tuple[Path, ...], _: object, is_folder: bool, settings: TableSettings
) -> SiteTables:
    files = [LabeledTable.read(path, settings) for path in paths]
    if not settings.site_column:
        owner = np.repeat(np.arange(len(files)), [len(file.rows) for file in files])
        stems = [path.stem for path in paths]
        if twice := [path for path in paths if stems.count(path.stem) > 1]:
            raise InputError(f"{twice[0]} and {twice[1].name} would be two sites of one name.")
        return SiteTables(files, stems if is_folder else [], owner)
    table, rows = files[0].table, files[0].rows
    names, codes = as_categories(table.column(key := key_in(table, settings.site_column)))
    if len(nowhere := rows[codes[rows] < 0]):
        raise InputError(f"{table.place(int(nowhere[0]), key)}: it names no site.")
    used, owner = np.unique(codes[rows], return_inverse=True)
    if len(used) > MOST_SITES:
        raise InputError(
            f"{table.names[key]} names {len(used):,} sites. The limit is {MOST_SITES:,}."
        )
    return SiteTables(files, [plain(names[code], 64) for code in used], owner)


def clear_table_cache() -> None:
    """For a client that has its features, and need not hold the cells too."""
    _sites.cache_clear()


def predefined_schema(experiment: Experiment) -> Schema | None:
    """The schema, unless it is for the sites to agree on."""
    if path := experiment.files.schema:
        return Schema.read(path)
    if (text := experiment.table.text) and (classes := experiment.files.classes):
        target = {
            "name": experiment.table.target,
            "kind": "category",
            "categories": classes.split(","),
        }
        return Schema.of({"target": target, "columns": [{"name": text, "kind": "text"}]}, "classes")
    if experiment.privacy.dp == "none":
        return None
    assert experiment.files.test_data
    test = LabeledTable.read(experiment.files.test_data, experiment.table)
    # The sites' own files may have columns to ignore that this one lacks.
    ignored = [name for name in names_in(experiment.table.ignore) if fold(name) in test.table.names]
    settings = TableSettings.pick(experiment.table.model_dump() | {"ignore": ignored or None})
    profile = profiles(test.table, [test.rows], settings)[0]
    return agree([("the test set", profile)], replace(experiment, table=settings))[0]


def partition_table(
    experiment: Experiment, path: Path | None = None, schema: Schema | None = None
) -> PartitionedTable:
    """All the sites. A client gives its own `path` to the data, and the server's `schema`."""
    sites = read_sites(path or user_path(experiment.data.dataset), experiment.table)
    return _deal(sites, experiment, schema or predefined_schema(experiment))


@lru_cache(maxsize=4)
def _deal(sites: SiteTables, experiment: Experiment, schema: Schema | None) -> PartitionedTable:
    data, seed, warnings = experiment.data, experiment.schedule.seed, list[str]()
    if sites.names and len(sites.names) != data.clients:
        raise InputError(f"clients is {data.clients}, but the data has {len(sites.names)} sites.")
    owner = sites.owner if sites.names else _split(sites.files[0], experiment)
    order = np.argsort(owner, kind="stable")
    shards = np.split(order, np.bincount(owner, minlength=data.clients).cumsum()[:-1])
    if not schema:
        trained = [hold_apart(rows, data.holdout, seed)[0] for rows in shards]
        schema, warnings = agree(_profiles(sites, trained, experiment), experiment)
    parts = [file.source(schema) for file in sites.files]
    source = parts[0]
    if parts[1:]:
        values, targets = zip(*((part.values, part.targets) for part in parts), strict=True)
        source = replace(source, values=np.concatenate(values), targets=np.concatenate(targets))
    for name, rows in zip(sites.names, shards, strict=False):
        warnings += [
            f"at {name}, {line}" for line in oddities(source.values, schema, rows, source.targets)
        ]
    counts = np.array([source.class_counts(rows) for rows in shards]).T
    findings = [*(file.describe() for file in sites.files[:20]), *schema.describe()]
    warnings = [f"Warning: {line}" for line in warnings[:20]]
    return PartitionedTable(source, Partition(owner, counts), sites.names, findings, warnings)


def _profiles(
    sites: SiteTables, trained: list[Labels], experiment: Experiment
) -> list[tuple[str, Profile]]:
    if sites.files[1:]:
        found = [file.profile(experiment) for file in sites.files]
        return list(zip(sites.names, found, strict=True))
    # Shards that fedloom has cut are no sites, and have nothing to keep from each other.
    groups = trained if sites.names else [np.sort(np.concatenate(trained))]
    table, rows = sites.files[0].table, sites.files[0].rows
    found = profiles(table, [rows[group] for group in groups], experiment.table)
    return list(zip(sites.names or itertools.repeat(table.path.name), found, strict=False))


def _split(file: LabeledTable, experiment: Experiment) -> Labels:
    """By the target's own values: the schema's classes depend on which rows are held out."""
    data, settings = experiment.data, experiment.table
    column = file.table.column(key := fold(settings.target or ""))
    kinds, labels = np.unique(as_categories(column)[1][file.rows], return_inverse=True)
    are_named = column.words or settings.text or key in map(fold, names_in(settings.categorical))
    if len(kinds) > (1_000 if are_named else MOST_CODES) or len(kinds) == 1:
        kinds, labels = kinds[:1], np.zeros_like(labels)
        data = data.model_copy(update={"partition": "iid", "min_classes": 1})
    return partition(labels, len(kinds), data, experiment.schedule.seed).owner


from .sites import LabeledTable as Labelled  # noqa  # shim
from .sites import PartitionedTable as Dealt  # noqa  # shim
from .sites import clear_table_cache as forget_files  # noqa  # shim
from .sites import partition_table as deal_table  # noqa  # shim
from .sites import predefined_schema as given_schema  # noqa  # shim
from .sites import read_sites as sites_of  # noqa  # shim
