"""The run folder, through which a server writes everything that it keeps on disk.

The checkpoint is the source of truth: a round is complete once its checkpoint is saved, and a run
stops if that fails. The *result files*, such as metrics.csv and model.safetensors, are derived from
the checkpoint. One that cannot be written, as when Excel has it open, is tried again after the next
round, at the end of the run, and when the run is started again. They are written through an
`OutputFolder`, which moves aside any file of the same name that the run did not write.

A simulation may set `writes_in_background`. Its rounds then go on while a checkpoint is written,
unless clients keep state: they keep too few versions of it to go back more than one round.

A lock keeps other servers out only while the folder exists. If the folder is deleted, another run
may take its place. So a server also leaves a random token in the folder, and writes only while that
token is there.
"""

import asyncio
import errno
import hashlib
import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import filelock
import tomli_w

from ...common import comparison, files
from ...common.deciding_metric import DecidingMetric, deciding_metric
from ...common.device import run_on
from ...common.errors import FedloomError, InputError
from ...common.events import EventBus
from ...common.fingerprints.parts import FingerprintPart
from ...common.job import GlobalState, Row
from ...common.output_folder import REPORT_PAGE, OutputFolder, has_private_results, report_owner
from ...common.pretrained.specs import PRETRAINED_FILE
from ...common.privacy.mechanisms import has_diagnostics
from ...common.regression import coefficients
from ...common.settings import Experiment, OutputSettings
from ...common.tables.schema import FILE as SCHEMA
from ...common.tables.schema import Schema
from ...common.updates.layout import UpdateLayout
from ...common.updates.weights import FrozenTensors, Weights
from ...common.updates.zero_copy import SafetensorsView
from ..evaluation.scores import best_row
from . import resume
from .background_writer import BackgroundWriter
from .checkpoint import (
    CHECKPOINT,
    HISTORY,
    MODEL,
    SPARE_CHECKPOINT,
    SPARE_HISTORY,
    Checkpoint,
    MetricsHistoryWriter,
    WriteAheadNotes,
    encode_checkpoint,
    frozen_file_name,
    has_run,
    load_checkpoint,
)
from .engine_note import given_engine
from .event_log import EVENTS, EventLog
from .result_files import (
    LatestModelWriter,
    MetricsCsvWriter,
    TensorBoardWriter,
    partition_csv,
    write_model,
    writers_csv,
)
from .ticket import with_ticket

CONFIG = "config.toml"
METRICS = "metrics.csv"
PARTITION = "partition.csv"
WRITERS = "writers.csv"
BEST_MODEL = "models/best.safetensors"
TENSORBOARD = "tensorboard"
INVITE = "invite"
OWNER_TOKEN = ".owner"
# These two exist only until the first checkpoint is saved.
RUN_ID_SEED = ".begun"
FIRST_SETTINGS = ".begun-settings"  # JSON, for the report of a run that ends before then
DIAGNOSTIC_TABLES = ("calibration.csv", "importance.csv")

DISK_FULL = (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC))
WATCH_INTERVAL = 1  # seconds
FINAL_LOCK_TIMEOUT = 2  # seconds to wait for each locked result file once training is over

T = TypeVar("T")


