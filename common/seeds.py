"""Reproducible random seeds.

Every random draw is derived from the run's seed, a purpose, the round and the shard. The order in
which clients join or reply therefore cannot change a result.
"""

import hashlib

import numpy as np


def derive(seed: int, purpose: str, round_number: int = 0, shard: int = 0) -> int:
    """Hash the arguments into a 63-bit seed that is the same on every machine.

    Seeds for different arguments are unrelated to each other.
    """
    digest = hashlib.sha256(f"{seed}/{purpose}/{round_number}/{shard}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def generator(
    seed: int,
    purpose: str,
    round_number: int = 0,
    shard: int = 0,
    *,
    reuse: np.random.RandomState | None = None,
) -> np.random.RandomState:
    """Return a NumPy random generator whose seed is derived from the arguments.

    `reuse` is a generator to seed again, which takes a tenth of the time of making a new one.
    """
    words = divmod(derive(seed, purpose, round_number, shard), 2**32)
    if reuse:
        reuse.seed(words)
    # NumPy keeps the streams of RandomState the same across versions, but not those of Generator.
    return reuse or np.random.RandomState(words)
