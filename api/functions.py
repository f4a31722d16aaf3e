"""`simulate`, `serve` and `join`: the commands, for scripts and notebooks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from .arguments import Model, check_settings, describe, join_shards, own_code
from .client.home import Home
from .client.transport import join as joining
from .client.transport.worker import Worker, loader_for
from .common.data.pairs import PairSource
from .common.data.source import whole
from .common.errors import FedloomError, InputError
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
from .common.tasks.origin import content_key
from .common.tasks.own_code import Loss, Metric, OptimizerBuilder
from .common.tasks.problem import load_problem
from .common.updates.weights import load_weights
from .guest import as_guest, complete, say
from .lab.simulation.virtual_clients import patient
from .lab.simulation.workers import open_own_pool
from .lab.studies.baseline import simulate_or_centralise
from .server.monitoring import status
from .server.monitoring.dashboard import shown
from .server.run import Run
from .server.setup import open_run
from .server.transport import listener


@dataclass(frozen=True)
class Result:
    """What a run has left."""

    model: nn.Module = field(repr=False)
    """A copy of the model with the last global weights, on the CPU and in evaluation mode."""
    history: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.csv, from round 0. `pandas.DataFrame(history)` makes a table of it."""
    folder: Path
    """The run folder."""


def simulate(
    model: Model | None = None,
    train: Dataset[Any] | Sequence[Dataset[Any]] | None = None,
    test: Dataset[Any] | None = None,
    *,
    loss: Loss | None = None,
    optimizer: OptimizerBuilder | None = None,
    metrics: Mapping[str, Metric] | None = None,
    strategy: FedAvg | str | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Result:
    """Train with virtual clients on this machine, as `fedloom simulate` does.

    Args:
        model: A module, which is copied and left as it is; a function that builds one; or a name
            as `--model` takes it.
        train: One data set of (input, target) pairs to split, or a list with one for each client.
            Without it, the setting `dataset` holds.
        test: What the server scores the global model on. Without it, clients use a holdout.
        loss: From outputs and targets to a batch's mean loss. The default is cross-entropy.
        optimizer: From parameters to an optimiser, called anew in each round. The default is SGD.
        metrics: By name, functions from a whole set's outputs and targets to a number.
        strategy: A built-in one's name, or an instance of your subclass of `FedAvg`.
        verbose: Whether to print a line for each round.
        settings: Any setting of the command, such as `rounds=10`. A run resumes only if `out`
            names its folder.
    """
    source, split = join_shards(train)
    if split and settings.setdefault("clients", len(split.counts.T)) != len(split.counts.T):
        raise InputError(f"clients is {settings['clients']}, but train has {len(split.counts.T)}.")
    with as_guest():
        code = own_code(model, loss, optimizer, metrics, strategy, source, test)
        values = describe(SIMULATION, settings, model, strategy, code, private=source is not None)
        experiment, machine = Experiment.pick(values), Machine.pick(values)
        problem = load_problem(experiment, machine, code=code, split=split)
        limits, output = patient(Checks.pick(values)), Output.pick(values)
        with (
            open_own_pool(Workers.pick(values), experiment, machine, code) as (pool, setup),
            open_run(
                experiment, problem, limits, machine, output, code.strategy(experiment)
            ) as run,
        ):
            _narrate(run, verbose)
            complete(simulate_or_centralise(run, pool, setup))
        return _result(run)


def serve(
    model: Model | None = None,
    test: Dataset[Any] | None = None,
    *,
    loss: Loss | None = None,
    metrics: Mapping[str, Metric] | None = None,
    strategy: FedAvg | str | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Result:
    """Be the server until the run is finished, as `fedloom server` is.

    The arguments are those of `simulate`. Clients bring their own data, unless `dataset` is set.
    """
    with as_guest():
        code = own_code(model, loss, None, metrics, strategy, None, test)
        private = "dataset" not in settings
        values = describe(SERVER, settings, model, strategy, code, private=private)
        experiment, machine = Experiment.pick(values), Machine.pick(values)
        listen, access = Listen.pick(values), Access.pick(values)
        listener.check_address(listen)
        problem = load_problem(experiment, machine, code=code)
        limits, output = Limits.pick(values), Output.pick(values)

        def announce(door: listener.Door) -> None:
            if verbose and not access.invite_file:
                for invite in door.invites:
                    say(f'A client joins with fedloom.join("{invite.spell()}", model, data)')

        with open_run(
            experiment, problem, limits, machine, output, code.strategy(experiment)
        ) as run:
            _narrate(run, verbose)
            work = listener.serve(run, listen, access, announce, listen.linger)
            complete(shown(run, Board.pick(values), work))
        return _result(run)


def join(
    server: str | None = None,
    model: Model | None = None,
    data: Dataset[Any] | None = None,
    *,
    loss: Loss | None = None,
    optimizer: OptimizerBuilder | None = None,
    metrics: Mapping[str, Metric] | None = None,
    strategy: FedAvg | None = None,
    verbose: bool = True,
    **settings: Any,
) -> None:
    """Be a client until the run is finished, as `fedloom client` is.

    `server` is HOST:PORT or an invite, and `data` is this client's (input, target) pairs. The other
    arguments are those of `simulate`. Give a strategy only if the server has one of its own.
    """
    named = {"invite": server, "model": model if isinstance(model, str) else None}
    values = check_settings(CLIENT, named | settings)
    with as_guest():
        source = None if data is None else PairSource(data, "data")
        code = own_code(model, loss, optimizer, metrics, strategy, source, None)
        own, stay = Belongings.pick(values), Stay.pick(values)
        key = content_key(whole(source, Experiment.pick({}))) if source else None
        loader, home = (
            loader_for(own, Protection.pick(values), code),
            Home(stay.state_dir, own, key),
        )
        worker = Worker(Machine.pick(values), loader, home, say if verbose else lambda _: None)
        try:
            complete(joining.join(Target.pick(values), Access.pick(values), stay, worker))
        finally:
            worker.close()


def _narrate(run: Run, verbose: bool) -> None:
    if verbose:
        for line in run.problem.findings:
            say(line)
        say(status.introduction(run))
        say(f"Run folder: {run.record.folder.path}")
        run.events.listeners.append(lambda e: say(e.text) if e.kind != "error" else None)


def _result(run: Run) -> Result:
    if run.record.output.report:
        from .lab.reports.report import write_report

        try:
            write_report([run.record.folder.path], run.record.folder.path)
        except FedloomError as error:  # A picture is not worth losing the result for.
            say(str(error))
    load_weights(model := run.evaluator.model, run.checkpoint.state.weights)
    return Result(model.cpu().eval(), list(run.checkpoint.metrics), run.record.folder.path)