class RunFolder:
    """A locked run folder, which saves checkpoints and keeps the result files up to date.

    Call `start` to load or create the checkpoint, `commit` after each round, and `flush` last.

    Args:
        path: The folder. It is created if necessary, and other servers are locked out of it.
        output: The settings that say which optional files to write.
        events: The run's events. They are logged to events.jsonl, and get this folder's warnings.
        worker: A single thread on which to write, so that the event loop is not blocked.
        before_save: Turns a checkpoint into the one that is saved, for example by removing what a
            privacy mechanism forbids storing.
        is_private: Whether new files, and the folder if it is new, are for this user alone.
    """

    checkpoint: Checkpoint  # the run after its last complete round; set by `start`
    _latest: Checkpoint  # a copy of it for the background writer

    def __init__(
        self,
        path: Path,
        output: OutputSettings | None = None,
        events: EventBus | None = None,
        worker: Executor | None = None,
        before_save: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint,
        *,
        is_private: bool = False,
    ) -> None:
        self.path = path
        self.output = output or OutputSettings()
        self._events = events or EventBus()
        self._worker = worker
        self._before_save = before_save
        self._moved_aside: list[str] = []  # notices from the worker thread, not yet shown
        # A folder holds one run for good, so every server that resumes it is the same owner.
        self.files = OutputFolder(
            path, "run", is_private=is_private, notify=self._moved_aside.append
        )
        self._token = secrets.token_bytes(16)
        self._lock = self._take_ownership()

        self.journal = WriteAheadNotes({}, save=self._save_notes)
        self.event_log = EventLog(path, self.is_ours, self.files.file_mode)
        self._events.listeners.append(self.event_log.append)
        self._history = MetricsHistoryWriter(path, self.files.file_mode)
        self._has_saved = False
        self._has_stopped = False
        self.writes_in_background = False
        self._background = BackgroundWriter(self._write_latest)
        # For each file in models/ that is still to be written, the checkpoint with its weights.
        self._models_to_keep: dict[str, Checkpoint] = {}

        self._metrics_csv = MetricsCsvWriter(self.files, METRICS)
        self._latest_model = LatestModelWriter(self.files, MODEL)
        self._tensorboard: TensorBoardWriter | None = None
        self._metric: DecidingMetric | None = None
        self._best_row = Row()
        self._pending: dict[str, Callable[[], None]] = {}  # result files to write, by name
        self._sources: dict[str, object] = {}  # what each rarely changing result file was made of
        self.unwritable: list[str] = []  # result files that the user has been warned of

    def stop_writing(self) -> None:
        """Finish the logs and any postponed write. The folder stays locked until `close`."""
        if self._has_stopped:
            return
        self._has_stopped = True
        if self._worker:
            self._worker.shutdown(cancel_futures=True)
        if self._background.is_behind:  # The run has failed or was interrupted.
            with suppress(OSError, FedloomError):
                self._store(self._latest, self._models_to_keep)
        if MODEL in self._pending:
            with suppress(OSError, FedloomError):  # Resuming the run writes it too.
                self._check_ownership()
                self._pending.pop(MODEL)()
        with suppress(ValueError):
            self._events.listeners.remove(self.event_log.append)
        self.event_log.close()
        if self._tensorboard:
            self._tensorboard.close()
        if self.is_ours():
            self.files.close()

    def close(self) -> None:
        """Finish writing, and unlock the folder."""
        try:
            self.stop_writing()
        finally:
            self._lock.release()

    # Starting and resuming

    def start(
        self,
        experiment: Experiment,
        *,
        partition_hash: str = "",
        classes: Sequence[str] = (),
        schema: str | None = None,
        layout: UpdateLayout | None = None,
        weights: Weights | None = None,
        fingerprint: Sequence[FingerprintPart] = (),
    ) -> Checkpoint:
        """Set `checkpoint` to the folder's saved run, or to round 0 of a new run, and return it.

        A run on private tables has no model until its sites agree on a schema. It calls this method
        first with only the experiment, and again once it has a model. The run keeps its ID.
        No checkpoint is saved here. Raises InputError if the folder holds a different run.

        Args:
            experiment: The run's settings.
            partition_hash: The hash that identifies the data and its shards.
            classes: The names of an image data set's classes, in the order of their labels.
            schema: The text of schema.toml, in a run on a table.
            layout: The layout of the model's tensors.
            weights: The weights with which a new run begins.
            fingerprint: The hashes of the run's code, data and initial weights.
        """

        def first_checkpoint(run: str, notes: dict[str, Any], leases: dict[str, int]) -> Checkpoint:
            frozen = FrozenTensors.of(weights or {}, layout.frozen if layout else ())
            return Checkpoint(
                run=run,
                settings=experiment.to_dict(),
                partition_hash=partition_hash,
                state=GlobalState(0, weights or {}),
                leases=leases,
                classes=list(classes),
                notes=notes | ({"schema": schema} if schema else {}),
                frozen=frozen,
                hashed_apart=sorted(frozen.names),
            )

        saved = load_checkpoint(self.path)
        if saved and (saved.metrics or "schema" in saved.notes):
            saved = resume.follow_moved_files(saved, experiment, fingerprint)
            checkpoint = resume.resume_settings(self.path, saved, experiment)
            change = resume.changed_part(saved, fingerprint)
            if change and saved.state.round == 0:
                # No round is lost, as when code that failed at once has been corrected. The notes
                # stay, since they hold any privacy that the failed round has spent.
                checkpoint = first_checkpoint(self._new_run_id(experiment), saved.notes, {})
            elif change:
                resume.refuse_change(self.path, change)
            elif layout is not None and weights is not None:
                resume.check_same_data(self.path, saved, experiment, partition_hash)
                checkpoint = resume.resume_model(self.path, checkpoint, experiment, layout, weights)
                checkpoint = replace(
                    checkpoint, classes=list(classes), partition_hash=partition_hash
                )
        else:
            # A saved run that has neither a round nor a schema has no model yet. Another experiment
            # may replace it, and the same experiment keeps what its clients already know.
            if saved and resume.changed_settings(saved, experiment):
                saved = None
            self._refuse_foreign_files(experiment)
            if saved:
                checkpoint = first_checkpoint(saved.run, saved.notes, saved.leases)
            else:
                checkpoint = first_checkpoint(self._new_run_id(experiment), {}, {})

        checkpoint = with_ticket(resume.with_fingerprint(checkpoint, fingerprint))
        with self.writing(EVENTS):
            self._claim_files(checkpoint, experiment)
        if not has_run(self.path):
            with self.writing(FIRST_SETTINGS) as path:
                settings = json.dumps(checkpoint.settings).encode()
                files.write_atomically(path, settings, self.files.file_mode)
        self.checkpoint = checkpoint
        self.journal.notes = dict(checkpoint.notes)
        self._metric = deciding_metric(experiment, Schema.parse(schema) if schema else None)
        self._best_row = best_row(checkpoint.metrics, self._metric)
        if self.output.tensorboard and not self._tensorboard:
            with self.writing(TENSORBOARD):
                self._tensorboard = TensorBoardWriter(self.files, TENSORBOARD)
        return checkpoint

    def _result_names(self, experiment: Experiment) -> list[str]:
        """Return the names of the result files that a run with these settings may write."""
        names = [CONFIG, METRICS, PARTITION, MODEL, BEST_MODEL]
        if experiment.is_table:
            names.append(SCHEMA)
        if experiment.data.partition == "natural":
            names.append(WRITERS)
        if experiment.schedule.compare_alone or experiment.fit.leave_site_out:
            names.append(comparison.FILE)
        if experiment.is_regression:
            names.append(coefficients.FILE)
        if has_diagnostics(experiment):
            names += DIAGNOSTIC_TABLES
        if experiment.model.pretrained:
            names.append(PRETRAINED_FILE)
        if self.output.keep_every:
            names += [f"models/{path.name}" for path in self.path.glob("models/round-*")]
        return names

    def _refuse_foreign_files(self, experiment: Experiment) -> None:
        """Raise InputError if the folder already has a file with a name that a new run needs.

        Files that the run wrote itself are allowed. Other files are not simply moved to a backup,
        because they may be the run's inputs, such as its data or its table schema.
        """
        # These are written only after a checkpoint, so any that is here is of another run.
        taken = [
            name for name in (CONFIG, METRICS, PARTITION, MODEL) if (self.path / name).exists()
        ]
        names = self._result_names(experiment)
        if not has_run(self.path):
            names += [HISTORY, SPARE_HISTORY]
        with self.writing(""):
            taken += self.files.foreign_names(names)
        if taken:
            raise InputError(
                f"{self.path} has a {taken[0]} and no checkpoint to resume from. "
                "Choose another --out, so that it is not overwritten."
            )

    def _claim_files(self, checkpoint: Checkpoint, experiment: Experiment) -> None:
        """Record which files in the folder belong to this run, so that it may write to them.

        A new run claims its log files. A run from an older fedloom version, which kept no such
        record, claims all of its files. An unclaimed file would be treated as someone else's, and
        moved to a backup instead of being updated.
        """
        logs = [EVENTS, HISTORY, SPARE_HISTORY]
        if not has_run(self.path):
            self.files.claim(logs)
        elif checkpoint.metrics and not self.files.own_names():
            frozen_file = frozen_file_name(checkpoint.frozen)
            stored = [*logs, CHECKPOINT, SPARE_CHECKPOINT, frozen_file, INVITE]
            if self.output.tensorboard:
                stored.append(TENSORBOARD)
            self.files.adopt([*stored, *self._result_names(experiment)])

    def _new_run_id(self, experiment: Experiment) -> str:
        """Return the ID for a new run, from its settings and a random seed that is kept on disk.

        Clients may join before the first checkpoint is saved, and must recognize the run even if
        the server crashes in between.
        """
        with self.writing(RUN_ID_SEED) as path:
            if not path.exists():
                files.write_atomically(path, secrets.token_bytes(16), self.files.file_mode)
            seed = path.read_bytes()
        settings = json.dumps(dict(experiment.to_dict(), rounds=0))
        return hashlib.sha256(seed + settings.encode()).hexdigest()[:16]

    # Saving checkpoints

    async def commit(self, checkpoint: Checkpoint) -> None:
        """Save a checkpoint, and then update the result files, such as metrics.csv.

        Notes that have been added since the last checkpoint, such as privacy spending, are saved
        too.
        """
        has_client_state = checkpoint.state.counted or self.checkpoint.state.counted
        checkpoint = self._before_save(replace(checkpoint, notes=self.journal.notes))
        if not (self.writes_in_background and self._has_saved) or has_client_state:
            await self._background.finish()
            self._choose_models_to_keep(checkpoint)
            await self._write(checkpoint)
            self.checkpoint = checkpoint
            return
        # A strategy may change its state in place during the next round.
        strategy = {name: tensor.clone() for name, tensor in checkpoint.state.strategy.items()}
        self._choose_models_to_keep(checkpoint)
        self._latest = replace(checkpoint, state=replace(checkpoint.state, strategy=strategy))
        self.checkpoint = checkpoint
        await self._background.request_write()

    async def _write_latest(self) -> None:
        await self._write(self._latest)

    async def _write(self, checkpoint: Checkpoint) -> None:
        """Store a checkpoint and its result files on the worker thread, and show any warnings."""
        models = dict(self._models_to_keep)
        unwritable = await run_on(self._worker, partial(self._store, checkpoint, models))
        self._models_to_keep = {
            name: kept
            for name, kept in self._models_to_keep.items()
            if kept is not models.get(name)
        }
        while self._moved_aside:
            self._events.emit("warning", self._moved_aside.pop(0), about="results")
        for name in set(unwritable) - set(self.unwritable):
            text = f"Cannot write {name}; is it open in another program? It will catch up."
            self._events.emit("warning", text, about="results", files=[name])
        self.unwritable = unwritable
        if self._tensorboard and checkpoint.metrics:
            await run_on(self._worker, partial(self._tensorboard.write, checkpoint.metrics))

    def _store(self, checkpoint: Checkpoint, models: dict[str, Checkpoint]) -> list[str]:
        """Save a checkpoint, and write the result files, such as metrics.csv, that derive from it.

        `models` holds the models to keep, such as the best so far, by name. Returns the names of
        the result files that could not be written.
        """
        # A resumed run could not make up for the model of a round before the checkpoint's.
        round_number = checkpoint.state.round
        if earlier := {n: kept for n, kept in models.items() if kept.state.round < round_number}:
            self._queue_models(earlier)
            self._write_pending()
        self.save(checkpoint)
        if not checkpoint.metrics:  # There are no results before round 0.
            return []
        self._queue_models({name: kept for name, kept in models.items() if name not in earlier})
        return self._update_results(checkpoint)

    async def _save_notes(self) -> None:
        await self._background.finish()
        checkpoint = self._before_save(replace(self.checkpoint, notes=self.journal.notes))
        await run_on(self._worker, partial(self.save, checkpoint))
        self.checkpoint = checkpoint

    def save(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint's files, and block until they are on disk.

        The main file is written last, so it never refers to content that a crash has lost.
        """
        frozen = checkpoint.frozen
        frozen_file = frozen_file_name(frozen)
        if frozen.names and not (self.path / frozen_file).exists():
            view = SafetensorsView(frozen.select(checkpoint.state.weights))
            with (
                self.writing(frozen_file) as path,
                files.atomic_writer(path, self.files.file_mode) as file,
            ):
                file.writelines(view.pieces)
        with self.writing(HISTORY):
            history = self._history.write(checkpoint.metrics[:-1])
        content = encode_checkpoint(checkpoint, history)
        self._write_checkpoint_file(SPARE_CHECKPOINT, content)
        self._write_checkpoint_file(CHECKPOINT, content)
        if not self._has_saved:
            self._has_saved = True
            self._delete_unused_files(keep=frozen_file)

    def _delete_unused_files(self, keep: str) -> None:
        """Delete files that a saved checkpoint no longer needs.

        These are the two that stood in for it, and every file of frozen tensors except `keep`.
        """
        with self.writing(RUN_ID_SEED) as seed_file:
            frozen_files = self.path.glob(f"frozen-{'[0-9a-f]' * 16}.safetensors")
            for path in seed_file, self.path / FIRST_SETTINGS, *frozen_files:
                if path.name != keep:
                    files.retry_while_locked(partial(path.unlink, missing_ok=True))

    def _write_checkpoint_file(self, name: str, content: bytes) -> None:
        """Write one of the checkpoint's files, replacing any earlier version of it.

        `start` has checked that such a file belongs to this run.
        """
        with self.writing(name) as path:
            files.write_atomically(path, content, self.files.file_mode)

    def write_file(self, name: str, content: bytes) -> None:
        """Write a result file that the run cannot continue without, or raise FedloomError."""
        with self.writing(name):
            self.files.write(name, content)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield the path of a file that the run cannot continue without, for the caller to write.

        An OSError in the block becomes a FedloomError that tells the user what to do.
        """
        self._check_ownership()
        try:
            yield self.path / name
        except OSError as error:
            raise self._write_error(name, error) from error

    def _write_error(self, name: str, error: OSError) -> FedloomError:
        self._check_ownership()  # A deleted folder is the better explanation.
        advice = "Free some space" if error.errno in DISK_FULL else "Put that right"
        return FedloomError(
            f"Cannot write {self.path / name}: {error.strerror}. No completed round is lost. "
            f"{advice}, and run the same command to resume."
        )

    # Result files

    async def flush(self) -> None:
        """Write every result file that is out of date, and warn of any that is still locked."""
        await self._background.finish()
        self.unwritable = await run_on(self._worker, partial(self._write_pending, final=True))
        if unwritable := self.unwritable:
            text = f"Still cannot write {', '.join(unwritable)}. Run the same command to catch up."
            self._events.emit("warning", text, about="results", files=unwritable)

    def current_results(self) -> list[str]:
        """Return the names of the main result files that exist and match the latest checkpoint."""
        names = [MODEL, METRICS] if self._has_saved and self.checkpoint.metrics else []
        tables = comparison.FILE, *self.checkpoint.tables, SCHEMA
        names += [name for name in tables if name in self._sources]
        names = [
            name for name in names if name not in self._pending and (self.path / name).exists()
        ]
        with suppress(OSError):
            if (self.path / REPORT_PAGE).stat().st_mtime >= (
                self.path / CHECKPOINT
            ).stat().st_mtime:
                names.insert(0, REPORT_PAGE)
        return names

    def discard_report(self, experiment: Experiment, *, only_own: bool = False) -> None:
        """Delete the run's report, with its plots and summaries, since it is now out of date.

        A page that was edited, or is from an earlier release, is moved aside instead. With
        `only_own`, it stays.
        """
        owner = report_owner(self.path, [(self.path, experiment)])
        is_private = has_private_results(experiment)
        report = OutputFolder(
            self.path, owner, is_private=is_private, notify=self._moved_aside.append
        )
        try:
            if (self.path / REPORT_PAGE).exists() and self.is_ours():
                is_known = self.checkpoint.metrics or REPORT_PAGE in report.recorded_names()
                if is_known and not only_own:
                    report.claim([REPORT_PAGE])
                report.remove(report.own_names())
        except OSError as error:
            text = f"{REPORT_PAGE} is out of date, and cannot be removed: {error.strerror}."
            self._events.emit("warning", text, about="results", files=[REPORT_PAGE])
        report.close()

    def _update_results(self, checkpoint: Checkpoint) -> list[str]:
        """Derive the result files from a checkpoint. Return the names of those that failed."""
        self._queue_if_changed(CONFIG, checkpoint.settings | given_engine(checkpoint), _config_toml)
        self._pending[METRICS] = partial(self._metrics_csv.write, checkpoint.metrics)
        # With private data, the counts change as clients join.
        self._queue_if_changed(PARTITION, checkpoint.counts, partition_csv)
        self._queue_if_changed(WRITERS, checkpoint.notes.get("writers", ()), writers_csv)
        self._queue_if_changed(SCHEMA, checkpoint.notes.get("schema", ""), str.encode)
        sites = comparison.merge_rows(checkpoint.sites, checkpoint.unseen_sites)
        self._queue_if_changed(comparison.FILE, sites, comparison.as_csv)
        if checkpoint.notes.keys() & {"compared", "unseen"} and not sites:  # It is out of date.
            self._pending[comparison.FILE] = partial(self.files.remove, [comparison.FILE])
        tables = checkpoint.tables
        if checkpoint.notes.get("diagnostics", {}).get("round") != checkpoint.state.round:
            for name in DIAGNOSTIC_TABLES:  # They describe the last model of a shorter run.
                self._sources.pop(name, None)
                if tables.pop(name, None) and (self.path / name).exists():
                    self._pending[name] = partial(self.files.remove, [name])
        for name, rows in tables.items():
            self._queue_if_changed(name, rows, comparison.as_csv)
        weights, frozen_names = checkpoint.state.weights, checkpoint.frozen.names
        if checkpoint.settings.get("chat"):  # A language model's base is stored only once.
            weights = {name: tensor for name, tensor in weights.items() if name not in frozen_names}
            frozen_names = frozenset()
        self._pending[MODEL] = partial(
            self._latest_model.write, weights, frozen_names, checkpoint.threshold
        )
        return self._write_pending()

    def _queue_if_changed(self, name: str, source: T, to_bytes: Callable[[T], bytes]) -> None:
        """Queue a result file for writing, unless its data, `source`, is empty or unchanged."""
        if source and source != self._sources.get(name):
            self._sources[name] = source
            content = to_bytes(source)
            self._pending[name] = partial(self.files.write, name, content, timeout=0)

    def _choose_models_to_keep(self, checkpoint: Checkpoint) -> None:
        """Decide under which names in models/ to keep a round's model, such as the best so far."""
        if not checkpoint.metrics:
            return
        round_number = checkpoint.state.round
        self._best_row = best_row([self._best_row, checkpoint.metrics[-1]], self._metric)
        if self._best_row.get("round") == round_number:
            self._models_to_keep[BEST_MODEL] = checkpoint
        if self.output.keep_every and round_number % self.output.keep_every == 0:
            self._models_to_keep[f"models/round-{round_number:04}.safetensors"] = checkpoint

    def _queue_models(self, models: dict[str, Checkpoint]) -> None:
        """Schedule the models that are to be kept, such as the best one, for writing to models/."""
        for name, checkpoint in models.items():
            weights = checkpoint.state.weights
            if "pretrained" in checkpoint.settings:  # The folder has the base already.
                weights = {n: t for n, t in weights.items() if n not in checkpoint.frozen.names}
            self._pending[name] = partial(
                write_model, self.files, name, weights, checkpoint.threshold
            )

    def _write_pending(self, final: bool = False) -> list[str]:
        """Write the queued result files, and return the names of those that failed.

        Only the `final` try waits for a locked file, because a spreadsheet may hold one for hours.
        """
        failed = []
        for name in list(self._pending):
            if name == MODEL and not (final or self._latest_model.is_due):
                continue
            self._check_ownership()
            try:
                files.retry_while_locked(self._pending[name], FINAL_LOCK_TIMEOUT if final else 0)
                del self._pending[name]
            except OSError as error:
                if error.errno in DISK_FULL:
                    raise self._write_error(name, error) from error
                failed.append(name)
        return sorted(failed)

    # Ownership

    async def watch(self) -> None:
        """Check the run folder periodically between checkpoints, until this coroutine is cancelled.

        Raises FedloomError when the folder is deleted, even if no round is under way. Also writes
        model.safetensors when a postponed write becomes due.
        """
        while True:
            await asyncio.sleep(WATCH_INTERVAL)
            await asyncio.to_thread(self._check_ownership)
            is_postponed = MODEL in self._pending and MODEL not in self.unwritable
            if is_postponed and self._latest_model.is_due:
                await run_on(self._worker, self._write_pending)

    def is_ours(self) -> bool:
        """Return whether the run folder still belongs to this server and was not replaced.

        The server leaves a file with a random token in the folder, and looks for it here.
        """
        try:
            return (self.path / OWNER_TOKEN).read_bytes() == self._token
        except OSError as error:  # Any other error is reported by the write that follows.
            return not isinstance(error, FileNotFoundError | NotADirectoryError)

    def _check_ownership(self) -> None:
        """Raise FedloomError if the folder has been deleted, moved or taken by another run."""
        if not self.is_ours():
            raise FedloomError(
                f"The run folder {self.path} has been deleted or moved, and this run's rounds with "
                "it. Stopping, so as not to overwrite another run. If it was moved, resume with "
                "--out and its new place."
            )

    def _take_ownership(self) -> filelock.BaseFileLock:
        """Create and lock the run folder, and return the lock.

        A file with a random token is left in the folder, to notice later if the folder is replaced.
        """
        try:
            self.files.create()
            lock = self.files.lock()
            (self.path / OWNER_TOKEN).touch(self.files.file_mode)
            (self.path / OWNER_TOKEN).write_bytes(self._token)
        except filelock.Timeout:
            raise InputError(
                f"Another server is using {self.path}. Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot use {self.path} as the run folder: {error.strerror}."
            ) from error
        return lock


def _config_toml(settings: dict[str, Any]) -> bytes:
    """Return the content of config.toml, which lists a run's settings.

    The setting `defaults_version` is left out. It selects which release's default values apply, and
    a new run that is started from this file should get the current ones.
    """
    return tomli_w.dumps({k: v for k, v in settings.items() if k != "defaults_version"}).encode()
