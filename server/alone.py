"""After the last round: each site trains alone, and tells how that compares, if it may."""

import time
from dataclasses import dataclass

from ..common import comparison
from ..common.tasks.figures import MOST_FIGURES, is_name
from ..common.text import count, listed
from ..common.updates.weights import Weights, encode
from ..proto import federation_pb2 as pb
from .coordination.broadcast import Broadcast
from .coordination.coordinator import State, Wait
from .coordination.driver import Question
from .run import Run
from .state import Row

MOST_LINES = 20


@dataclass(frozen=True)
class CompareAlone:
    start: Weights  # the run's first, but for the frozen ones

    def is_due(self, run: Run) -> bool:
        checkpoint = run.checkpoint
        return bool(checkpoint.notes.get("compared", {}).get("round", 0) != checkpoint.state.round)

    async def __call__(self, run: Run) -> None:
        state, parts, schedule = run.checkpoint.state, run.parts, run.experiment.schedule
        await run.driver.quiet()
        await _wait_for_stragglers(run)
        shards = await run.driver.quorum()
        names = {shard: run.driver.coordinator.ready[shard].name for shard in shards}
        start = encode(self.start)
        request = pb.CompareRequest(
            round=state.round,
            start_size=len(start),
            lr_decay=schedule.lr_decay,
            lr_decay_every=schedule.lr_decay_every,
            lr_horizon=schedule.lr_horizon,
        )
        told: dict[int, pb.Comparison] = {}
        question = Question(
            request=lambda shard: state.request(shard, compare=request),
            objection=_objection,
            accept=lambda shard, reply, _: told.update({shard: reply.comparison}),
            broadcast=Broadcast(parts.layout, parts.frozen, state.weights, {}, start),
            noun="comparison",
            rounds=state.round + 1,
        )
        run.events.say("comparing", f"Each site trains alone for {count(state.round, 'round')}.")
        await run.driver.exchange(state.round, shards, question)

        def name(shard: int) -> str:
            if run.problem.sites:
                return run.problem.sites[shard]
            if not run.problem.told:
                return f"shard {shard}"
            return names.get(shard) or run.absentees.name(shard)

        may_hear = run.experiment.hears_scores
        rows = [comparison.row_of(name(s), told[s]) for s in sorted(told)] if may_hear else []
        run.record.journal.notes["compared"] = {"round": state.round, "rows": rows}
        await run.record.store(run.checkpoint)
        absent = [name(s) for s in range(run.experiment.data.clients) if s not in told]
        _announce(run, rows, absent)


async def _wait_for_stragglers(run: Run) -> None:
    """A site that is being restarted would miss the very answer that it has come for."""
    coordinator, counted = run.driver.coordinator, run.absentees.counted()
    deadline = time.monotonic() + coordinator.limits.join_timeout

    def obstacle() -> Wait | None:
        loading = {c.shard for c in coordinator.clients.values() if c.state is State.LOADING}
        gone = counted - coordinator.ready.keys() if time.monotonic() < deadline else set()
        if not (awaited := len(loading | gone)):
            return None
        return Wait("clients", f"{count(awaited, 'site')} to return for the comparison", {})

    await run.driver.hold(obstacle)


def _announce(run: Run, rows: list[Row], absent: list[str]) -> None:
    events = run.events
    if not run.experiment.hears_scores:
        text = "Under dp or secure aggregation only a site sees how it does alone."
        where = " Those of run and simulate keep that below clients/ in the run folder."
        events.say("comparison", text + where * (not run.problem.told))
        return
    for row in rows[:MOST_LINES]:
        events.say("comparison", comparison.describe(row))
    better = [sum(row["better"] == way for row in rows) for way in comparison.WAYS]
    counts = (
        f"Of {count(len(rows), 'site')}, {better[0]:,} did better together and {better[1]:,} alone"
    )
    events.say("comparison", f"{counts}: see {comparison.FILE}. {comparison.CAVEAT}")
    if absent:
        text = f"Warning: {comparison.FILE} lacks {listed(absent)}, which did not answer."
        events.say("warning", text, about="scores", symptom="not compared")


def _objection(shard: int, reply: pb.Reply) -> str | None:
    names = {*reply.comparison.together, *reply.comparison.alone}
    is_sound = len(names) <= MOST_FIGURES and all(map(is_name, names))
    return (
        None if reply.HasField("comparison") and is_sound and not reply.size else "it is misshapen"
    )
