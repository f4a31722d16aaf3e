"""`simulate`, `serve` and `join`: the commands, for scripts and notebooks."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from .arguments import Model, check_settings, describe, in_folder
from .client.home import Home
from .client.transport import join as joining
from .client.transport.worker import Wishes, Worker, is_untimed, loader_for
from .common.data.items import Collate
from .common.data.source import whole
from .common.errors import FedloomError, InputError, NeverCounted
from .common.files import user_path
from .common.settings import (
    CLIENT,
    SERVER,
    SIMULATION,
    Access,
    Belongings,
    Board,
    Checks,
    Experiment,
    Limits,
    Listen,
    Machine,
    Output,
    Protection,
    Stay,
    Target,
    Workers,
)
from .common.strategies.fedavg import FedAvg
from .common.tasks.objective import Loss
from .common.tasks.origin import content_key
from .common.tasks.own_code import OnRound, OptimizerBuilder, OwnCode
from .common.tasks.problem import Problem, load_problem
from .common.tasks.scoring import Metric
from .common.tasks.task import Evaluate, Fit, TrainingStep
from .common.updates.weights import load_weights
from .guest import Host, as_guest, complete, say
from .lab.reports.personal import weights_of_client
from .lab.simulation.virtual_clients import patient
from .lab.simulation.workers import open_own_pool
from .lab.studies.baseline import simulate_or_centralise
from .server.coordination import absentees
from .server.coordination.events import Event
from .server.monitoring import status
from .server.monitoring.dashboard import shown
from .server.run import Run
from .server.setup import open_run
from .server.storage.checkpoint import load_checkpoint
from .server.transport import listener


@dataclass(frozen=True)
class Result:
    """What a run has left, on its server or at one of its sites."""

    model: nn.Module = field(repr=False)
    """A copy of the model with the last global weights, on the CPU and in evaluation mode."""
    history: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.csv, from round 0; at a site, its own scores, with the last round's last.
    `pandas.DataFrame(history)` makes a table of it."""
    folder: Path | None
    """The run folder; at a site, its `out`."""
    never_counted: dict[str, str] = field(default_factory=dict)
    """The sites of which nothing is in the model, each with the cause."""
    sites: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """With `compare_alone`, the rows of sites.csv; at a site, its own."""

    def model_of(self, client: int) -> nn.Module:
        """After `simulate` with personal models: a copy of `model`, as this client has it."""
        if not (self.folder and (checkpoint := load_checkpoint(self.folder))):
            raise InputError("At a site, `model` is the site's own already.")
        model = copy.deepcopy(self.model)
        load_weights(model, weights_of_client(self.folder, checkpoint, client))
        return model


