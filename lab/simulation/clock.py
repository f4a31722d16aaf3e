"""A simulation's own time, which no machine's speed can change.

    a client's time = local epochs * its samples / a mean shard's * exp(spread * z),  z ~ N(0, 1)

So one unit is an epoch over a shard of the mean size, on a client of the median speed.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from ...common import seeds
from ...common.settings import Experiment
from ...server.buffered import Buffered
from ...server.coordination.driver import Driver
from ...server.round import Parts
from ...server.run import Play
from ...server.state import GlobalState, Row


def durations(experiment: Experiment, samples: Sequence[int]) -> Callable[[int], float]:
    schedule, unit = experiment.schedule, statistics.fmean(samples)

    @cache
    def duration(shard: int) -> float:
        z = seeds.generator(schedule.seed, "slowness", 0, shard).standard_normal()
        work = experiment.training.local_epochs * samples[shard] / unit
        return work * math.exp((schedule.speed_spread or 0) * z)

    return duration


def on_the_clock(play: Play, experiment: Experiment, samples: Sequence[int]) -> Play:
    """Buffered rounds always go by it. Only with `speed_spread` is it a column."""
    schedule, duration = experiment.schedule, durations(experiment, samples)
    play = Buffered(duration) if schedule.buffer else play
    if schedule.speed_spread is None:
        return play

    async def timed(driver: Driver, parts: Parts, state: GlobalState) -> tuple[GlobalState, Row]:
        after, figures = await play(driver, parts, state)
        if not schedule.buffer:  # The round has waited for its slowest client.
            slowest = max(map(duration, figures.get("shards", ())), default=0)
            clock = state.schedule.get("clock", 0.0) + slowest
            after = replace(after, schedule=after.schedule | {"clock": clock})
        return after, figures | {"clock": after.schedule["clock"]}

    return timed
