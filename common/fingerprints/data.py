"""Hashing a data set's records, regardless of their order and of the file that holds them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..data.catalog import Indices
from ..data.shard import Shard
from ..data.source import Source
from .parts import TRAINING_DATA, FingerprintPart, digest_of


def digest_of_records(source: Source, groups: Iterable[Indices] | None = None) -> str:
    """Return a hash of a data set's records that does not depend on their order.

    `groups` may divide the rows into subsets, such as training and held-out rows. The hash then
    also changes if a record moves to another subset.
    """
    hashes = source.content_hashes
    subsets = [hashes] if groups is None else [hashes[rows] for rows in groups]
    return digest_of(*(np.sort(subset).astype("<u8").tobytes() for subset in subsets))


def private_data_part(
    source: Source, shards: Iterable[Shard | None], path: Path | None
) -> FingerprintPart:
    """Return the hash of a site's private data, by which a resumed run detects a change.

    It also covers whether each record is used for training, validation or the holdout.
    """
    digest = digest_of_records(source, [shard.rows for shard in shards if shard is not None])
    label = f"the data in {path}" if path else "the data"
    return FingerprintPart(TRAINING_DATA, "data", label, digest)
