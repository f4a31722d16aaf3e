"""Reads the tables that `dataset` names, and assigns their rows to sites.

The sites are the files of a folder, or the values in one file's `site_column`. A single file
without a site column is partitioned among the clients, like any other data set.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from ..data.catalog import Indices
from ..data.holdout import describe_split, group_numbers, samples_groups, split_holdout
from ..data.partition import Partition, partition
from ..errors import InputError
from ..files import user_path
from ..privacy.mechanisms import privacy_of
from ..settings import PRIVATE, Experiment, TableSettings
from ..settings.group import split_names
from ..text import sanitize
from .cell_syntax import normalize_key
from .column_settings import add_rule
from .feature_encoding import distribution_warnings, is_positive
from .reading import find_tables
from .schema import Schema
from .schema_agreement import schema_from_summaries
from .site_summary import MAX_INTEGER_CLASSES, SiteRows, SiteSummary, summarize_table
from .source import LabeledTable, TableSource
from .table import as_categories, require_column

MAX_SITES = 1_000
MAX_PARTITION_CLASSES = 1_000  # A target with more classes than this is partitioned at random.
MAX_LINES = 20  # The most files that are described, and the most warnings that are shown.


@dataclass(frozen=True, eq=False)
class SiteTables:
    """The table files of a run, and the site that each of their labeled rows belongs to.

    Attributes:
        files: The tables, as they were read.
        names: The sites' names. It is empty for a single file that has yet to be partitioned.
        site_of_row: The index of each labeled row's site, counting rows through all the files.
    """

    files: Sequence[LabeledTable]
    site_names: Sequence[str]
    site_of_row: Indices


@dataclass(frozen=True, eq=False)
class PartitionedTable:
    """The encoded rows of all sites on one machine, and the shard that each row belongs to.

    Attributes:
        source: The rows of all files, encoded by one schema.
        split: The assignment of those rows to shards.
        names: The sites' names. It is empty if fedloom partitioned a single file.
        findings: Lines for the user that describe the files and the schema.
        warnings: Lines for the user about columns that differ between sites.
    """

    source: TableSource
    partition: Partition
    site_names: Sequence[str]
    notes: Sequence[str]
    warnings: Sequence[str]


def read_sites(path: Path, settings: TableSettings) -> SiteTables:
    """Read a table file or a folder of them. The result is cached until a file changes."""
    paths = find_tables(path) if path.is_dir() else [path]
    if not 0 < len(paths) <= MAX_SITES:
        raise InputError(
            f"{path} should hold from 1 to {MAX_SITES:,} tables, and has {len(paths):,}."
        )
    if settings.site_column and path.is_dir():
        raise InputError(f"site_column splits one file, and {path} has a file for each site.")
    versions = tuple((each.resolve(), each.is_file() and each.stat().st_mtime_ns) for each in paths)
    return _read_sites(tuple(paths), versions, path.is_dir(), settings)


def clear_table_cache() -> None:
    """Free the tables that are cached in memory. A client does so once its rows are encoded."""
    _read_sites.cache_clear()


@lru_cache(maxsize=2)
def _read_sites(
    paths: tuple[Path, ...], versions: object, is_folder: bool, settings: TableSettings
) -> SiteTables:
    """Read the sites' tables. `versions` is only a cache key, as files may change between runs."""
    files = [LabeledTable.read(path, settings) for path in paths]
    if settings.site_column:
        return _split_by_site_column(files[0], settings.site_column)
    stems = [path.stem for path in paths]
    if clashing := [path for path in paths if stems.count(path.stem) > 1]:
        raise InputError(
            f"{clashing[0]} and {clashing[1].name} would be two sites with the same name. "
            "Rename or remove one."
        )
    site_of_row = np.repeat(np.arange(len(files)), [len(file.rows) for file in files])
    return SiteTables(files, stems if is_folder else [], site_of_row)


