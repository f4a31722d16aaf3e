"""The last stage of a run with --compare-alone, which tests whether federation helps each site.

Each site compares the global model with a model that it trains only on its own data.
"""

import time
from collections import Counter
from dataclasses import replace

from ...common import comparison
from ...common.events import EventBus
from ...common.federation import Federation, ModelBroadcast, Query
from ...common.job import Job, RunState
from ...common.messages import INITIAL_PREFIX, CompareRequest, Comparison, Reply
from ...common.tasks.metrics import MAX_METRICS, is_metric_name
from ...common.text import format_list, pluralize
from ...common.threshold import as_tensors, latest_threshold
from ...common.updates.weights import Weights
from ..coordination.coordinator import ClientPhase, WaitReason
from ..coordination.participation_record import ParticipationRecord
from ..evaluation.site_verdict import TABLE_HEADING, describe_verdict, table_lines
from .training import TrainingContext

MAX_TRIES = 5  # For one site, in case the comparison itself is what kills it.


class CompareAloneJob(Job):
    """Has each site train a model on its own data, and score it beside the federated model."""

    def __init__(
        self, context: TrainingContext, initial: Weights, participation_record: ParticipationRecord
    ) -> None:
        """Store the run's initial non-frozen weights, from which each site trains its own model."""
        self._context = context
        self._experiment = context.components.experiment
        self._initial = {INITIAL_PREFIX + name: tensor for name, tensor in initial.items()}
        self._participation_record = participation_record
        self._client_names: dict[int, str] = {}  # By shard, of the clients that were asked.
        self._absent: list[str] = []  # The sites that did not answer.

    def is_done(self, state: RunState) -> bool:
        """Return whether the sites have compared the current global model with training alone."""
        return bool(state.results.get("compared", {}).get("round", 0) == state.model.round)

    async def step(self, federation: Federation, state: RunState) -> RunState:
        """Have each site score the global model and one trained alone, for sites.csv."""
        client_manager = self._context.client_manager
        number = state.model.round
        await client_manager.wait_until_idle()
        await self._wait_for_restarting_sites(set(self._participation_record.counted_shards()))
        shards = await federation.wait_for_clients()
        text = f"Each site trains alone for {pluralize(number, 'round')}."
        if self._experiment.fit.is_exact:
            text = "Each site fits the same model on its own rows."
        client_manager.events.emit("comparing", text)
        results = await self._ask_sites(federation, state, shards)
        name_of = self._site_name
        rows = []
        if self._experiment.receives_scores:
            rows = [comparison.row_of(name_of(shard), result) for shard, result in results.items()]
        all_shards = range(self._experiment.data.clients)
        self._absent = [name_of(shard) for shard in all_shards if shard not in results]
        return replace(state, results=state.results | {"compared": {"round": number, "rows": rows}})

    async def report(self, state: RunState, events: EventBus) -> None:
        """Print each site's score with the federated model and with its own local model.

        Sites that did not answer are named too.
        """
        if not self._experiment.receives_scores:
            text = "Under dp or secure aggregation, only a site sees how it does alone."
            if not self._context.data.clients_report_counts:
                text += " Each client's result is below clients/ in the run folder."
            events.emit("comparison", text)
            return
        if rows := state.results["compared"]["rows"]:
            notes = comparison.CAVEAT, f"{comparison.FILE} has every site and metric."
            lines = [*table_lines(rows), *(f"  {note}" for note in notes)]
            events.emit("table", TABLE_HEADING, lines=lines)
            events.emit("comparison", describe_verdict(rows))
        if self._absent:
            names = format_list(self._absent)
            text = f"Warning: {comparison.FILE} lacks {names}, which did not answer."
            events.emit("warning", text, about="scores", symptom="not compared")

    async def _ask_sites(
        self, federation: Federation, state: RunState, shards: list[int]
    ) -> dict[int, Comparison]:
        """Ask sites to compare the global model with one trained only on their own data.

        Any site that restarts or joins in the meantime is asked afterwards.
        """
        coordinator = self._context.client_manager.coordinator
        results: dict[int, Comparison] = {}
        tries = Counter[int]()
        settled: set[int] = set()  # The sites that have answered, or that would fail again.
        while shards:
            self._client_names |= {shard: coordinator.ready[shard].name for shard in shards}
            replies = await federation.each(self._query(state), shards)
            results |= replies.results(Comparison)
            tries.update(shards)
            left = {
                shard
                for shard, reason in replies.missing.items()
                if reason == "left" and tries[shard] < MAX_TRIES
            }
            settled |= set(shards) - left
            await self._wait_for_restarting_sites(left)
            shards = sorted(coordinator.ready.keys() - settled)
        return dict(sorted(results.items()))

    def _query(self, state: RunState) -> Query:
        components = self._context.components
        schedule = self._experiment.schedule
        model = state.model
        threshold = as_tensors(latest_threshold(state.metrics))  # It applies to both models.
        work = CompareRequest(
            round=model.round,
            lr_decay=schedule.lr_decay,
            lr_decay_every=schedule.lr_decay_every,
            lr_horizon=schedule.lr_horizon or 0,
        )
        return Query(
            noun="comparison",
            round=model.round,
            request=lambda shard: model.request(shard, work),
            result_type=Comparison,
            check=_check_metric_names,
            broadcast=ModelBroadcast(
                components.layout,
                components.frozen,
                model.holdout_weights,
                self._initial | threshold,
            ),
            timeout_rounds=model.round + 1,
        )

    def _site_name(self, shard: int) -> str:
        """Return the name of a site, even if its client has left."""
        data = self._context.data
        if data.site_names:
            return data.site_names[shard]
        if not data.clients_report_counts:
            return f"shard {shard}"
        return self._client_names.get(shard) or self._participation_record.shard_label(shard)

    async def _wait_for_restarting_sites(self, shards: set[int]) -> None:
        """Wait up to `join_timeout` for these sites to reconnect, and for any that is loading."""
        coordinator = self._context.client_manager.coordinator
        deadline = time.monotonic() + coordinator.limits.join_timeout

        def reason() -> WaitReason | None:
            clients = coordinator.clients.values()
            awaited = {client.shard for client in clients if client.state is ClientPhase.LOADING}
            if time.monotonic() < deadline:
                awaited |= shards - coordinator.ready.keys()
            if not awaited:
                return None
            text = f"{pluralize(len(awaited), 'site')} to return for the comparison"
            return WaitReason("clients", text, {})

        await self._context.client_manager.wait_while(reason)


def _check_metric_names(shard: int, reply: Reply) -> str | None:
    assert isinstance(reply.result, Comparison)
    names = {*reply.result.together, *reply.result.alone, *reply.result.withheld}
    if len(names) > MAX_METRICS or not all(map(is_metric_name, names)):
        return f"it may have {MAX_METRICS} scores, each named by up to 40 letters and digits"
    return None
