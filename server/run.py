"""A training run on the server: a list of stages, called jobs, with a checkpoint after each step.

Read `Run.execute` first. Nothing here knows how clients are reached: the gRPC service or a
simulation attaches them to `Run.client_manager`. The jobs and their parts are chosen in `setup.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..common.deciding_metric import deciding_metric
from ..common.errors import MissingClientsError
from ..common.events import EventBus
from ..common.federation import Federation
from ..common.job import Job, RunState
from ..common.settings import Experiment
from ..common.tables.schema import Schema
from ..common.tasks.data import ServerData
from ..common.tasks.task import Task
from ..common.text import pluralize
from .coordination.client_manager import ClientManager
from .coordination.participation_record import ParticipationRecord
from .coordination.sample_counts import SampleCounts
from .evaluation.scores import early_stop_reason
from .jobs.client_errors import ClientErrors
from .jobs.schema import SchemaJob
from .jobs.training import RoundBudget, TrainingContext, TrainingJob
from .storage.checkpoint import STAGES_LEFT_NOTE, Checkpoint
from .storage.run_folder import RunFolder


@dataclass(frozen=True)
class PretrainedInfo:
    """What clients are told about the pretrained or frozen part of the model."""

    configuration: bytes = b""  # A pretrained model's configuration, with its tokenizer.
    sha256: str = ""  # The checksum of that configuration.
    frozen_key: str = ""  # The name under which a client may have cached the frozen tensors.


@dataclass(frozen=True)
class RunPlan:
    """The data, the model and the stages of a run, such as training and scoring.

    A run on tabular data has no model until the sites have agreed on the columns.
    """

    task: Task
    data: ServerData
    sample_counts: SampleCounts
    federation: Federation  # The client manager, or a wrapper around it.
    budget: RoundBudget
    context: TrainingContext | None = None
    jobs: tuple[Job, ...] = ()
    pretrained: PretrainedInfo = PretrainedInfo()


@dataclass
class Run:
    """One run on the server, new or resumed. `setup.open_run` creates it."""

    experiment: Experiment  # The settings that decide the result.
    client_manager: ClientManager
    events: EventBus
    folder: RunFolder
    participation_record: ParticipationRecord
    client_errors: ClientErrors
    plan: RunPlan
    plan_with_schema: Callable[[Schema], RunPlan]
    folder_note: str = ""  # Why a new run does not have the usual folder for its settings.
    has_started: bool = False  # Whether `execute` has been called.

    async def execute(self, training_job: TrainingJob | None = None) -> None:
        """Run the steps that are left. Whatever this raises, the run can be resumed.

        Args:
            training_job: A job to use in place of the default one, such as a centralized baseline.
        """
        if training_job:
            jobs = (training_job if job is self.training_job else job for job in self.plan.jobs)
            self.plan = replace(self.plan, jobs=tuple(jobs))
        self.client_manager.spawn(self.client_manager.enforce_deadlines())
        self.client_manager.spawn(self.folder.watch())
        self.has_started = True
        was_finished = self.finished
        try:
            if not was_finished:
                self.folder.discard_report(self.experiment)
            await self._announce_start()
            while job := self._next_job():
                before = self.state
                after = await job.step(self.plan.federation, before)
                await self._save(job, before, after)
                await job.report(self.state, self.events)
            await self.folder.flush()
            if not was_finished:  # `fedloom report` may have described the run while it ran.
                self.folder.discard_report(self.experiment, only_own=True)
        except Exception as error:
            if isinstance(error, MissingClientsError):
                departures = self.participation_record.latest_departures(5)
                error.args = (" ".join([str(error), *(each.describe() for each in departures)]),)
            self.events.emit("error", str(error), error=type(error).__name__)
            raise
        finally:
            self.client_manager.cancel_tasks()

    @property
    def checkpoint(self) -> Checkpoint:
        """The run's latest checkpoint, saved after its last complete round or other step."""
        return self.folder.checkpoint

    @property
    def state(self) -> RunState:
        """The global model, the metrics and other results, as of the last complete step."""
        checkpoint = self.checkpoint
        return RunState(checkpoint.state, checkpoint.metrics, checkpoint.notes)

    @property
    def task(self) -> Task:
        """The object that defines the run's kind of data, its model, its loss and its metrics."""
        return self.plan.task

    @property
    def data(self) -> ServerData:
        """The test set, and what the server knows about the training data."""
        return self.plan.data

    @property
    def sample_counts(self) -> SampleCounts:
        """The number of samples in each shard."""
        return self.plan.sample_counts

    @property
    def budget(self) -> RoundBudget:
        """The limit, such as on epsilon, that the rounds use up. By default there is none."""
        return self.plan.budget

    @property
    def context(self) -> TrainingContext:
        """The server objects that training uses, such as the evaluator. The run needs a model."""
        assert self.plan.context, "the sites have not agreed on a schema yet"
        return self.plan.context

    @property
    def training_job(self) -> TrainingJob | None:
        """The job that trains the model, or None while there is no model."""
        return next((job for job in self.plan.jobs if isinstance(job, TrainingJob)), None)

    @property
    def trained(self) -> bool:
        """Whether the last training round is done. Later stages of the run may still follow."""
        return bool(self.training_job and self.training_job.is_done(self.state))

    @property
    def finished(self) -> bool:
        """Whether training, and every stage before and after it, is done."""
        return self._next_job() is None

    def _next_job(self) -> Job | None:
        if not self.plan.context:
            return SchemaJob(self.experiment, self.client_manager, self._initialize)
        state = self.state
        return next((job for job in self.plan.jobs if not job.is_done(state)), None)

    def _initialize(self, schema: Schema) -> RunState:
        self.plan = self.plan_with_schema(schema)
        return self.state

    async def _save(self, job: Job, before: RunState, after: RunState) -> None:
        # The journal may have been written during the step, so only the job's own changes are
        # taken. Its copy of the other notes is out of date.
        changed = {
            name: result
            for name, result in after.results.items()
            if result is not before.results.get(name)
        }
        journal = self.folder.journal
        if not after.metrics:  # Before round 0 there are no result files to write.
            await journal.write(**changed)
            return
        journal.notes = journal.notes | changed
        self._note_stages_left(after)
        # The leases let a restarted server keep each shard for the client that had it.
        leases = {} if job.is_done(after) else self.client_manager.coordinator.leases.to_reserve()
        await self.folder.commit(
            replace(self.checkpoint, state=after.model, metrics=after.metrics, leases=leases)
        )

    def _note_stages_left(self, state: RunState) -> None:
        """Note for the next checkpoint whether any stage besides training is still to be done."""
        others = (job for job in self.plan.jobs if job is not self.training_job)
        journal = self.folder.journal
        notes = {name: note for name, note in journal.notes.items() if name != STAGES_LEFT_NOTE}
        if not all(job.is_done(state) for job in others):
            notes[STAGES_LEFT_NOTE] = True
        journal.notes = notes

    async def _announce_start(self) -> None:
        schedule = self.experiment.schedule
        rounds = schedule.rounds
        if not self.checkpoint.metrics:
            text = f"This run will train for {pluralize(rounds, 'round')}."
            if self.experiment.is_regression:
                text = "The fit will take as many iterations as it needs."
            elif self.experiment.fit.is_exact:
                text = f"This run will have up to {pluralize(rounds, 'round')} of boosting."
            self.events.emit("start", text, rounds=rounds)
            if self.folder_note:
                self.events.emit("warning", self.folder_note, about="folder")
            for line in self.data.warnings:
                self.events.emit("warning", line, about="schema")
            return
        number = self.checkpoint.state.round
        text = f"Resuming after round {number} of {rounds}."
        if self.experiment.is_regression:
            text = f"Resuming after iteration {number}."
        if self.finished:
            text = "This run is already finished. "
            metric = deciding_metric(self.experiment, self.task.spec.schema)
            is_over = (
                early_stop_reason(schedule, self.checkpoint.metrics, metric)
                or rounds == schedule.lr_horizon
                or self.experiment.is_regression
                or number < rounds
            )
            if not (is_over or self.budget.limited):
                text += f"Raise --rounds above {number} to extend it. "
            text += "To run afresh, choose another --out or delete its folder."
        self.events.emit("resume", text, round=number, rounds=rounds, finished=self.finished)
        self._note_stages_left(self.state)
        await self.folder.commit(self.checkpoint)
