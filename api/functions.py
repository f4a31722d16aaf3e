"""`simulate`, `serve` and `join`: the commands as Python functions, for scripts and notebooks."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from .arguments import Model, client_settings, output_folder, run_settings
from .calling_thread import CallingThread, preserve_global_state
from .client.runner import ClientOptions, ClientRunner, has_untimed_task, make_loader
from .client.state import StateDir
from .client.transport import join as joining
from .common.comparison import merge_rows
from .common.data.source import as_test_shard, content_key
from .common.data.user_data import Collate
from .common.errors import FedloomError, InputError, NeverCountedError
from .common.events import Event
from .common.files import user_path
from .common.settings import (
    CLIENT_GROUPS,
    SERVER_GROUPS,
    SIMULATION_GROUPS,
    AccessSettings,
    ClientFiles,
    ConnectionSettings,
    DashboardSettings,
    Experiment,
    ListenSettings,
    MachineSettings,
    PrivacyTerms,
    ServerAddressSettings,
    ServerLimits,
    UpdateLimits,
    WorkerSettings,
)
from .common.strategies.fedavg import FedAvg
from .common.tasks.loss import Loss
from .common.tasks.metrics import Metric
from .common.tasks.optimizers import OptimizerBuilder
from .common.tasks.user_code import Evaluate, Fit, OnRound, TrainingStep, UserCode
from .common.text import replace_controls
from .common.updates.weights import load_weights
from .lab.inference.load import personal_weights
from .lab.run_setup import PreparedRun, prepare_run, schema_to_resume
from .lab.simulation.virtual_clients import simulation_limits
from .lab.simulation.workers import open_pool_for_code
from .lab.studies.baseline import run_simulation
from .server.coordination.participation_record import describe_never_counted
from .server.monitoring import status
from .server.monitoring.dashboard import with_dashboard
from .server.run import Run
from .server.storage.checkpoint import load_checkpoint
from .server.transport import listener

WARNING_SUBJECTS = ("scores", "schema", "description")


@dataclass(frozen=True)
class Result:
    """The model and the metrics that a run has produced, on its server or at one of its sites."""

    model: nn.Module = field(repr=False)
    """A copy of the model with the last global weights, on the CPU and in evaluation mode."""
    history: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.csv, from round 0. At a site, the site's own scores, ending with those of
    the last round. `pandas.DataFrame(history)` makes a table of it."""
    folder: Path | None
    """The run folder. At a site, the folder that was given as `out`."""
    never_counted: dict[str, str] = field(default_factory=dict)
    """The sites that contributed nothing to the model, each with the reason."""
    sites: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """With `compare_alone` or `leave_site_out`, the rows of sites.csv. At a site, only its own."""
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict, repr=False)
    """The rows of coefficients.csv, description.csv and the like, by the name of the file."""

    def model_of(self, client: int) -> nn.Module:
        """Return one client's personalized model after `simulate`, as a copy of `model`."""
        if not (self.folder and (checkpoint := load_checkpoint(self.folder))):
            raise InputError("At a site, `model` is the site's own already.")
        model = copy.deepcopy(self.model)
        load_weights(model, personal_weights(self.folder, checkpoint, client))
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
        model: A module, which is copied and left unchanged; a function that builds one; or a name
            that `--model` takes.
        train: One Dataset or DataLoader to partition, or a list or a dict with one for each
            client. Without it, the setting `dataset` names the data.
        test: The data on which the server scores the global model. Without it, each client scores
            the model on a holdout of its own data.
        loss: A function from outputs and targets to a batch's mean loss. The default is the loss
            that the model itself returns, or else cross-entropy.
        optimizer: "sgd", "adam" or "adamw", or a function from the parameters to an optimizer,
            which each client calls in each round.
        metrics: Functions from a whole data set's outputs and targets to a number, by name.
        strategy: The name of a built-in strategy, or an instance of your subclass of `FedAvg`.
        collate: A function from a list of items to a batch, like a DataLoader's `collate_fn`.
        training_step: A function from the model and a batch to the loss, or to a dict with "loss".
        fit: A function `fit(model, data, local)` that does all of a client's training in a round,
            changing the model in place.
        evaluate: A function from the model and a data set to a dict of scores.
        on_round: A function that receives each round's metrics. Returning True stops the run.
        verbose: Whether to print a line for each round.
        settings: Any setting of the command, such as `rounds=10`. A run resumes only if `out`
            names its folder.
    """
    with preserve_global_state():
        code = UserCode.from_arguments(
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
        if isinstance(optimizer, str):
            settings["optimizer"] = optimizer
        values, code = run_settings(SIMULATION_GROUPS, settings, code, has_all_data=True)
        thread = CallingThread()
        prepared = _prepare(values, code, thread)
        workers = WorkerSettings.from_values(values)
        with (
            output_folder(values) as output,
            open_pool_for_code(
                workers,
                Experiment.from_values(values),
                prepared.machine,
                code,
                schema_to_resume(values),
            ) as opened,
            prepared.open(output, simulation_limits(UpdateLimits.from_values(values))) as run,
            _report_events(run, prepared.data.notes, verbose),
        ):
            pool, setup = opened
            thread.run(run_simulation(run, pool, setup, workers.engine))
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
    """Run the server until the run is finished, as `fedloom server` does.

    The arguments are those of `simulate`. Clients bring their own data, unless `dataset` is set.
    The server never calls `fit`, and only checks that the strategy allows it.
    """
    with preserve_global_state():
        code = UserCode.from_arguments(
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
        values, code = run_settings(SERVER_GROUPS, settings, code, has_all_data=False)
        listen = ListenSettings.from_values(values)
        access = AccessSettings.from_values(values)
        listener.check_address(listen)
        thread = CallingThread()
        prepared = _prepare(values, code, thread)

        def announce(endpoints: listener.Endpoints) -> None:
            if verbose and not endpoints.invites:
                _log(listener.NAMED_ONLY)
            if verbose and not access.invite_file:
                for invite in endpoints.invites:
                    _log(f'A client joins with fedloom.join("{invite.to_text()}", model, data)')

        with (
            output_folder(values) as output,
            prepared.open(output, ServerLimits.from_values(values)) as run,
            _report_events(run, prepared.data.notes, verbose),
        ):
            serving = listener.serve(run, listen, access, announce, listen.linger)
            thread.run(with_dashboard(run, DashboardSettings.from_values(values), serving))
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
    """Train as a client until the run is finished, as `fedloom client` does.

    `server` is HOST:PORT or an invite, and `data` is what this client trains on. The client scores
    the final model on `test` without sending the scores, and saves the model and the scores in the
    folder `out`. The other arguments are those of `simulate`. Give a strategy only if the server
    has a custom one.

    Returns None only if no global model has ever reached this client.
    """
    with preserve_global_state():
        code = UserCode.from_arguments(
            model,
            strategy,
            loss=loss,
            optimizer=optimizer,
            metrics=metrics,
            collate=collate,
            training_step=training_step,
            fit=fit,
            evaluate=evaluate,
        ).with_data(data, test, train_name="data")
        named = {"invite": server, "model": model if isinstance(model, str) else None}
        if isinstance(strategy, str):
            named["strategy"] = strategy
        values = client_settings(CLIENT_GROUPS, named | settings, code)
        connection = ConnectionSettings.from_values(values)
        folder = None if out is None else user_path(out)
        worker = _client_worker(values, code, folder, verbose)
        never_counted = {}
        try:
            joined = joining.join(
                ServerAddressSettings.from_values(values),
                AccessSettings.from_values(values),
                connection,
                worker,
            )
            CallingThread().run(joined)
        except NeverCountedError as error:
            worker.warn(str(error))
            never_counted = {connection.name or "this client": str(error)}
        finally:
            worker.close()
    if not verbose:
        for text in worker.warnings:
            warnings.warn(text, stacklevel=2)
    outcome = worker.results
    if not outcome:
        return None
    model = outcome.model.cpu()
    return Result(model, outcome.history, folder, never_counted, outcome.sites, outcome.tables)


def _client_worker(
    values: Mapping[str, Any], code: UserCode, out: Path | None, verbose: bool
) -> ClientRunner:
    """Build the object that loads a client's data and trains on it, for `join`."""
    files = ClientFiles.from_values(values)
    terms = PrivacyTerms.from_values(values)
    untimed = code.is_untimed or has_untimed_task(files)
    options = ClientOptions(True, out, untimed, terms, inputs=(files.local_data,))
    data_key = None
    if code.train:
        with suppress(Exception):  # The preflight check reports what is wrong with the data.
            data_key = content_key(as_test_shard(code.train, Experiment.from_values({})))
    state_dir = StateDir(ConnectionSettings.from_values(values).state_dir, files, data_key)
    log = _log if verbose else lambda _: None
    return ClientRunner(
        MachineSettings.from_values(values),
        make_loader(files, terms, code),
        state_dir,
        log,
        options=options,
    )


