"""Describe a live run: build its `RunView`, and the lines that open and close it.

This is the only part of monitoring that reads the running server's objects.
"""

import hashlib
import statistics
import time
from dataclasses import replace
from itertools import islice

from ...common.device import precision_warnings
from ...common.messages import ClientStatus, Snapshot
from ...common.privacy.mechanisms import privacy_of
from ...common.settings import CUSTOM
from ...common.settings.methods import is_strategy_path, split_options
from ...common.statement.summary import describe_fit_masks
from ...common.tasks.table_metrics import POOLED_METRICS
from ...common.text import format_list, pluralize, sanitize
from ..coordination.coordinator import ClientPhase, ConnectedClient, WaitReason
from ..coordination.participation_record import MAX_SHARDS_SHOWN, describe_never_counted
from ..evaluation.result_tables import announce_table
from ..evaluation.score_text import final_score_tables
from ..evaluation.scores import (
    event_fields,
    last_scored_row,
    score,
    score_source,
    without_single_site_scores,
)
from ..run import Run
from .view import SEEDED_NOISE_NOTE, LiveState, RunView

ESTIMATE_ROUNDS = 10  # The time left is estimated from this many of the latest rounds.
MAX_DEPARTURES = 10
# A round counts as stalled once it has taken this many times as long as the slowest of those
# rounds, and at least STALL_SECONDS.
STALL_FACTOR = 3
STALL_SECONDS = 5


def view_of(run: Run, *, with_clients: bool = True) -> RunView:
    """Collect a running server's settings, metrics and clients for display.

    A simulation may have a great many clients, which `with_clients=False` leaves out.
    """
    wait = run.client_manager.waiting_for() or _server_wait(run)
    has_ended = run.finished or run.participation_record.error is not None
    # The run's ID is hashed, since a client may claim a shard with it. A copy is another run.
    identity = ascii((run.checkpoint.run, run.folder.path.resolve()))
    live = LiveState(
        snapshot=_unredacted_snapshot(run, wait, with_clients),
        introduction=" ".join(introduction(run)),
        is_trained=run.trained,
        lacks_clients=wait.on == "clients",
        is_pausing=wait.on == "itself" and _is_pausing(run),
        run_key=hashlib.sha256(identity.encode()).hexdigest()[:16],
        shard_sizes=() if run.data.clients_report_counts else run.sample_counts.samples,
        result_files=run.folder.current_results() if has_ended else (),
        unwritable_files=run.folder.unwritable,
        pooled_metrics=POOLED_METRICS if run.task.pooled_metrics else (),
    )
    return RunView.build(
        run.folder.path,
        run.experiment,
        run.checkpoint,
        run.participation_record,
        schema=run.task.spec.schema,
        has_sites=run.data.clients_report_counts or bool(run.data.site_names),
        given_site_names=run.data.site_names,
        counts=run.sample_counts.counts,
        live=live,
    )


def snapshot(run: Run) -> Snapshot:
    """Return a run's progress and clients, as `fedloom status` shows them to the operator."""
    return view_of(run).snapshot


def snapshot_for_site(run: Run, own_name: str | None) -> Snapshot:
    """Return a run's progress for a site, with only the shard and the state of each other client.

    `own_name` is the name on the site's personal invite, if it has one.
    """
    whole = snapshot(run)
    wait = run.client_manager.waiting_for()
    clients = [
        client
        if client.vouched and client.name == own_name
        else ClientStatus(shard=client.shard, state=client.state)
        for client in whole.clients
    ]
    waiting_for = wait.text_for_clients if wait and whole.waiting_for else whole.waiting_for
    scores = without_single_site_scores(last_scored_row(run.checkpoint.metrics))
    accuracy = None if whole.test_accuracy is None else score(scores, "accuracy")
    return replace(
        whole,
        clients=clients,
        absent=[],
        departures=[],
        waiting_for=waiting_for,
        anonymous=True,
        test_accuracy=accuracy,
        accuracy_source=score_source(scores, "accuracy"),
    )


def result(run: Run, *, for_sites: bool = False) -> str:
    """Return the closing line of a finished run, with its final scores."""
    return view_of(run, with_clients=False).describe_result(for_sites=for_sites)


def announce_result(run: Run) -> None:
    """Print a finished run's final scores, any regression coefficients, and the unused sites.

    A site is unused if none of its updates went into the model.
    """
    view = view_of(run, with_clients=False)
    if positive := view.describe_positive():
        run.events.emit("positive", sanitize(positive, 2000))
    if coefficients := view.tables.get("coefficients"):
        announce_table(coefficients, run.events, coefficients.legend)
    positive_class = sanitize(view.schema.positive_class) if view.schema else ""
    scores = last_scored_row(view.rows)
    for heading, lines in final_score_tables(scores, view.metric, positive_class):
        run.events.emit("table", heading, lines=lines)
    text = f"{view.describe_result()} {describe_never_counted(view.never_counted)}".strip()
    fields = event_fields(scores) | {
        "round": view.outcome.round,
        "never_counted": dict(islice(view.never_counted.items(), MAX_SHARDS_SHOWN)),
    }
    run.events.emit("finish", text, **fields)


