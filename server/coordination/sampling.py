"""The draws that decide which clients take part in a round. Each follows from the seed."""

import math
from collections.abc import Collection, Sequence
from fractions import Fraction

from ...common import seeds
from ...common.errors import InputError
from ...common.settings import Experiment

MOST_DRAWS = 1000


def sample(
    ready: Sequence[int], number: int, experiment: Experiment, avoid: Collection[int] = ()
) -> list[int]:
    """Rank shards by a hash, so that one client's absence does not reshuffle the others."""
    schedule = experiment.schedule
    fraction = Fraction(str(schedule.fraction_in(number)))  # As floats, 0.29 * 100 is 28.999...
    size = max(
        experiment.min_clients, schedule.clients_per_round or math.floor(fraction * len(ready))
    )
    rank = {s: (s in avoid, seeds.derive(schedule.seed, "sample", number, s)) for s in ready}
    return sorted(sorted(ready, key=rank.__getitem__)[:size])


def survivors(sampled: list[int], number: int, experiment: Experiment) -> list[int]:
    """Those that `client_dropout` spares. A draw that leaves too few is a lost try: draw again."""
    seed, chance = experiment.schedule.seed, experiment.schedule.client_dropout
    for draw in range(MOST_DRAWS):
        left = [
            s for s in sampled if seeds.derive(seed, f"lost {draw}", number, s) >= chance * 2**63
        ]
        if len(left) >= experiment.min_clients:
            return left
    raise InputError(
        f"client_dropout {chance:g} hardly ever leaves {experiment.min_clients} of "
        f"{len(sampled)} sampled clients. Lower it, or lower min_clients."
    )


def participation(number: int, experiment: Experiment) -> float:
    """The share of the clients that the settings ask for in this round."""
    wanted = experiment.schedule.clients_per_round
    return wanted / experiment.data.clients if wanted else experiment.schedule.fraction_in(number)


def planned_samples(samples: Sequence[int], number: int, experiment: Experiment) -> int:
    """The samples that take part in this round if every shard has a client and none fails."""
    sampled = sample(range(len(samples)), number, experiment)
    return sum(samples[shard] for shard in survivors(sampled, number, experiment))
