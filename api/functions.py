"""`simulate`, `serve` and `join`: the commands as Python functions, for scripts and notebooks."""

import asyncio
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
from .calling_thread import CallingThread, Terminated, preserve_global_state, stop_on_sigterm
from .client.runner import ClientOptions, ClientRunner, has_untimed_task, make_loader
from .client.state import StateDir
from .client.transport import join as joining
from .common.comparison import merge_rows
from .common.data.source import as_test_shard, content_key
from .common.data.user_data import Collate
from .common.errors import InputError, NeverCountedError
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
from .lab.run_report import report_failure, report_interruption, write_run_report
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
    """The trained model and the metrics of a run, as returned by `simulate`, `serve` and `join`.

    A result from `join` holds that client's own scores, and not the server's.
    """

    model: nn.Module = field(repr=False)
    """A copy of your model with the final weights, on the CPU and in evaluation mode."""
    history: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.csv as dicts, starting with round 0, which is before training. From
    `join`, it holds the client's own scores, ending with those of the last round.
    `pandas.DataFrame(result.history)` turns it into a table."""
    folder: Path | None
    """The run folder. From `join`, it is the folder that was given as `out`, if any."""
    never_counted: dict[str, str] = field(default_factory=dict)
    """The names of the clients that contributed nothing to the model, each with the reason."""
    sites: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The rows of sites.csv, which compares the sites' scores. It is empty unless `compare_alone`
    or `leave_site_out` is set. From `join`, it covers only that client."""
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict, repr=False)
    """The rows of the other result files, such as coefficients.csv, by the name of the file."""

    def model_of(self, client: int) -> nn.Module:
        """Return one client's personal model, after a simulation that trained personal models.

        Args:
            client: The client's number, counted from 0.

        Returns:
            A copy of `model` with that client's own weights.

        Raises:
            InputError: There is no such client, it has no personal model, or its state is not in
                the run folder.
        """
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
    """Train a model with simulated clients on this machine, as `fedloom simulate` does.

    Args:
        model: An `nn.Module`, a function that builds one, or a name such as `"resnet18"`. A module
            is copied, so yours is left unchanged. By default a built-in model is used.
        train: The training data. One `Dataset` or `DataLoader` is split among the clients. A list
            or a dict of them gives one to each client. Without it, the setting `dataset` names the
            data.
        test: The data on which the server evaluates the global model. If there is no test set,
            each client keeps part of its data out of training and evaluates the model on that.
        loss: A function `loss(outputs, targets)` that returns the mean loss of a batch. The
            default is the loss that the model itself returns, or else cross-entropy.
        optimizer: `"sgd"`, `"adam"`, `"adamw"`, or a function `optimizer(parameters)` that builds
            one. Each client calls the function in every round. Such an optimizer keeps its own
            learning rate, which `lr_decay` scales, and cannot be used with scaffold or fednova.
        metrics: Further metrics by name. Each is a function `metric(outputs, targets)` that gets
            the tensors of a whole data set and returns a number. A classifier's accuracy is always
            reported.
        strategy: The name of a built-in strategy, such as `"fedprox"`, or an instance of your own
            subclass of `FedAvg`.
        collate: A function that makes a batch from a list of items, like `collate_fn` of a
            `DataLoader`.
        training_step: A function `training_step(model, batch)` that returns the loss, or a dict
            with the key `"loss"`. It replaces the forward pass and `loss`.
        fit: A function `fit(model, data, local)` that does all of a client's training in a round,
            and changes the model in place. `local` is a `LocalRound`. It may return a dict of
            numbers to log.
        evaluate: A function `evaluate(model, data)` that returns a dict of scores. It replaces the
            built-in evaluation and `metrics`.
        on_round: A function `on_round(row)` that is called with each round's metrics as a dict.
            If it returns `True`, the run stops.
        verbose: Whether to print the progress. If `False`, problems that affect the result, such
            as a client that never contributed, are issued as Python warnings.
        **settings: Any setting of `fedloom simulate`, such as `rounds=10`. Each call starts a new
            run, unless `out` names the folder of a run to resume.

    Returns:
        The trained model, the metrics of each round, and the run folder.

    Raises:
        InputError: An argument, a setting or the data is wrong.
        FedloomError: The run cannot continue, for example because too few clients can train.

    Example:
        ```python
        import fedloom

        result = fedloom.simulate(dataset="digits", clients=5, rounds=3)
        print(result.history[-1]["test_accuracy"])
        ```
    """
    with stop_on_sigterm(), preserve_global_state():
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
            _write_report_at_end(run),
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
    """Run a server until its run is finished, as `fedloom server` does.

    Clients connect with `join`, and bring their own data unless the setting `dataset` names it.
    The server never sends code, so give each client the same model and functions. `simulate`
    describes the functions in full.

    Args:
        model: An `nn.Module`, a function that builds one, or the name of a built-in model.
        test: The data on which the server evaluates the global model. If there is no test set,
            each client keeps part of its data out of training and evaluates the model on that.
        loss: A function `loss(outputs, targets)` that returns the mean loss of a batch.
        metrics: Further metrics by name, each a function `metric(outputs, targets)`.
        strategy: The name of a built-in strategy, or an instance of your subclass of `FedAvg`.
        collate: A function that makes a batch from a list of items.
        training_step: A function `training_step(model, batch)` that returns the loss. The server
            uses it to evaluate the model.
        fit: The clients' training function. The server never calls it, and only checks that the
            other settings allow it.
        evaluate: A function `evaluate(model, data)` that returns a dict of scores.
        on_round: A function `on_round(row)` that is called with each round's metrics. If it
            returns `True`, the run stops.
        verbose: Whether to print the progress, and the invite with which clients join.
        **settings: Any setting of `fedloom server`, such as `clients=3`. Give `host="0.0.0.0"` to
            admit clients on other machines. A run resumes only if `out` names its folder.

    Returns:
        The trained model, the metrics of each round, and the run folder.

    Raises:
        InputError: An argument or a setting is wrong, or the port is in use.
        FedloomError: The run cannot continue, for example because too few clients have joined.

    Example:
        ```python
        result = fedloom.serve(model, test_set, host="0.0.0.0", clients=3, rounds=10)
        ```
    """
    with stop_on_sigterm(), preserve_global_state():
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
            _report_early_end(run),
            _report_events(run, prepared.data.notes, verbose),
        ):

            async def serve_and_report() -> None:
                await listener.serve(run, listen, access, announce, listen.linger)
                # The dashboard is still up, so that its last state names the report.
                await asyncio.to_thread(_write_final_report, run)

            dashboard = DashboardSettings.from_values(values)
            thread.run(with_dashboard(run, dashboard, serve_and_report()))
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
    """Train as a client until the server's run is finished, as `fedloom client` does.

    The server chooses the training settings. `simulate` describes the functions in full.

    Args:
        server: The invite that the server printed, or its `HOST:PORT`. The default is a server on
            this machine.
        model: An `nn.Module` or a function that builds one, with the same architecture as the
            server's. Leave it out if the server uses a built-in model.
        data: This client's training data, such as a `Dataset` or a `DataLoader`.
        test: This client's own test set. The final model is evaluated on it, and the scores are
            not sent to the server.
        out: A folder in which to save the final model, this client's scores and its privacy
            statement.
        loss: A function `loss(outputs, targets)` that returns the mean loss of a batch.
        optimizer: A function `optimizer(parameters)` that builds the optimizer of each round.
        metrics: Further metrics by name, each a function `metric(outputs, targets)`.
        strategy: An instance of the server's own subclass of `FedAvg`. Leave it out if the server
            uses a built-in strategy.
        collate: A function that makes a batch from a list of items.
        training_step: A function `training_step(model, batch)` that returns the loss.
        fit: A function `fit(model, data, local)` that does all of the training in a round.
        evaluate: A function `evaluate(model, data)` that returns a dict of scores.
        verbose: Whether to print the progress. If `False`, warnings are issued as Python warnings.
        **settings: Any setting of `fedloom client`, such as `name="north"`.

    Returns:
        The final model and this client's own scores, or `None` if it never received a model.

    Raises:
        InputError: An argument or a setting is wrong, or the data or model does not suit the run.
        FedloomError: The client cannot continue, for example because the server is unreachable.

    Example:
        ```python
        result = fedloom.join(INVITE, model, train_set, name="north", out="results")
        ```
    """
    with stop_on_sigterm(), preserve_global_state():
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
        for line in *notes, *status.introduction(run):
            _log(line)
        _log(f"Run folder: {run.folder.path}")
    run.events.listeners.append(on_event)
    yield
    for text in important:
        warnings.warn(text, stacklevel=4)


@contextmanager
def _write_report_at_end(run: Run) -> Iterator[None]:
    """Write the run's report however the block ends, if the settings ask for one."""
    with _report_early_end(run):
        yield
    _write_final_report(run)


@contextmanager
def _report_early_end(run: Run) -> Iterator[None]:
    """Write the run's report if the block fails or is interrupted."""
    try:
        yield
    except Exception as error:
        report_failure(run, error, _log)
        raise
    except KeyboardInterrupt:
        report_interruption(run, "Ctrl-C", _log)
        raise
    except SystemExit as error:
        report_interruption(run, "SIGTERM" if isinstance(error, Terminated) else "sys.exit", _log)
        raise


def _write_final_report(run: Run) -> None:
    run.folder.stop_writing()
    write_run_report(run, _log)


def _result(run: Run) -> Result:
    """Return the result of a finished run."""
    folder = run.folder.path
    state = run.checkpoint.state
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
