"""How a run stands, for people: what it is, how far it has come, and who is there."""

import statistics
from itertools import islice

from ...common.device import precision_warnings
from ...common.messages import ClientStatus, Snapshot
from ...common.tasks.origin import origin_of
from ...common.text import format_list, pluralize
from ..coordination import absentees
from ..coordination.coordinator import Client, State, Wait
from ..evaluation.scores import best_row, describe_scores, headline, last_scored, score
from ..evaluation.stopping import early_stop
from ..run import Run


def introduction(run: Run) -> str:
    """What is trained, on what, and under which protections."""
    experiment, samples = run.experiment, sum(run.sample_counts.samples)
    where = origin_of(experiment).describe(
        samples, len(run.problem.classes), bool(run.problem.sites)
    )
    holdout = experiment.data.holdout
    held = f"; a client holds out {holdout:.0%} to score on" if holdout else ""
    tuned = f"{experiment.model.pretrained}, with --tune {experiment.model.tune}"
    name = tuned if experiment.model.pretrained else experiment.model.model
    model, slow = f"{name}, once the sites have agreed on the columns", list[str]()
    if context := run.plan.context:
        model = f"{name}: {_size(run)}, on {context.evaluator.device}"
        slow = precision_warnings(experiment.training.precision, context.evaluator.device)
    return " ".join([f"{where}{held}. {model}.{_methods(run)}{_protections(run)}", *slow])


def _methods(run: Run) -> str:
    experiment, sentences = run.experiment, []
    rule, attack, schedule = experiment.aggregation, experiment.attack, experiment.schedule
    if schedule.recipe:
        sentences += [f"The recipe is {schedule.recipe}"]
    if rule.aggregator != "mean":
        sentences += [f"The aggregator is {rule.aggregator}" + ", after mixing" * rule.mixing]
    if attack.attack != "none":
        who = (
            "Shard 0 attacks"
            if attack.attackers == 1
            else f"Shards 0 to {attack.attackers - 1} attack"
        )
        sentences += [f"{who} by {attack.attack}"]
    components = run.plan.context and run.plan.context.components
    if personal := components and components.layout.personal:
        sentences += [f"Each client keeps its own {format_list(sorted(personal), 4)}"]
    if personal or (components and components.strategy.overrides("personal")):
        sentences += ["Holdout scores are those of each client's own model"]
    if schedule.buffer:
        sentences += [
            f"A round ends with {pluralize(schedule.buffer, 'update')}, and others train on"
        ]
    if schedule.buffer and experiment.hears_scores and schedule.eval_every == 1:
        sentences += ["Scoring on holdouts waits for them all: try --eval-every 10"]
    return "".join(f" {sentence}." for sentence in sentences)


def _size(run: Run) -> str:
    parameters = list(run.context.evaluator.model.parameters())  # which has a tied one once
    frozen = sum(each.numel() for each in parameters if not each.requires_grad)
    whole = pluralize(sum(each.numel() for each in parameters), "parameter")
    return f"{whole}, {frozen:,} of them frozen" if frozen else whole


def _protections(run: Run) -> str:
    privacy, text = run.experiment.privacy, ""
    if privacy.dp != "none":
        noise = f"noise multiplier {run.budget.columns().get('noise_multiplier', 0):.4g}"
        if privacy.dp == "record":
            noise = "noise for each site by its number of records, which is taken as public"
        search = " (the first rounds search for a better one, and may leave the model as it is)"
        clip = f"clip {privacy.dp_clip:g}" + search * bool(privacy.dp_clip_quantile)
        text += f" {privacy.dp.title()} differential privacy: {clip}, {noise}."
    text += " Secure aggregation is on." * privacy.secure_aggregation
    return text + _caveat(run)


def _caveat(run: Run) -> str:
    return " The noise is seeded, so it guarantees nothing." * run.experiment.privacy.dp_seeded


def result(run: Run) -> str:
    """The last word of a finished run."""
    row, privacy = last_scored(run.checkpoint.metrics), run.experiment.privacy
    early = early_stop(run.experiment.schedule, run.checkpoint.metrics)
    why = f", {run.stopped.ending}" if run.stopped else early and f", {early}"
    parts = describe_scores(row)
    if spent := run.budget.columns():
        parts += [f"epsilon {spent['epsilon']:,.3f} at delta {privacy.dp_delta:g}"]
    scores = f": {', '.join(parts)}" if parts else ""
    rest = " Nobody has scored the model for the server." * (not row) + _caveat(run)
    if early and (best := best_row(run.checkpoint.metrics)) is not row:
        rest += f" models/best.safetensors has round {best['round']}: {describe_scores(best)[0]}."
    return f"Finished {pluralize(run.checkpoint.state.round, 'round')}{why}{scores}.{rest}"


def announce_result(run: Run) -> None:
    facts = headline(last_scored(run.checkpoint.metrics)) | {"round": run.checkpoint.state.round}
    absent = run.absentees.after(run.checkpoint.state.round)
    text = f"{result(run)} {absentees.describe(absent)}".strip()
    run.events.say("finish", text, **facts, never_counted=dict(islice(absent.items(), 100)))


def seconds_left(run: Run) -> float | None:
    rows = run.checkpoint.metrics[-10:]
    recent = [row["seconds"] for row in rows if row["round"] and "seconds" in row]
    rounds = run.experiment.schedule.rounds - run.checkpoint.state.round
    pause = run.record.output.round_pause
    return (statistics.fmean(recent) + pause) * rounds if recent and not run.finished else None


def snapshot(run: Run, *, with_clients: bool = True) -> Snapshot:
    """What `fedloom status`, the terminal and the dashboard show."""
    coordinator = run.driver.coordinator
    busy = "the server's evaluation" + ", and the pause between rounds" * bool(
        run.record.output.round_pause
    )
    wait = run.driver.waiting_for() or run.disclosure.wait(Wait("itself", busy, {}))
    clients = sorted(
        coordinator.clients.values() if with_clients else (),
        key=lambda c: (c.shard is None, c.shard),
    )
    whole = Snapshot(
        run=run.record.folder.path.resolve().name,
        round=run.checkpoint.state.round,
        rounds=run.checkpoint.settings["rounds"],
        shards=coordinator.shards,
        finished=run.finished,
        waiting_for="" if run.finished else wait.text,
        test_accuracy=score(last_scored(run.checkpoint.metrics), "accuracy"),
        epsilon=run.budget.columns().get("epsilon"),
        seconds_left=seconds_left(run),
        clients=[
            ClientStatus(
                name=client.name,
                vouched=client.vouched,
                pid=client.pid,
                shard=client.shard,
                state=_activity(client),
                done=client.done,
                samples=0 if client.shard is None else run.sample_counts.samples[client.shard],
            )
            for client in clients
        ],
    )
    return run.disclosure.snapshot(whole)


def _activity(client: Client) -> str:
    exchange = client.exchange
    scoring = exchange and exchange.noun == "score" and client.state is State.TRAINING
    return "evaluating" if scoring else client.state.value
