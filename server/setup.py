"""Building a run from its settings: its stages, client sampling, aggregator and privacy."""

import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

from torch import nn

from ..common.data.catalog import OnProgress
from ..common.data.holdout import refuse_position_under_record_dp
from ..common.deciding_metric import check_metric
from ..common.device import choose_device, worker_thread
from ..common.events import EventBus
from ..common.find_class import find_part
from ..common.fingerprints.parts import FingerprintPart
from ..common.job import Job
from ..common.models.initial_weights import load_initial_weights
from ..common.output_folder import has_private_results
from ..common.pretrained.lookup import refuse_wrong_inputs
from ..common.pretrained.specs import PRETRAINED_FILE, FineTuningSpec
from ..common.privacy.mechanisms import has_diagnostics, privacy_of
from ..common.settings import Experiment, MachineSettings, OutputSettings, ServerLimits
from ..common.settings.methods import COLLUDING_ATTACKS
from ..common.strategies.fedavg import FedAvg
from ..common.tables.schema import Schema
from ..common.tasks.data import LoadOptions, ServerData
from ..common.tasks.task import Task
from ..common.updates.checks import UpdateBounds
from ..common.updates.codecs import build_codec
from ..common.updates.layout import UpdateLayout
from ..common.updates.weights import (
    Weights,
    as_base,
    checksum,
    load_weights,
    share_parameters,
    weights_of,
)
from . import aggregation
from .aggregation.aggregator import Aggregator, RoundInfo
from .aggregation.collusion import CollusionAttack
from .aggregation.robust import MeanWithDistances, StrategyAggregator
from .aggregation.update_metrics import MetricsRecordingAggregator
from .coordination.client_manager import ClientManager
from .coordination.coordinator import Coordinator
from .coordination.participation_record import ParticipationRecord
from .coordination.sample_counts import SampleCounts
from .coordination.schedule import PowerOfChoice, Schedule, SelectionSchedule
from .evaluation.evaluator import Evaluator
from .evaluation.hints import TrainingHints
from .jobs.buffered import BufferedTrainingJob
from .jobs.client_errors import ClientErrors
from .jobs.compare_alone import CompareAloneJob
from .jobs.describe import DescribeJob
from .jobs.diagnostics import DiagnosticsJob
from .jobs.fit import FitJob
from .jobs.leave_site_out import LeaveSiteOutJob
from .jobs.round import RoundComponents
from .jobs.sums import AllSites
from .jobs.survival import SurvivalJob
from .jobs.training import RoundBudget, TrainingContext, TrainingJob
from .privacy.redaction import Redactor
from .privacy.setup import (
    apply_privacy,
    federation_for_summaries,
    federation_without_model,
    run_facts,
    run_statement,
)
from .run import PretrainedInfo, Run, RunPlan
from .startup_checks import check_before_training
from .storage.checkpoint import Checkpoint, has_run, load_checkpoint
from .storage.fingerprint import choose_folder, run_fingerprint
from .storage.run_folder import RunFolder

UPLOAD_BUDGET = 64 << 20  # Bytes of uploads in progress at once, but always at least two uploads.


