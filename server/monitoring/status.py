"""How a run stands, for people: what it is, how far it has come, and who is there."""

import statistics
from typing import TYPE_CHECKING

from ...common.settings import PRIVATE
from ...common.text import count
from ...proto import federation_pb2 as pb
from ..coordination.coordinator import Client, State
from ..evaluation.scores import describe_scores, last_scored, score

if TYPE_CHECKING:
    from ..run import Run


def introduction(run: "Run") -> str:
    experiment, problem = run.experiment, run.problem
    data = experiment.data
    if data.dataset == PRIVATE:
        classes = f", {len(problem.classes)} classes" if problem.classes else ""
        where = f"Own data on {count(data.clients, 'client')}{classes}"
    else:
        shards = f"{count(data.clients, 'shard')} ({data.split_name})"
        where = f"{data.dataset}: {count(sum(run.rules.samples), 'sample')} in "
        where += "one place" if experiment.mode.centralised else shards
    held = f"; a client holds out {data.holdout:.0%} to score on" if data.holdout else ""
    parameters = count(run.rules.layout.parameters, "parameter")
    model = f"{experiment.model.model}: {parameters}, on {run.device}"
    return f"{where}{held}. {model}.{_protections(run)}"


def _protections(run: "Run") -> str:
    privacy, text = run.experiment.privacy, ""
    if privacy.dp != "none":
        noise = f"noise multiplier {run.rules.budget.noise_multiplier:.4g}"
        text += f" {privacy.dp.title()} differential privacy: clip {privacy.dp_clip:g}, {noise}."
    text += " Secure aggregation is on." * privacy.secure_aggregation
    return text + _caveat(run)


def _caveat(run: "Run") -> str:
    return " The noise is seeded, so it guarantees nothing." * run.experiment.privacy.dp_seeded


def result(run: "Run") -> str:
    row, privacy = last_scored(run.checkpoint.metrics), run.experiment.privacy
    why = ", at the target accuracy" if run.on_target(row) else ""
    why = ", at the privacy budget" if run.exhausted else why
    parts = describe_scores(row)
    if privacy.dp != "none":
        parts += [f"epsilon {run.rules.budget.epsilon:,.3f} at delta {privacy.dp_delta:g}"]
    scores = f": {', '.join(parts)}" if parts else ""
    return f"Finished {count(run.checkpoint.state.round, 'round')}{why}{scores}.{_caveat(run)}"


def seconds_left(run: "Run") -> float | None:
    rows = run.checkpoint.metrics[-10:]
    recent = [row["seconds"] for row in rows if row["round"] and "seconds" in row]
    rounds = run.experiment.schedule.rounds - run.checkpoint.state.round
    return statistics.fmean(recent) * rounds if recent and not run.finished else None


def snapshot(run: "Run", *, with_clients: bool = True) -> pb.Snapshot:
    coordinator = run.driver.coordinator
    clients = sorted(
        coordinator.clients.values() if with_clients else (),
        key=lambda c: (c.shard is None, c.shard),
    )
    whole = pb.Snapshot(
        run=run.folder.path.resolve().name,
        round=run.checkpoint.state.round,
        rounds=run.checkpoint.settings["rounds"],
        shards=coordinator.shards,
        finished=run.finished,
        waiting_for="" if run.finished else coordinator.waiting_for() or "its own evaluation",
        test_accuracy=score(last_scored(run.checkpoint.metrics), "accuracy"),
        epsilon=None if run.experiment.privacy.dp == "none" else run.rules.budget.epsilon,
        seconds_left=seconds_left(run),
        clients=[
            pb.Snapshot.Client(
                name=client.name,
                pid=client.pid,
                shard=client.shard,
                state=_activity(run, client),
                done=client.done,
                samples=0 if client.shard is None else run.rules.samples[client.shard],
            )
            for client in clients
        ],
    )
    return run.curtain.snapshot(whole)


def _activity(run: "Run", client: Client) -> str:
    exchange = run.driver.coordinator.exchange
    scoring = exchange and exchange.noun == "score" and client.state is State.TRAINING
    return "evaluating" if scoring else client.state.value