def simulate(
    model: Model | None = None,
    train: Any = None,
    test: Any = None,
    *,
    loss: Loss | None = None,
    optimizer: OptimizerBuilder | str | None = None,
    metrics: Mapping[str, Metric] | None = None,
    strategy: FedAvg | str | None = None,
    collate: Collate | None = None,
    training_step: TrainingStep | None = None,
    fit: Fit | None = None,
    evaluate: Evaluate | None = None,
    on_round: OnRound | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Result:
    """Train with virtual clients on this machine, as `fedloom simulate` does.

    Args:
        model: A module, which is copied and left as it is; a function that builds one; or a name
            as `--model` takes it.
        train: One data set or DataLoader to split, or a list or a dict with one for each client.
            Without it, the setting `dataset` holds.
        test: What the server scores the global model on. Without it, clients use a holdout.
        loss: From outputs and targets to a batch's mean loss. The default is the model's own
            `loss`, or else cross-entropy.
        optimizer: sgd, adam or adamw; or from parameters to an optimiser, called in each round.
        metrics: By name, functions from a whole set's outputs and targets to a number.
        strategy: A built-in one's name, or an instance of your subclass of `FedAvg`.
        collate: From a list of items to a batch.
        training_step: From the model and a batch to its loss, or to a dict with "loss".
        fit: `fit(model, data, local)` does all of a client's training in a round, in place.
        evaluate: From the model and a data set to a dict of scores.
        on_round: Hears each row of metrics, and stops the run by returning True.
        verbose: Whether to print a line for each round.
        settings: Any setting of the command, such as `rounds=10`. A run resumes only if `out`
            names its folder.
    """
    with as_guest():
        code = OwnCode.of(
            model,
            strategy,
            loss=loss,
            optimizer=optimizer,
            metrics=metrics,
            collate=collate,
            training_step=training_step,
            fit=fit,
            evaluate=evaluate,
            on_round=on_round,
        ).with_data(train, test)
        settings |= {"model": model, "strategy": strategy}
        settings |= {"optimizer": optimizer} if isinstance(optimizer, str) else {}
        values, code = describe(SIMULATION, settings, code, deals=True)
        experiment, machine, host = Experiment.pick(values), Machine.pick(values), Host()
        problem, limits = _problem(values, code, host), patient(Checks.pick(values))
        with (
            in_folder(values) as values,
            open_own_pool(Workers.pick(values), experiment, machine, code) as (pool, setup),
            open_run(
                experiment, problem, limits, machine, Output.pick(values), code.strategy(experiment)
            ) as run,
            _narrated(run, verbose),
        ):
            complete(simulate_or_centralise(run, pool, setup), host)
        return _result(run)


def serve(
    model: Model | None = None,
    test: Any = None,
    *,
    loss: Loss | None = None,
    metrics: Mapping[str, Metric] | None = None,
    strategy: FedAvg | str | None = None,
    collate: Collate | None = None,
    training_step: TrainingStep | None = None,
    fit: Fit | None = None,
    evaluate: Evaluate | None = None,
    on_round: OnRound | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Result:
    """Be the server until the run is finished, as `fedloom server` is.

    The arguments are those of `simulate`. Clients bring their own data, unless `dataset` is set.
    The server never calls `fit`, and only checks that the strategy allows it.
    """
    with as_guest():
        code = OwnCode.of(
            model,
            strategy,
            loss=loss,
            metrics=metrics,
            collate=collate,
            training_step=training_step,
            fit=fit,
            evaluate=evaluate,
            on_round=on_round,
        ).with_data(None, test)
        settings |= {"model": model, "strategy": strategy}
        values, code = describe(SERVER, settings, code, deals=False)
        experiment, machine, host = Experiment.pick(values), Machine.pick(values), Host()
        listen, access = Listen.pick(values), Access.pick(values)
        listener.check_address(listen)
        problem, limits = _problem(values, code, host), Limits.pick(values)

        def announce(door: listener.Door) -> None:
            if verbose and not door.invites:
                say(listener.NAMED_ONLY)
            if verbose and not access.invite_file:
                for invite in door.invites:
                    say(f'A client joins with fedloom.join("{invite.spell()}", model, data)')

        with (
            in_folder(values) as values,
            open_run(
                experiment, problem, limits, machine, Output.pick(values), code.strategy(experiment)
            ) as run,
            _narrated(run, verbose),
        ):
            work = listener.serve(run, listen, access, announce, listen.linger)
            complete(shown(run, Board.pick(values), work), host)
        return _result(run)


def join(
    server: str | None = None,
    model: Model | None = None,
    data: Any = None,
    test: Any = None,
    *,
    out: str | Path | None = None,
    loss: Loss | None = None,
    optimizer: OptimizerBuilder | None = None,
    metrics: Mapping[str, Metric] | None = None,
    strategy: FedAvg | str | None = None,
    collate: Collate | None = None,
    training_step: TrainingStep | None = None,
    fit: Fit | None = None,
    evaluate: Evaluate | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Result | None:
    """Be a client until the run is finished, as `fedloom client` is.

    `server` is HOST:PORT or an invite, and `data` is what this client trains on. It scores the
    final model on `test`, for itself alone, and keeps both in the folder `out`. The other arguments
    are those of `simulate`. Give a strategy only if the server has one of its own.

    Returns None only if no global model has ever reached it.
    """
    with as_guest():
        code = OwnCode.of(
            model,
            strategy,
            loss=loss,
            optimizer=optimizer,
            metrics=metrics,
            collate=collate,
            training_step=training_step,
            fit=fit,
            evaluate=evaluate,
        )
        named = {"invite": server, "model": model if isinstance(model, str) else None}
        named |= {"strategy": strategy} if isinstance(strategy, str) else {}
        code = code.with_data(data, test, "data")
        values = check_settings(CLIENT, named | settings, code)
        own, stay = Belongings.pick(values), Stay.pick(values)
        folder = None if out is None else user_path(out)
        wishes = Wishes(True, folder, code.is_untimed or is_untimed(own), Protection.pick(values))
        key = None
        with suppress(Exception):  # The trial says what is wrong with the data.
            key = content_key(whole(code.train, Experiment.pick({}))) if code.train else None
        loader, home = loader_for(own, wishes.terms, code), Home(stay.state_dir, own, key)
        tell = say if verbose else lambda _: None
        worker, refused = Worker(Machine.pick(values), loader, home, tell, wishes=wishes), {}
        try:
            complete(joining.join(Target.pick(values), Access.pick(values), stay, worker))
        except NeverCounted as error:
            worker.warn(str(error))
            refused = {stay.name or "this client": str(error)}
        finally:
            worker.close()
    for text in worker.warnings if not verbose else ():
        warnings.warn(text, stacklevel=2)
    kept = worker.outcome
    return Result(kept.model.cpu(), kept.history, folder, refused, kept.sites) if kept else None


def _problem(values: Mapping[str, Any], code: OwnCode, host: Host) -> Problem:
    saved = load_checkpoint(values["out"]) if code.train and "out" in values else None
    settings, known = (
        (Experiment.pick(values), Machine.pick(values)),
        saved and saved.partition_hash,
    )
    code = replace(code, on_round=code.on_round and partial(host.call, code.on_round))
    return load_problem(*settings, code=code, known_split=known or "")


@contextmanager
def _narrated(run: Run, verbose: bool) -> Iterator[None]:
    """Even without `verbose`, what makes a result less than it seems is not passed over."""
    doubts: list[str] = []

    def hear(event: Event) -> None:
        if verbose and event.kind != "error":
            for line in event.text, *event.facts.get("traceback", "").splitlines():
                say(line)
        elif event.facts.get("about") in ("scores", "schema") or event.kind == "raised":
            doubts.append(event.text.removeprefix("Warning: "))
        elif absent := event.facts.get("never_counted"):
            doubts.append(absentees.describe(absent))

    if verbose:
        for line in *run.problem.findings, status.introduction(run):
            say(line)
        say(f"Run folder: {run.record.folder.path}")
    run.events.listeners.append(hear)
    yield
    for text in doubts:
        warnings.warn(text, stacklevel=4)


def _result(run: Run) -> Result:
    folder, state = run.record.folder.path, run.checkpoint.state
    if run.record.output.report:
        from .lab.reports.report import write_report

        try:
            write_report([folder], folder)
        except FedloomError as error:  # A picture is not worth losing the result for.
            say(str(error))
    load_weights(model := run.evaluator.model, state.weights)
    absent = run.absentees.after(state.round)
    rows, sites = list(run.checkpoint.metrics), run.checkpoint.sites
    return Result(model.cpu().eval(), rows, folder, absent, sites)