def seconds_left(run: Run) -> float | None:
    """Estimate the time until the last round, or return None if there is no basis for that.

    There is none before the first round has ended, or while the run lacks clients or is stalled.
    """
    durations = _recent_durations(run)
    if not durations or run.trained or run.experiment.is_regression:
        return None
    pause = run.folder.output.round_pause
    wait = run.client_manager.waiting_for()
    elapsed = time.time() - run.participation_record.round_began - pause
    if _is_stall(elapsed, max(durations)) or (wait and wait.on == "clients"):
        return None
    rounds_left = run.experiment.schedule.rounds - run.checkpoint.state.round
    return (statistics.fmean(durations) + pause) * rounds_left


def _recent_durations(run: Run) -> list[float]:
    """Return the durations of the latest rounds in seconds, for estimating the time left.

    A single stalled round counts as the next slowest, while a delay that recurs counts in full.
    Scored rounds are compared only with each other, since scoring may take far longer.
    """
    eval_every = run.experiment.schedule.eval_every
    scored: list[float] = []
    unscored: list[float] = []
    for row in run.checkpoint.metrics[-ESTIMATE_ROUNDS:]:
        if row["round"] and "seconds" in row:
            (unscored if row["round"] % eval_every else scored).append(row["seconds"])
    for durations in scored, unscored:
        durations.sort()
        if len(durations) > 1 and _is_stall(durations[-1], durations[-2]):
            durations[-1] = durations[-2]
    return scored + unscored


def _is_stall(seconds: float, slowest_other: float) -> bool:
    return seconds > max(STALL_FACTOR * slowest_other, STALL_SECONDS)


def _is_pausing(run: Run) -> bool:
    """Return whether the run is in the pause that --round-pause puts between two rounds."""
    elapsed = time.time() - run.participation_record.round_began
    is_between_rounds = run.checkpoint.state.round > 0 and not run.trained
    return is_between_rounds and elapsed < run.folder.output.round_pause


def _server_wait(run: Run) -> WaitReason:
    """Return what the server is waiting for while it is not waiting for any client."""
    text = "the server's evaluation"
    if _is_pausing(run):
        text = f"the next {run.experiment.step_noun}, which starts shortly"
    return run.client_manager.redact_wait(WaitReason("itself", text, {}))


def _unredacted_snapshot(run: Run, wait: WaitReason, with_clients: bool) -> Snapshot:
    coordinator = run.client_manager.coordinator
    clients = list(coordinator.clients.values()) if with_clients else []
    clients.sort(key=lambda client: (client.shard is None, client.shard))
    departures = []
    if len(coordinator.ready) < coordinator.shards:
        departures = run.participation_record.latest_departures(MAX_DEPARTURES)
    scores = last_scored_row(run.checkpoint.metrics)
    return Snapshot(
        run=run.folder.path.resolve().name,
        round=run.checkpoint.state.round,
        rounds=0 if run.experiment.is_regression else int(run.checkpoint.settings["rounds"]),
        shards=coordinator.shards,
        finished=run.finished,
        waiting_for="" if run.finished else wait.text,
        test_accuracy=score(scores, "accuracy"),
        accuracy_source=score_source(scores, "accuracy"),
        epsilon=run.budget.columns().get("epsilon"),
        seconds_left=seconds_left(run),
        clients=[_client_status(run, client) for client in clients],
        departures=departures,
        absent=_absent_clients(run) if with_clients else [],
    )


def _absent_clients(run: Run) -> list[ClientStatus]:
    """Return the last client of each shard that has none now."""
    coordinator = run.client_manager.coordinator
    held = set(coordinator.leases.held.values())
    return [
        ClientStatus(
            name, shard=shard, state="absent", samples=run.sample_counts.samples_of(shard, name)
        )
        for shard, name in sorted(coordinator.last_names.items())
        if shard not in held
    ]


def _client_status(run: Run, client: ConnectedClient) -> ClientStatus:
    # The coordinator's state TRAINING covers any request that a client is working on.
    is_scoring = client.exchange and client.exchange.noun == "score"
    is_evaluating = is_scoring and client.state is ClientPhase.TRAINING
    counts = run.sample_counts
    return ClientStatus(
        name=client.name,
        vouched=client.vouched,
        pid=client.pid,
        shard=client.shard,
        state="evaluating" if is_evaluating else client.state.value,
        done=client.done,
        samples=0 if client.shard is None else counts.samples_of(client.shard, client.name),
    )


def introduction(run: Run) -> list[str]:
    """Return the opening lines of a run: its data, its model, its methods and its privacy."""
    sentences = [*_describe_data(run), f"Model: {_describe_model(run)}"]
    sentences += _describe_methods(run) + _describe_privacy(run)
    if context := run.plan.context:
        sentences += precision_warnings(run.experiment.training.precision, context.evaluator.device)
    return sentences


