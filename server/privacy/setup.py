"""Applying a run's privacy mechanisms, such as DP or secure aggregation, on the server.

Each class in `common/privacy/mechanisms.py` has a counterpart here. It may replace parts of a
round, such as the aggregator, and wraps the interface to the clients. The training code uses the
result, and does not know which mechanism is on.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

from ...common.federation import Federation
from ...common.privacy.mechanisms import (
    CentralDP,
    LocalDP,
    Privacy,
    RecordDP,
    SecureAggregation,
    masks_fit,
    masks_summaries,
    privacy_of,
)
from ...common.settings import PRIVATE, Experiment
from ...common.statement.sections import Statement, build_statement
from ...common.statement.sent_items import RunFacts
from ...common.tasks.data import ServerData
from ...common.tasks.task import Task
from ..coordination.client_manager import ClientManager
from ..jobs.round import RoundComponents
from ..jobs.training import RoundBudget
from ..storage.run_folder import RunFolder
from .differential_privacy import CentralDPServer, DPServer, LocalDPServer, RecordDPServer
from .secure_aggregation import MaskedFederation, SecureAggregationServer
from .unmasked_sums import UnmaskedSums


class ServerPrivacy(Protocol):
    """The interface for the server's side of a privacy mechanism, such as secure aggregation."""

    def configure(
        self, components: RoundComponents, client_manager: ClientManager
    ) -> RoundComponents:
        """Return a round's components, replacing those that this privacy mechanism changes."""

    def wrap(self, federation: Federation) -> Federation:
        """Wrap the clients so that this privacy mechanism applies to every request sent to them."""


class ProtectedRoundSetup(NamedTuple):
    """The objects that run a round, after the run's privacy mechanisms have adapted them.

    `components` has parts such as the aggregator and the codec. `federation` sends requests to the
    clients. `budget` ends training when the privacy budget is spent.
    """

    components: RoundComponents
    federation: Federation
    budget: RoundBudget


def apply_privacy(
    components: RoundComponents,
    client_manager: ClientManager,
    folder: RunFolder,
    site_names: Sequence[str],
) -> ProtectedRoundSetup:
    """Adapt client sampling, aggregation and requests to the run's privacy mechanisms.

    Args:
        components: The parts of a round, such as the aggregator, without any privacy.
        client_manager: The object that sends requests to the run's clients.
        folder: The run's folder. Each use of privacy budget is saved there before it happens.
        site_names: The name of each shard's site, if the server's own data has such names.
    """
    federation: Federation = client_manager
    budget = RoundBudget()
    for mechanism in privacy_of(components.experiment).mechanisms:
        server_half = _server_half(mechanism, components, client_manager, folder, site_names)
        components = server_half.configure(components, client_manager)
        federation = server_half.wrap(federation)
        if isinstance(server_half, RoundBudget):
            budget = server_half
    experiment = components.experiment
    if masks_fit(experiment) and not privacy_of(experiment).masks_uploads:
        federation = MaskedFederation(federation, client_manager, unmasked_sums=None)
    return ProtectedRoundSetup(components, federation, budget)


def federation_without_model(experiment: Experiment, client_manager: ClientManager) -> Federation:
    """Return the object that sends requests to clients while they agree on their tables' columns.

    The run has no model at that stage. If the run uses secure aggregation, so does this object.
    """
    if privacy_of(experiment).masks_uploads or masks_fit(experiment):
        return MaskedFederation(client_manager, client_manager, unmasked_sums=None)
    return client_manager


def federation_for_summaries(experiment: Experiment, client_manager: ClientManager) -> Federation:
    """Return the interface for asking clients for column statistics or survival counts.

    It sums them by secure aggregation if each site's own values must stay hidden.
    """
    if masks_summaries(experiment):
        return MaskedFederation(client_manager, client_manager, unmasked_sums=None)
    return federation_without_model(experiment, client_manager)


def run_facts(task: Task, data: ServerData) -> RunFacts:
    """Return what decides which items a site sends, apart from the settings that it receives."""
    experiment = task.experiment
    files = experiment.files
    return RunFacts(
        schema=task.spec.schema,
        has_sites=data.simulates_sites(experiment),
        has_given_schema=bool(files.schema or (experiment.table.text and files.classes)),
        has_test_set=bool(data.test),
        skips_comparison=not experiment.schedule.compare_alone,
    )


def run_statement(
    experiment: Experiment, budget: RoundBudget, samples: Sequence[int], facts: RunFacts
) -> Statement:
    """Return the report of what has left the sites so far, and with which privacy guarantee.

    `samples` has the size of each shard.
    """
    spending = budget.spending() if isinstance(budget, DPServer) else []
    # This runs for every checkpoint, so a million shards are searched only where it matters.
    num_records = max(samples) if privacy_of(experiment).protects_records else 0
    is_seeded = experiment.privacy.dp_seeded
    return build_statement(
        experiment, spending, is_seeded=is_seeded, num_records=num_records, facts=facts
    )


def _server_half(
    mechanism: Privacy,
    components: RoundComponents,
    client_manager: ClientManager,
    folder: RunFolder,
    site_names: Sequence[str],
) -> ServerPrivacy:
    experiment = components.experiment
    journal = folder.journal
    match mechanism:
        case CentralDP():
            return CentralDPServer(experiment, journal)
        case LocalDP():
            return LocalDPServer(experiment, journal)
        case RecordDP():
            site_name = partial(_site_name, experiment, client_manager, site_names)
            return RecordDPServer(experiment, journal, site_name, components.shard_weight)
        case SecureAggregation():
            sums = UnmaskedSums(journal, components.layout, folder.checkpoint.state)
            return SecureAggregationServer(client_manager, sums)
    raise NotImplementedError(f"{mechanism.name} has no server half")


def _site_name(
    experiment: Experiment, client_manager: ClientManager, site_names: Sequence[str], shard: int
) -> str:
    """Return what the privacy statement calls the site that holds a shard."""
    name = site_names[shard] if site_names else ""
    if experiment.data.dataset == PRIVATE and (
        client := client_manager.coordinator.ready.get(shard)
    ):
        name = client.name
    return f"{name} (shard {shard})" if name else f"Shard {shard}"
