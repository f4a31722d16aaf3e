"""The random draws that decide which clients take part in a round. All derive from the seed."""

import math
from collections.abc import Collection, Sequence
from fractions import Fraction

import numpy as np

from ...common import seeds
from ...common.errors import InputError
from ...common.settings import MAX_MASKED_CLIENTS, Experiment

MAX_DROPOUT_DRAWS = 1000
LARGE_POPULATION = 10_000  # Above this many clients, a round does no work for each single one.
MAX_SCORERS = 1000  # The number of clients that score the model in a large population.


def sample(
    ready: Sequence[int], number: int, experiment: Experiment, avoid: Collection[int] = ()
) -> list[int]:
    """Sample the clients for a round among the ready ones, taking those in `avoid` last."""
    schedule = experiment.schedule
    fraction = Fraction(
        str(schedule.fraction_in_round(number))
    )  # As floats, 0.29 * 100 is 28.999...
    wanted = schedule.clients_per_round or math.floor(fraction * len(ready))
    size = max(experiment.min_clients, wanted)
    return sorted(first_by_priority(ready, size, number, experiment, avoid))


def first_by_priority(
    shards: Sequence[int],
    size: int,
    number: int,
    experiment: Experiment,
    last: Collection[int] = (),
) -> list[int]:
    """Draw `size` shards at random for round `number`.

    Each shard gets its own random priority, and those that come first are taken. So one client's
    absence does not reorder the others.
    """
    seed = experiment.schedule.seed
    clients = experiment.data.clients
    candidates = np.arange(clients) if len(shards) == clients else np.array(shards, np.int64)
    if is_large_population(experiment):
        generator = seeds.generator(seed, "sample", number)
        priorities = generator.randint(2**63, size=clients, dtype=np.uint64)[candidates]
    else:
        hashes = [seeds.derive(seed, "sample", number, shard) for shard in candidates.tolist()]
        priorities = np.array(hashes, np.uint64)
    priorities[np.isin(candidates, list(last))] += 2**63
    if size < len(priorities):
        chosen = priorities.argpartition(size)[:size]
    else:
        chosen = np.arange(len(priorities))
    return list(candidates[chosen[priorities[chosen].argsort()]].tolist())


def choose_scorers(ready: Sequence[int], experiment: Experiment) -> list[int]:
    """Choose the clients that score the global model: all, or a fixed sample of very many."""
    if is_large_population(experiment):
        return sorted(first_by_priority(ready, MAX_SCORERS, 0, experiment))
    return sorted(ready)


def choose_scorers_for_sum(ready: Sequence[int], experiment: Experiment) -> list[int]:
    """Choose the clients whose scores are summed. Secure aggregation limits their number."""
    shards = choose_scorers(ready, experiment)
    if experiment.privacy.secure_aggregation:
        return sorted(first_by_priority(shards, MAX_MASKED_CLIENTS, 0, experiment))
    return shards


def is_large_population(experiment: Experiment) -> bool:
    """Return whether the run has so many clients that it needs a faster way to sample them.

    The usual way computes a hash for every client in every round. The faster way is used only for
    tabular data. Existing runs on other data used hashes however many clients they had, and must
    sample the same clients when they resume.
    """
    return experiment.is_table and experiment.data.clients > LARGE_POPULATION


def apply_dropout(sampled: list[int], number: int, experiment: Experiment) -> list[int]:
    """Simulate client failures by dropping sampled clients at the rate `client_dropout`.

    The draw is repeated if too few clients are left.
    """
    seed = experiment.schedule.seed
    chance = experiment.schedule.client_dropout
    for draw in range(MAX_DROPOUT_DRAWS):
        remaining = [
            shard
            for shard in sampled
            if seeds.derive(seed, f"lost {draw}", number, shard) >= chance * 2**63
        ]
        if len(remaining) >= experiment.min_clients:
            return remaining
    raise InputError(
        f"client_dropout {chance:g} hardly ever leaves {experiment.min_clients} of "
        f"{len(sampled)} sampled clients. Lower it, or lower min_clients."
    )


def participation(number: int, experiment: Experiment) -> float:
    """Return the fraction of all clients that should train in round `number`."""
    wanted = experiment.schedule.clients_per_round
    return (
        wanted / experiment.data.clients
        if wanted
        else experiment.schedule.fraction_in_round(number)
    )


def planned_samples(samples: Sequence[int], number: int, experiment: Experiment) -> int:
    """Count the training samples that a round would use if no client were absent or failed."""
    sampled = sample(range(len(samples)), number, experiment)
    return sum(samples[shard] for shard in apply_dropout(sampled, number, experiment))
