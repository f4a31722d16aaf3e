"""The trials of all the clients whose data is on this machine, before round 1."""

import asyncio

from ...client.setup import needs_trial
from ...common.errors import InputError, Unfit
from ...server.run import Run
from .jobs import Setup, Trials
from .pool import Pool

MOST_TRIED = 100  # of the shards of one data set, which are all alike; sites are all tried


async def try_all(run: Run, pool: Pool, setup: Setup) -> dict[int, Unfit]:
    """The shards that are to be left out. Raises InputError if the run cannot do without them."""
    problem, experiment = run.problem, run.experiment
    if run.finished or not needs_trial(problem.task):
        return {}
    assert problem.split
    shards = range(experiment.data.clients)
    suspects = problem.split.owner[list(problem.suspects)].tolist()
    tried = list(shards) if problem.sites else sorted({*shards[:MOST_TRIED], *suspects} & {*shards})
    portions = [tried[place :: pool.size] for place in range(min(pool.size, len(tried)))]
    jobs = (Trials(setup, {s: problem.split.rows(s) for s in portion}) for portion in portions)
    found = await asyncio.gather(*map(pool.run, jobs))
    failures = dict(sorted(failure for each in found for failure in each.items()))

    # A shard is only fedloom's own cut: its bad row is a fault of the user's one data set.
    fatal = [shard for shard, unfit in failures.items() if unfit.of_a_row and not problem.sites]
    too_few = len(shards) - len(failures) < experiment.min_clients or len(failures) == len(tried)
    if fatal or too_few or (failures and experiment.mode.centralised):
        unfit = failures[shard := min(fatal or failures)]
        who = problem.sites[shard] if problem.sites else "The data" if fatal else f"Shard {shard}"
        others = f" In all, {len(failures):,} have failed." * (len(failures) > 1 and not fatal)
        error = InputError(f"{who} has failed its trial: {unfit}{others}")
        for note in getattr(unfit, "__notes__", ()):
            error.add_note(note)
        raise error
    return failures
