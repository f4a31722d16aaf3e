"""Hashes of a run's code and data, and their comparison with the stored ones when it resumes."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

TRAINING_DATA = "training data"  # The key of the part for the data that is trained on.


@dataclass(frozen=True)
class FingerprintPart:
    """The hash of one input of a run, such as a file of code or a test set.

    A resumed run compares it with the stored hash, to find out whether that input has changed.

    Attributes:
        key: The name under which the hash is stored. It stays the same when a file is moved.
        kind: The type of input, such as "code" or "data".
        label: What messages call the input, such as its path.
        digest: The hash.
    """

    key: str
    kind: Literal["code", "data", "test data", "weights"]
    label: str
    digest: str


def digest_of(*values: str | bytes) -> str:
    """Return a hash of a sequence of texts or bytes."""
    digest = hashlib.sha256()
    for value in values:
        content = value.encode(errors="backslashreplace") if isinstance(value, str) else value
        digest.update(len(content).to_bytes(8))
        digest.update(content)
    return digest.hexdigest()[:32]


def digests_by_key(parts: Iterable[FingerprintPart]) -> dict[str, str]:
    """Return the hashes of a run's code and data as a dict, in which form they are stored."""
    return {part.key: part.digest for part in parts}


def first_change(
    stored: Mapping[str, str], parts: Iterable[FingerprintPart]
) -> FingerprintPart | None:
    """Return the first piece of code or data whose hash differs from the stored one, or None.

    A hash that was never stored counts as unchanged, so a run without stored hashes still resumes.
    """
    return next((part for part in parts if stored.get(part.key, part.digest) != part.digest), None)