@contextmanager
def open_run(
    task: Task,
    data: ServerData,
    limits: ServerLimits,
    machine: MachineSettings,
    output: OutputSettings,
    strategy: FedAvg | None = None,
    *,
    on_progress: OnProgress = lambda *_: None,
    keep_leases: bool = True,
) -> Iterator[Run]:
    """Create or resume the run in the folder that `output` names, and yield it.

    The folder is locked until the `with` block ends. With `keep_leases`, a restarted server
    reserves each client's shard until the client returns. Pass False if the clients exit together
    with the server.
    """
    experiment = task.experiment
    strategy = strategy or task.build_strategy()

    @lru_cache(maxsize=1)
    def prepare(path: Path) -> tuple[Task, ServerData, _InitialModel]:
        """Load the data and build the model that a run would use if it were stored in a folder."""
        known_task, known_data = given_task, given_data
        if given_task.needs_schema and (saved := load_checkpoint(path)) and "schema" in saved.notes:
            known_task = given_task.with_schema(Schema.parse(saved.notes["schema"]))
            known_data = known_task.load_server_data(LoadOptions(machine))
        _refuse_unprotected_rounds(experiment, path)
        if experiment.data.defaults_version == 1 and task.spec.pretrained and not has_run(path):
            refuse_wrong_inputs(task.spec.pretrained, str(experiment.model.pretrained))
        initial = _initial_model(known_task, known_data, strategy, limits, path)
        return known_task, known_data, initial

    given_task, given_data = task, data
    path, folder_note = output.out, ""
    if not path:
        path, folder_note = choose_folder(experiment, lambda each: prepare(each)[2].fingerprint)
    # A model that cannot be used is refused before the folder is created.
    task, data, initial = prepare(path)
    prepare.cache_clear()

    with ExitStack() as stack:
        redactor = Redactor(privacy_of(experiment))
        events = EventBus(redactor.event)
        worker = worker_thread(machine)

        def before_save(checkpoint: Checkpoint) -> Checkpoint:
            counts = {name: row.copy() for name, row in run.sample_counts.counts.items()}
            facts = run_facts(run.task, run.data)
            statement = run_statement(experiment, run.budget, run.sample_counts.samples, facts)
            notes = checkpoint.notes | run.task.spec.to_notes() | {"statement": statement}
            if run.context.components.layout.personal or strategy.overrides("personal"):
                notes["personal"] = True
            if run.data.has_writers and privacy_of(experiment).may_show("counts", "checkpoint"):
                notes["writers"] = list(run.data.site_names)
            if reported := run.sample_counts.reported:
                notes["reported"] = [[shard, *each] for shard, each in sorted(reported.items())]
            return redactor.checkpoint(replace(checkpoint, counts=counts, notes=notes))

        is_private = has_private_results(experiment)
        writer = worker_thread(machine)
        folder = RunFolder(path, output, events, writer, before_save, is_private=is_private)
        stack.callback(folder.close)
        stack.callback(worker.shutdown, cancel_futures=True)
        stack.callback(events.listeners.clear)
        checkpoint = _start(folder, task, data, initial)
        coordinator = Coordinator(
            experiment.data.clients,
            experiment.min_clients,
            limits,
            time.monotonic(),
            boot=secrets.token_hex(8),
            reserved=checkpoint.leases if keep_leases else None,
            begun=checkpoint.state.round > 0,
            has_private_data=data.clients_report_counts,
            step_noun=experiment.step_noun,
        )
        client_manager = ClientManager(coordinator, events, worker, redactor.wait)
        has_sites = (
            data.clients_report_counts or data.has_sites
        ) and not experiment.baseline.centralised
        planner = _Planner(
            experiment=experiment,
            strategy=strategy,
            limits=limits,
            machine=machine,
            on_progress=on_progress,
            client_manager=client_manager,
            folder=folder,
            redactor=redactor,
            participation_record=ParticipationRecord(
                experiment.data.clients, has_sites, folder.event_log.read(whole=True)
            ),
            client_errors=ClientErrors(experiment),
            stack=stack,
        )
        record = planner.participation_record
        events.listeners.append(record.on_event)
        coordinator.last_names |= {
            shard: name for shard in record.client_names if (name := record.client_name(shard))
        }
        run = Run(
            experiment=experiment,
            client_manager=client_manager,
            events=events,
            folder=folder,
            participation_record=planner.participation_record,
            client_errors=planner.client_errors,
            plan=planner.plan(task, data, initial),
            plan_with_schema=partial(planner.plan_with_schema, task),
            folder_note=folder_note,
        )
        del initial, checkpoint  # Otherwise their weights would stay in memory until the end.
        yield run


def _refuse_unprotected_rounds(experiment: Experiment, path: Path) -> None:
    """Refuse to train if the way that data is held out would break record-level DP.

    Differential privacy does not cover a holdout that is chosen by the records' positions in the
    data. A stored run with such a holdout may still be opened, but may not get more rounds.
    """
    if privacy_of(experiment).protects_records:
        saved = load_checkpoint(path)
        if not saved or experiment.schedule.rounds > saved.settings["rounds"]:
            refuse_position_under_record_dp(experiment)


@dataclass(frozen=True)
class _InitialModel:
    """The model that a new run starts from. It is empty until sites agree on a table's columns."""

    module: nn.Module | None
    layout: UpdateLayout
    weights: Weights
    fingerprint: Sequence[FingerprintPart] = ()  # Of the run that starts from this model.