def _split_by_site_column(file: LabeledTable, site_column: str) -> SiteTables:
    """Make one site of each value that a file's labeled rows have in the site column."""
    table = file.table
    key = require_column(table, site_column)
    names, codes = as_categories(table.column(key))
    without_site = file.rows[codes[file.rows] < 0]
    if len(without_site):
        raise InputError(
            f"{table.locate(int(without_site[0]), key)}: the site's name is missing. "
            "Fill it in, or delete the row."
        )
    site_codes, site_of_row = np.unique(codes[file.rows], return_inverse=True)
    if len(site_codes) > MAX_SITES:
        raise InputError(
            f"{table.names[key]} names {len(site_codes):,} sites. The limit is {MAX_SITES:,}."
        )
    return SiteTables([file], [sanitize(names[code], 64) for code in site_codes], site_of_row)


def predefined_schema(experiment: Experiment) -> Schema | None:
    """Return the schema if the settings determine it, or None if the sites must agree on one.

    It comes from --schema, or from --text with --classes. Under differential privacy the sites
    may reveal nothing, so it is otherwise derived from the public table in --test-data.
    """
    files, table_settings = experiment.files, experiment.table
    if files.schema:
        return Schema.read(files.schema)
    if table_settings.text and files.classes:
        target = {"name": table_settings.target, "kind": "category"}
        content = {
            "target": add_rule(target | {"categories": files.classes.split(",")}, table_settings),
            "columns": [{"name": table_settings.text, "kind": "text"}],
        }
        return Schema.from_dict(content, "classes")
    if not privacy_of(experiment).adds_noise:
        return None
    assert files.test_data
    test = LabeledTable.read(files.test_data, table_settings)
    # --ignore may name columns that only the sites' own files have.
    ignored = [
        name
        for name in split_names(table_settings.ignore)
        if normalize_key(name) in test.table.names
    ]
    test_settings = TableSettings.from_values(
        table_settings.model_dump() | {"ignore": ignored or None}
    )
    [summary] = summarize_table(test.table, [SiteRows(test.rows, test.rows)], test_settings)
    schema, _ = schema_from_summaries(
        [("the test set", summary)], replace(experiment, table=test_settings), is_public=True
    )
    return schema


def has_new_columns(experiment: Experiment, schema: Schema) -> bool:
    """Return whether the server's tables have gained a column since the schema was derived."""
    if privacy_of(experiment).adds_noise or experiment.data.dataset == PRIVATE:
        return False
    known = {column.source_key for column in schema.all_columns}
    known |= {normalize_key(name) for name, _ in schema.left_out}
    sites = read_sites(user_path(experiment.data.dataset), experiment.table)
    return any(file.table.names.keys() - known for file in sites.files)


def partition_table(
    experiment: Experiment, path: Path | None = None, schema: Schema | None = None
) -> PartitionedTable:
    """Read and encode the tables of all sites, and assign each row to a shard.

    The server and a simulation take the path from `experiment`. A real client passes the `path`
    of its own copy of the data, and the `schema` that the server sent.
    """
    sites = read_sites(path or user_path(experiment.data.dataset), experiment.table)
    return _partition_table(sites, experiment, schema or predefined_schema(experiment))


@lru_cache(maxsize=4)
def _partition_table(
    sites: SiteTables, experiment: Experiment, schema: Schema | None
) -> PartitionedTable:
    """Encode the sites' tables and assign each row to a shard.

    The result is cached, because many clients share one process.
    """
    data = experiment.data
    if sites.site_names and len(sites.site_names) != data.clients:
        raise InputError(
            f"clients is {data.clients}, but the data has {len(sites.site_names)} sites."
        )
    shard_of_row = (
        sites.site_of_row if sites.site_names else _partition_rows(sites.files[0], experiment)
    )
    shard_ends = np.bincount(shard_of_row, minlength=data.clients).cumsum()
    shards = np.split(np.argsort(shard_of_row, kind="stable"), shard_ends[:-1])

    warnings: list[str] = []
    if not schema:
        summaries = _summarize_sites(sites, shards, experiment)
        # A file that fedloom partitions belongs to no site, and so has no names to withhold.
        is_public = not sites.site_names
        schema, warnings = schema_from_summaries(summaries, experiment, is_public=is_public)
    source = _concatenate([file.training_source(schema, experiment) for file in sites.files])
    for name, rows in zip(sites.site_names, shards, strict=False):
        lines = distribution_warnings(source.values, schema, rows, source.targets, source.times)
        warnings += [f"at {name}, {line}" for line in lines]
    if not sites.site_names:
        every_row = np.arange(len(source))
        warnings += distribution_warnings(source.values, schema, every_row, source.targets)
    class_counts = np.array([source.class_counts(rows) for rows in shards]).T
    return PartitionedTable(
        source,
        Partition(shard_of_row, class_counts),
        sites.site_names,
        [
            *(file.describe() for file in sites.files[:MAX_LINES]),
            *source.notes[:MAX_LINES],
            *describe_split(source, experiment),
            *schema.describe(),
        ],
        warnings=[f"Warning: {line}" for line in warnings[:MAX_LINES]],
    )