def _describe_data(run: Run) -> list[str]:
    """Return a sentence that counts the samples, and one on those that are not trained on."""
    holdout, validation = run.experiment.data.holdout, run.experiment.data.validation
    if run.experiment.is_regression:
        sentences = [f"{run.task.describe_data(run.data, len(run.data.train or ()))}."]
        if holdout:
            sentences.append(
                f"The model uses all rows. For the scores, a second fit leaves out {holdout:.0%} "
                "of each site's rows."
            )
        return sentences
    sentences = [f"{run.task.describe_data(run.data, sum(run.sample_counts.samples))}."]
    shares = []
    if holdout:
        shares.append(f"{holdout:.0%} of its data for scoring (its holdout)")
    if validation:
        shares.append(f"{validation:.0%} of {'the rest' if holdout else 'its data'} for validation")
    if shares:
        owner = "site" if run.data.has_sites or run.data.clients_report_counts else "client"
        sentences.append(f"Each {owner} sets aside {' and '.join(shares)}.")
    return sentences


def _describe_model(run: Run) -> str:
    settings = run.experiment.model
    name = "your own" if settings.model == CUSTOM else settings.model
    if settings.pretrained:
        name = f"{settings.pretrained}, with --tune {settings.tune}"
    if name == "trees":
        return f"boosted trees, with a depth of up to {run.experiment.fit.depth}."
    if run.experiment.is_regression:  # The fit says how many parameters it keeps.
        return "a regression, fitted exactly from sums over the sites."
    if not run.plan.context:
        return f"{name}. It is built when the sites have agreed on the columns."
    evaluator = run.context.evaluator
    parameters = list(evaluator.model.parameters())  # A tied parameter is listed once.
    size = pluralize(sum(parameter.numel() for parameter in parameters), "parameter")
    if frozen := sum(parameter.numel() for parameter in parameters if not parameter.requires_grad):
        size += f", {frozen:,} of them frozen"
    return f"{name}, {size}, on {evaluator.device}."


def _describe_methods(run: Run) -> list[str]:
    """Return a sentence for each way in which the run differs from plain synchronous averaging."""
    experiment = run.experiment
    schedule = experiment.schedule
    sentences = []
    if experiment.data.defaults_version == 1:
        sentences.append("The defaults are those of an earlier release (defaults_version 1).")
    if experiment.is_table and not experiment.fit.is_exact:
        sentences.append("It is trained in rounds, by SGD.")
    if schedule.recipe:
        sentences.append(f"The recipe is {schedule.recipe}.")
    if run.plan.context and (strategy := _describe_strategy(run)):
        sentences.append(strategy)
    if experiment.aggregation.aggregator != "mean":
        mixing = ", after mixing" if experiment.aggregation.mixing else ""
        sentences.append(f"The aggregator is {experiment.aggregation.aggregator}{mixing}.")
    if experiment.attack.attack != "none":
        last = experiment.attack.attackers - 1
        attackers = f"Shards 0 to {last} attack" if last else "Shard 0 attacks"
        sentences.append(f"{attackers} by {experiment.attack.attack}.")
    if run.plan.context:
        components = run.context.components
        if personal := components.layout.personal:
            sentences.append(f"Each client keeps its own {format_list(sorted(personal), 4)}.")
        if personal or components.strategy.overrides("personal"):
            sentences.append("Holdout scores are those of each client's own model.")
    if schedule.buffer:
        updates = pluralize(schedule.buffer, "update")
        sentences.append(f"A round ends with {updates}, and others train on.")
        if experiment.receives_scores and schedule.eval_every == 1:
            sentences.append("Scoring on holdouts waits for them all: try --eval-every 10.")
    return sentences


def _describe_strategy(run: Run) -> str:
    """Return a sentence that names the strategy and its options, or "" for plain FedAvg."""
    strategy = run.context.components.strategy
    name = run.experiment.strategy.strategy
    if name == "fedavg":
        return ""
    if name == CUSTOM or is_strategy_path(name):
        name = type(strategy).__name__
    # A user's class may have no settings, and its `settings_read` may name anything.
    settings = getattr(strategy, "settings", None)
    values = {setting: getattr(settings, setting, None) for setting in strategy.settings_read}
    values |= split_options(run.experiment.strategy.option)
    options = [f"{option}={value}" for option, value in values.items() if value is not None]
    details = f", with {sanitize(format_list(options, 20))}" if options else ""
    return f"The strategy is {name}{details}."


def _describe_privacy(run: Run) -> list[str]:
    noise_multiplier = run.budget.columns().get("noise_multiplier", 0)
    sentences = [each.describe(noise_multiplier) for each in privacy_of(run.experiment).mechanisms]
    if not sentences and (masks := describe_fit_masks(run.experiment)):
        sentences.append(masks)
    if run.experiment.privacy.dp_seeded:
        sentences.append(SEEDED_NOISE_NOTE)
    return sentences
