"""The parts of a fingerprint, and their comparison with stored ones."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

TRAINING_DATA = "training data"  # The key of the part for the data that is trained on.


@dataclass(frozen=True)
class FingerprintPart:
    """The hash of one thing that decides a run's result, such as a file of code or a test set.

    Attributes:
        key: The name under which the hash is stored. It stays the same when a file is moved.
        kind: What the thing is, for messages.
        label: What messages call the thing, such as its path.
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
    """Return the parts in the form in which they are stored."""
    return {part.key: part.digest for part in parts}


def first_change(
    stored: Mapping[str, str], parts: Iterable[FingerprintPart]
) -> FingerprintPart | None:
    """Return the first part whose hash differs from the stored one, or None if none does.

    A part that was never stored is no change, so a run without a fingerprint still resumes.
    """
    return next((part for part in parts if stored.get(part.key, part.digest) != part.digest), None)
