"""The draws that decide which clients take part in a round. Each follows from the seed."""

import math
from collections.abc import Collection, Sequence
from fractions import Fraction

import numpy as np

from ...common import seeds
from ...common.errors import InputError
from ...common.settings import Experiment

MOST_DRAWS = 1000
CROWD, SCORERS = 10_000, 1000


def sample(
    ready: Sequence[int], number: int, experiment: Experiment, avoid: Collection[int] = ()
) -> list[int]:
    schedule = experiment.schedule
    fraction = Fraction(str(schedule.fraction_in(number)))  # As floats, 0.29 * 100 is 28.999...
    size = max(
        experiment.min_clients, schedule.clients_per_round or math.floor(fraction * len(ready))
    )
    return sorted(first_by_lot(ready, size, number, experiment, avoid))


def first_by_lot(
    shards: Sequence[int],
    size: int,
    number: int,
    experiment: Experiment,
    last: Collection[int] = (),
) -> list[int]:
    """Each shard has its own lot in a round, so one client's absence does not reshuffle others."""
    seed, clients = experiment.schedule.seed, experiment.data.clients
    among = np.arange(clients) if len(shards) == clients else np.array(shards, np.int64)
    if is_crowd(experiment):
        draw = seeds.generator(seed, "sample", number).randint
        lots = draw(2**63, size=clients, dtype=np.uint64)[among]
    else:
        lots = np.array(
            [seeds.derive(seed, "sample", number, s) for s in among.tolist()], np.uint64
        )
    lots[np.isin(among, list(last))] += 2**63
    places = lots.argpartition(size)[:size] if size < len(lots) else np.arange(len(lots))
    return list(among[places[lots[places].argsort()]].tolist())


def scorers(ready: Sequence[int], experiment: Experiment) -> list[int]:
    """Who scores the global model. Of a crowd, the same few in every round."""
    return sorted(first_by_lot(ready, SCORERS, 0, experiment) if is_crowd(experiment) else ready)


def is_crowd(experiment: Experiment) -> bool:
    """Whether a round must do nothing for each single shard, not even a hash. Only on a table:
    stored runs on other data have drawn by hash at any size, and must go on alike."""
    return experiment.is_table and experiment.data.clients > CROWD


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
