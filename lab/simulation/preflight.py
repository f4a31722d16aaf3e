"""Testing the user's model and data on one batch before round 1, for all local clients."""

import asyncio
from dataclasses import dataclass

import numpy as np

from ...client.preflight import needs_preflight, run_preflight
from ...common.data.catalog import Labels
from ...common.data.holdout import split_rows
from ...common.data.source import make_client_shards
from ...common.data.user_data import UserDataSource
from ...common.errors import InputError, PreflightError
from ...common.privacy.small_counts import MIN_ROWS_TO_SHARE, too_small_error
from ...common.tasks.data import ServerData
from ...server.run import Run
from .pool import Pool
from .work_items import WorkerData, WorkerSetup, new_trainer

# The shards of one data set are alike, so at most this many are checked. Sites are all checked.
MAX_CHECKED_SHARDS = 100


@dataclass(frozen=True)
class PreflightWork:
    """A task for a worker: try the model on some shards before round 1, and return failures."""

    setup: WorkerSetup
    rows: dict[int, Labels]  # The rows of each shard to check.

    def __call__(self, data: WorkerData) -> dict[int, PreflightError]:
        failures = {}
        trainer = None
        for shard, rows in self.rows.items():
            data.on_step(0)
            trainer = trainer or new_trainer(self.setup, data)
            try:
                run_preflight(
                    trainer, *make_client_shards(data.source, rows, self.setup.experiment)
                )
            except PreflightError as failure:
                failures[shard] = failure
                trainer = None  # A failed check may have left the model in any state.
        return failures


async def preflight_all(run: Run, pool: Pool, setup: WorkerSetup) -> dict[int, PreflightError]:
    """Test the model on the clients' data before round 1, using the simulation's workers.

    Returns the errors of the shards that have failed, which the run leaves out.

    Raises:
        InputError: If the run cannot do without the shards that have failed.
    """
    task = run.task
    data = run.data
    experiment = run.experiment
    if run.finished:
        return {}
    partition = data.partition
    assert partition
    too_small = _too_small_sites(run)
    shards = _shards_to_check(data, experiment.data.clients) if needs_preflight(task) else []
    shards = [shard for shard in shards if shard not in too_small]
    portions = [shards[first :: pool.size] for first in range(min(pool.size, len(shards)))]
    work = [PreflightWork(setup, {s: partition.rows(s) for s in portion}) for portion in portions]
    results = await asyncio.gather(*map(pool.run, work))
    failures = dict(sorted(pair for result in (too_small, *results) for pair in result.items()))
    if not failures:
        return {}

    # If fedloom has made the shards, a bad row is a fault of the user's one data set.
    bad_data = (
        [] if data.has_sites else [s for s, error in failures.items() if error.is_caused_by_row]
    )
    remaining = experiment.data.clients - len(failures)
    too_few = remaining < experiment.min_clients or (bool(shards) and failures.keys() >= {*shards})
    if not (bad_data or too_few or (failures and experiment.baseline.centralised)):
        return failures

    shard = min(bad_data or failures)
    if data.site_names:
        subject = data.site_names[shard]
    else:
        subject = "The data" if bad_data else f"Shard {shard}"
    message = f"{subject} has failed its preflight check: {failures[shard]}"
    if len(failures) > 1 and not bad_data:
        message += f" In all, {len(failures):,} have failed."
    error = InputError(message)
    for note in getattr(failures[shard], "__notes__", ()):
        error.add_note(note)
    raise error


def _too_small_sites(run: Run) -> dict[int, PreflightError]:
    """Return an error for each simulated site that has too few rows of tabular data, by shard.

    A real site with so few rows would refuse to take part, for privacy. Data sets that come from
    the user's code are not checked: research data often has users with one or two samples, and a
    simulation sends their updates nowhere.
    """
    data = run.data
    experiment = run.experiment
    has_table_sites = experiment.is_table and data.simulates_sites(experiment)
    if not has_table_sites or experiment.baseline.centralised:
        return {}
    assert data.train is not None and data.partition
    errors = {}
    for shard, records in enumerate(run.sample_counts.samples):
        if records < MIN_ROWS_TO_SHARE:  # A record may be a group of several rows.
            rows, _, _ = split_rows(data.train, data.partition.rows(shard), experiment)
            if error := too_small_error(len(rows)):
                errors[shard] = error
    return errors


def _shards_to_check(data: ServerData, clients: int) -> list[int]:
    """Choose the shards to test before round 1: every site, or else the first shards.

    In the latter case, any shard with a suspect row, such as one with a NaN, is added.
    """
    if data.has_sites:
        return list(range(clients))
    shards = set(range(min(clients, MAX_CHECKED_SHARDS)))
    if isinstance(data.train, UserDataSource) and data.partition:
        suspects = data.train.stats.suspects(np.arange(len(data.train)))
        owners = data.partition.owner[[suspect.row for suspect in suspects]].tolist()
        shards |= {owner for owner in owners if owner in range(clients)}  # Some rows are withheld.
    return sorted(shards)
