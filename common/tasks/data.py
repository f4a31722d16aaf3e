"""The data that the server and a client each load for a run, and the options for loading it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..client_data import ClientData as ClientData
from ..data.catalog import OnProgress
from ..data.partition import WITHHELD, Partition
from ..data.shard import Shard
from ..data.source import Source
from ..settings import CacheSettings, ClientFiles, Experiment


@dataclass(frozen=True)
class LoadOptions:
    """The cache folders to use while loading data, and a callback that shows the progress."""

    storage: CacheSettings
    on_progress: OnProgress = lambda *_: None


@dataclass(frozen=True)
class ServerData:
    """The server's test set, and what the server knows about the clients' training data.

    Attributes:
        test: The test set on which the server scores the global model, if it has one.
        counts: For each class, its number of samples in each shard. Data without classes has the
            single entry "samples".
        partition_hash: A fingerprint of the training data and its partition. With private data,
            it covers only the classes or the schema.
        classes: The names of the classes in the training data, as far as the server knows them.
        clients_report_counts: True if `counts` holds zeros until the clients report their own.
        train: The whole training set. It is None if the data stays with the clients.
        partition: The shard to which each row of `train` belongs.
        site_names: A name for each shard, if the user supplied one data set for each site.
        has_writers: True if `site_names` are the writers of a natural partition. Apart from their
            names, they are shards like any other: they may be tiny, and are sampled.
        notes: Lines that describe the user's files. They are printed, and never stored or sent.
        warnings: Warnings about the data, which the run may store in its event log.
        test_source: The data set from which `test` is made.
    """

    test: Shard | None
    counts: Mapping[str, Sequence[int]]
    partition_hash: str
    classes: Sequence[str] = ()
    clients_report_counts: bool = False
    train: Source | None = None
    partition: Partition | None = None
    site_names: Sequence[str] = ()
    has_writers: bool = False
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    test_source: Source | None = None

    @property
    def has_sites(self) -> bool:
        """Return whether the user has supplied one data set for each site."""
        return bool(self.site_names) and not self.has_writers

    def simulates_sites(self, experiment: Experiment) -> bool:
        """Return whether the server has one data set for each site, and treats them as real sites.

        The privacy rules of real sites then apply. For example, a site sends no sum over fewer than
        five rows. A run with `defaults_version` 1 is exempt, so that it resumes as it began.
        """
        return self.has_sites and experiment.data.defaults_version > 1

    def withheld(self, experiment: Experiment) -> Shard | None:
        """Return the training samples that the server keeps to recompute BatchNorm's statistics."""
        if self.train is None or self.partition is None:
            return None
        rows = self.partition.rows(WITHHELD)
        return self.train.shard(rows, experiment) if len(rows) else None


@dataclass(frozen=True)
class ClientDataRequest:
    """Which shard of the data a real client has to load, and where the client's files are.

    Attributes:
        index: The number of the shard that the server has assigned to the client.
        files: The client's settings that name its own data, or its copy of the server's.
        options: The cache folders and the progress callback.
        partition_hash: The server's fingerprint of the training data and its partition.
        test_data: The path of the client's own test set, if it has one.
        sent_shard: The shard's samples, if the server has sent them under `--share-data`.
        is_over: True if the run has finished, so that the client needs no assigned shard.
    """

    index: int
    files: ClientFiles
    options: LoadOptions
    partition_hash: str
    test_data: Path | None = None
    sent_shard: bytes | None = None
    is_over: bool = False