def _prepare(values: Mapping[str, Any], code: UserCode, thread: CallingThread) -> PreparedRun:
    """Prepare a run from its settings and the user's code.

    The run will have a thread of its own. The user's `on_round` callback is wrapped, so that it is
    still executed on the thread that called fedloom.
    """
    if code.on_round:
        code = replace(code, on_round=partial(thread.call, code.on_round))
    return prepare_run(values, code)


@contextmanager
def _report_events(run: Run, notes: Sequence[str], verbose: bool) -> Iterator[None]:
    """Print the run's events if `verbose`. Otherwise, issue the important ones as warnings.

    An event is important if it makes the result less reliable than it seems, as when none of a
    site's updates went into the model.
    """
    important: list[str] = []

    def on_event(event: Event) -> None:
        if verbose and event.text and event.kind != "error":
            for line in event.text, *event.details:
                _log(line)
        elif event.fields.get("about") in WARNING_SUBJECTS or event.kind == "raised":
            important.append(event.text.removeprefix("Warning: "))
        elif absent := event.fields.get("never_counted"):
            important.append(describe_never_counted(absent))

    if verbose:
        for line in *notes, status.introduction(run):
            _log(line)
        _log(f"Run folder: {run.folder.path}")
    run.events.listeners.append(on_event)
    yield
    for text in important:
        warnings.warn(text, stacklevel=4)


def _result(run: Run) -> Result:
    """Write the report if the settings ask for one, and return the finished run's result."""
    folder = run.folder.path
    state = run.checkpoint.state
    if run.folder.output.report:
        from .lab.reports.report import write_report

        try:
            write_report([folder], folder)
        except FedloomError as error:  # A failed report is not worth losing the result for.
            _log(str(error))
    model = run.context.evaluator.model
    load_weights(model, state.weights)
    return Result(
        model=model.cpu().eval(),
        history=list(run.checkpoint.metrics),
        folder=folder,
        never_counted=run.participation_record.never_counted(state.round),
        sites=merge_rows(run.checkpoint.sites, run.checkpoint.unseen_sites),
        tables=run.checkpoint.tables,
    )


def _log(text: str) -> None:
    """Print a line at once, with any control characters made harmless."""
    print(replace_controls(text), flush=True)
