"""What a client may tell its server besides its update, and what it may remember."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Disclosure:
    """By default, everything."""

    # Its size and its loss may go into the server's sums. Otherwise it weighs 1, and does not even
    # tell its progress, which would give away its number of batches.
    in_sums: bool = True
    # Its loss, its scores and its class counts may be told as its own.
    by_name: bool = True
    # It may carry state from turn to turn, which records that it took part.
    remembers: bool = True