def _initial_model(
    task: Task, data: ServerData, strategy: FedAvg, limits: ServerLimits, path: Path
) -> _InitialModel:
    experiment = task.experiment
    check_metric(experiment, task.metric_names)
    if task.needs_schema:
        return _InitialModel(None, UpdateLayout(), {})
    module = task.initial_model(experiment.schedule.seed)
    layout = UpdateLayout.of(module, experiment.strategy.personal)
    layout = layout.with_extras(strategy.extras(layout.parameter_count))
    privacy_of(experiment).check_model(module)
    check_before_training(
        experiment,
        strategy,
        layout,
        limits,
        task_parts=task.parts(task.code),
        has_test_set=data.test is not None,
        may_have_classes=bool(data.classes or data.clients_report_counts),
    )
    # A resumed run does not need the file, unless sites are still to train alone from it.
    init = experiment.files.init
    if init and (init.exists() or not has_run(path) or experiment.schedule.compare_alone):
        load_initial_weights(module, init)
    # A user's own code might write to a frozen tensor, so only a pretrained base is shared.
    weights = weights_of(module, shared=layout.frozen if task.tuning else ())
    return _InitialModel(module, layout, weights, run_fingerprint(task, data, weights))


def _start(folder: RunFolder, task: Task, data: ServerData, initial: _InitialModel) -> Checkpoint:
    """Return the checkpoint to resume from the run folder, or the round 0 of a new run."""
    if initial.module is None:
        return folder.start(task.experiment)
    return folder.start(
        task.experiment,
        partition_hash=data.partition_hash,
        classes=task.spec.classes,
        schema=task.spec.schema.toml if task.spec.schema else None,
        layout=initial.layout,
        weights=initial.weights,
        fingerprint=initial.fingerprint,
    )


