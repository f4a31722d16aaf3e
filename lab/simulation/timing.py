"""Time in a simulation: assigning clients to workers evenly, and the simulated clock.

On the simulated clock, which no machine's speed can change, a client's training takes

    local epochs * its samples / the mean shard's samples * exp(speed_spread * z),  z ~ N(0, 1)

So one unit is an epoch over a shard of the mean size, on a client of the median speed.
"""

import heapq
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from ...common import seeds
from ...common.federation import Federation
from ...common.job import GlobalState, Row
from ...common.settings import Experiment
from ...server.jobs.buffered import BufferedTrainingJob
from ...server.jobs.training import TrainingContext, TrainingJob

MAX_GROUP_TO_BALANCE = 16  # With more clients for each worker, longest first is even enough.


def assign_to_workers(costs: Mapping[int, int], workers: int) -> list[list[int]]:
    """Split clients into a group for each worker, so that the groups take about equally long.

    Returns the groups that are not empty, the costliest first.
    """
    heap: list[tuple[int, int, list[int]]] = [(0, worker, []) for worker in range(workers)]
    for shard in sorted(costs, key=lambda shard: (-costs[shard], shard)):
        total, worker, group = heap[0]  # The costliest client goes to the least loaded worker.
        group.append(shard)
        heapq.heapreplace(heap, (total + costs[shard], worker, group))
    groups = [group for *_, group in heap if group]
    while True:
        groups.sort(key=lambda group: -sum(costs[shard] for shard in group))
        if not any(_rebalance(groups[0], other, costs) for other in reversed(groups[1:])):
            return groups


def _rebalance(heavier: list[int], lighter: list[int], costs: Mapping[int, int]) -> bool:
    """Move one client or swap two, if that evens out two workers' loads. Return whether it did."""
    if max(len(heavier), len(lighter)) > MAX_GROUP_TO_BALANCE:
        return False
    gap = sum(costs[shard] for shard in heavier) - sum(costs[shard] for shard in lighter)
    returns = [(None, 0), *((shard, costs[shard]) for shard in lighter)]
    swaps = (
        (abs(gap - 2 * (costs[given] - taken_cost)), given, taken)
        for given in heavier
        for taken, taken_cost in returns
    )
    new_gap, given, taken = min(swaps, key=lambda swap: swap[0])
    if new_gap >= gap:
        return False
    heavier.remove(given)
    lighter.append(given)
    if taken is not None:
        lighter.remove(taken)
        heavier.append(taken)
    return True


def simulated_durations(experiment: Experiment, samples: Sequence[int]) -> Callable[[int], float]:
    """Return a function that gives the time a shard takes to train, on the simulated clock."""
    schedule = experiment.schedule
    mean_samples = statistics.fmean(samples)

    @cache
    def duration(shard: int) -> float:
        z = seeds.generator(schedule.seed, "slowness", 0, shard).standard_normal()
        work = experiment.training.samples_in_round(samples[shard]) / mean_samples
        return work * math.exp((schedule.speed_spread or 0) * z)

    return duration


class TimedTrainingJob(TrainingJob):
    """Trains in synchronous rounds, and advances a simulated clock by each one's slowest client."""

    def __init__(self, context: TrainingContext, duration: Callable[[int], float]) -> None:
        super().__init__(context)
        self._duration = duration

    async def train_round(
        self, federation: Federation, state: GlobalState
    ) -> tuple[GlobalState, Row]:
        """Run a round, and add the simulated time to its state and its metrics."""
        after, metrics = await super().train_round(federation, state)
        slowest = max(map(self._duration, metrics.get("shards", ())), default=0)
        clock = {"clock": state.schedule.get("clock", 0.0) + slowest}
        return replace(after, schedule=after.schedule | clock), metrics | clock


def job_with_clock(context: TrainingContext) -> TrainingJob | None:
    """Return a training stage that also tracks simulated time, if the settings need that.

    Simulated time models clients of different speeds, and does not depend on this machine.
    """
    experiment = context.components.experiment
    duration = simulated_durations(experiment, context.sample_counts.samples)
    if experiment.schedule.buffer:
        return BufferedTrainingJob(context, duration)
    if experiment.schedule.speed_spread is not None:
        return TimedTrainingJob(context, duration)
    return None