def _concatenate(sources: Sequence[TableSource]) -> TableSource:
    """Join the rows of several data sets that have the same schema."""
    if len(sources) == 1:
        return sources[0]
    keys = [source.record_keys for source in sources if source.record_keys is not None]
    times = [source.times for source in sources if source.times is not None]
    return replace(
        sources[0],
        times=np.concatenate(times) if times else None,
        record_keys=np.concatenate(keys) if keys else None,
        notes=[line for source in sources for line in source.notes],
        groups=np.concatenate([each.groups for each in sources if each.groups is not None]),
        values=np.concatenate([source.values for source in sources]),
        targets=np.concatenate([source.targets for source in sources]),
    )


def _summarize_sites(
    sites: SiteTables, shards: Sequence[Indices], experiment: Experiment
) -> list[tuple[str, SiteSummary]]:
    """Return each site's name and its training rows' column statistics, as real sites send them."""
    if len(sites.files) > 1:
        summaries = [file.summarize(experiment) for file in sites.files]
        return list(zip(sites.site_names, summaries, strict=True))
    [file] = sites.files
    names = sites.site_names
    records = file.keyed_rows(experiment)
    groups = [split_holdout(records, rows, experiment)[0] for rows in shards]
    if experiment.is_regression:  # Its model is fitted on the holdout too.
        groups = list(shards)
    if not names:
        # Shards that fedloom made from one file have no secrets from each other, so they are
        # summarized as a single site.
        names = [file.table.path.name]
        shards = [np.arange(len(file.rows))]
        groups = [np.sort(np.concatenate(groups))]
    site_rows = [
        SiteRows(labeled=file.rows[shard], training=file.rows[group])
        for shard, group in zip(shards, groups, strict=True)
    ]
    summaries = summarize_table(file.table, site_rows, experiment.table)
    return list(zip(names, summaries, strict=True))


def _partition_rows(file: LabeledTable, experiment: Experiment) -> Indices:
    """Return the shard of each labeled row of a single file, following the `partition` setting.

    The labels are the target column's own values. The schema's classes cannot be used, because
    they depend on which rows are held out, and so on this partition.
    """
    data, settings = experiment.data, experiment.table
    target = normalize_key(settings.target or "")
    column = file.table.column(target)
    _, codes = as_categories(column)
    if settings.positive:
        codes = is_positive(column, split_names(settings.positive)).astype(np.int64)
    distinct, labels = np.unique(codes[file.rows], return_inverse=True)
    num_classes = len(distinct)
    categorical = set(map(normalize_key, split_names(settings.categorical)))
    is_categorical = bool(column.words or settings.text) or target in categorical
    max_classes = MAX_PARTITION_CLASSES if is_categorical else MAX_INTEGER_CLASSES
    is_number = target in map(normalize_key, split_names(settings.numeric))
    if is_number or num_classes > max_classes or num_classes == 1:
        # There are no classes to partition by, as in a regression, so rows are assigned at random.
        num_classes = 1
        labels = np.zeros_like(labels)
        data = data.model_copy(update={"partition": "iid", "min_classes": 1})
    seed = experiment.schedule.seed
    has_clusters = experiment.is_regression and file.keyed_rows(experiment).are_groups
    if not (samples_groups(experiment) or has_clusters):
        return partition(labels, num_classes, data, seed).owner
    # A group is one record or cluster, so it goes to one shard. It counts as its highest label.
    groups = group_numbers(file.keyed_rows(experiment), np.arange(len(labels)))
    group_labels = np.zeros(groups.max() + 1, np.int64)
    np.maximum.at(group_labels, groups, labels)
    data = data.model_copy(update={"min_classes": 1, "min_samples": 1})
    return partition(group_labels, num_classes, data, seed).owner[groups]