@dataclass(frozen=True)
class _Planner:
    """Chooses a run's stages, aggregator and codec, at the start or once a table has a schema."""

    experiment: Experiment
    strategy: FedAvg
    limits: ServerLimits
    machine: MachineSettings
    on_progress: OnProgress
    client_manager: ClientManager
    folder: RunFolder
    redactor: Redactor
    participation_record: ParticipationRecord
    client_errors: ClientErrors
    stack: ExitStack

    def plan(self, task: Task, data: ServerData, initial: _InitialModel) -> RunPlan:
        """Build a run's stages, such as training, and their components for this data and model."""
        experiment = self.experiment
        checkpoint = self.folder.checkpoint
        counts = SampleCounts(task, data, checkpoint.counts, checkpoint.notes.get("reported", ()))
        if initial.module is None:
            federation = federation_without_model(experiment, self.client_manager)
            return RunPlan(task, data, counts, federation, RoundBudget())

        if task.tuning:  # A resumed run has read the base from its folder too.
            share_parameters(initial.module, checkpoint.frozen.select(checkpoint.state.weights))
        load_weights(initial.module, checkpoint.state.weights)
        layout = initial.layout
        self.client_manager.coordinator.upload_slots = max(2, UPLOAD_BUDGET // layout.max_bytes)
        components = self._round_components(task, layout, counts)
        components, federation, budget = apply_privacy(
            components, self.client_manager, self.folder, data.site_names
        )
        device = choose_device(self.machine)
        evaluator = Evaluator(
            task, data, initial.module, layout, self.machine, device, self.on_progress
        )
        self.stack.callback(evaluator.close)
        hints = TrainingHints(
            task, data, self.client_manager.events, evaluator.undefined, self.participation_record
        )
        self.client_manager.events.listeners.append(hints.on_event)
        context = TrainingContext(
            components=components,
            task=task,
            data=data,
            client_manager=self.client_manager,
            evaluator=evaluator,
            hints=hints,
            sample_counts=counts,
            budget=budget,
            client_errors=self.client_errors,
            checksum=lambda weights: self.folder.checkpoint.checksum(weights),
            redact_row=self.redactor.row,
            round_pause=self.folder.output.round_pause,
        )

        jobs = self._jobs(task, context, layout.non_frozen(initial.weights))
        pretrained = self._publish_pretrained(task.tuning)
        return RunPlan(task, data, counts, federation, budget, context, jobs, pretrained)

    def plan_with_schema(self, task: Task, schema: Schema) -> RunPlan:
        """Build the model and the stages of a run on tabular data, and return them as a plan.

        The model's shape depends on `schema`, which lists the table's columns and their encodings.
        So this is called only after the sites have agreed on the schema.
        """
        task = task.with_schema(schema)
        data = task.load_server_data(LoadOptions(self.machine))
        path = self.folder.path
        initial = _initial_model(task, data, self.strategy, self.limits, path)
        _start(self.folder, task, data, initial)
        return self.plan(task, data, initial)

    def _jobs(self, task: Task, context: TrainingContext, initial: Weights) -> tuple[Job, ...]:
        """Return the stages of a run that has a model, such as training, in the order they run."""
        schedule = task.experiment.schedule
        training_job = BufferedTrainingJob if schedule.buffer else TrainingJob
        if task.experiment.fit.is_exact:
            training_job = FitJob
        training = training_job(context)
        sites = AllSites(context, federation_for_summaries(task.experiment, self.client_manager))
        jobs: list[Job] = [DescribeJob(sites)] if task.experiment.table.describe else []
        jobs.append(training)
        if task.experiment.table.time:
            jobs.append(SurvivalJob(sites))
        if has_diagnostics(task.experiment):
            jobs.append(DiagnosticsJob(training))
        if schedule.compare_alone:
            jobs.append(CompareAloneJob(context, initial, self.participation_record))
        if task.experiment.fit.leave_site_out:
            jobs.append(LeaveSiteOutJob(context, initial))
        return tuple(jobs)

    def _round_components(
        self, task: Task, layout: UpdateLayout, counts: SampleCounts
    ) -> RoundComponents:
        experiment = self.experiment
        max_weight = self.limits.max_weight
        if "max_weight" not in self.limits.model_fields_set:
            # A regression on large targets needs large weights.
            max_weight = max(max_weight, 100 * task.largest_target)
        return RoundComponents(
            experiment=experiment,
            layout=layout,
            frozen=self.folder.checkpoint.frozen,
            schedule=self._schedule(counts.samples.__getitem__),
            codec=build_codec(layout, experiment.compression, self.strategy),
            aggregator=partial(
                MetricsRecordingAggregator, choose_aggregator(experiment, self.strategy)
            ),
            strategy=self.strategy,
            shard_weight=counts.weight,
            bounds=UpdateBounds(max_weight, math.inf),
            compute=self.client_manager.compute,
        )

    def _schedule(self, samples: Callable[[int], int]) -> Schedule:
        experiment = self.experiment
        if self.strategy.overrides("select"):
            return SelectionSchedule(experiment, self.client_manager, self.strategy.select, samples)
        if experiment.schedule.select == "loss":
            select = PowerOfChoice(experiment.schedule.seed)
            return SelectionSchedule(experiment, self.client_manager, select, samples)
        return Schedule(experiment, self.client_manager)

    def _publish_pretrained(self, tuning: FineTuningSpec | None) -> PretrainedInfo:
        """Store a pretrained model's configuration, and return what clients are told about it."""
        checkpoint = self.folder.checkpoint
        frozen = checkpoint.frozen
        tensors = as_base(frozen.select(checkpoint.state.weights))
        key = frozen.sha256 if tensors.keys() == frozen.names else checksum(tensors)
        if not tuning:
            return PretrainedInfo(frozen_key=key)
        self.folder.write_file(PRETRAINED_FILE, tuning.encode())
        return PretrainedInfo(tuning.base.encode(), tuning.base.sha256, key)


def choose_aggregator(
    experiment: Experiment, strategy: FedAvg
) -> Callable[[RoundInfo], Aggregator]:
    """Return the constructor of the aggregator that the settings and the strategy call for."""
    name = experiment.aggregation.aggregator
    attack = experiment.attack.attack
    build: Callable[[RoundInfo], Aggregator] = find_part(aggregation.__name__, name, Aggregator)
    if strategy.overrides("aggregate"):
        build = partial(StrategyAggregator, strategy)
    elif name == "mean" and attack != "none":
        build = MeanWithDistances
    return partial(CollusionAttack, build) if attack in COLLUDING_ATTACKS else build
