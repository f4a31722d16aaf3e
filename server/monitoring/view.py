"""The one view of a run that the terminal, the dashboard and the report are drawn from.

A `RunView` is built from the settings, the checkpoint's metric rows and the fields of the events,
in the same way for a live run (`status.py`) and for a stored folder (`lab/reports/runs.py`).
`RunView.redact` then removes what the privacy settings withhold, so no page has to.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ...common.deciding_metric import DecidingMetric, deciding_metric
from ...common.job import Row
from ...common.messages import Snapshot
from ...common.privacy.mechanisms import privacy_of
from ...common.privacy.small_counts import WITHHELD_CLASS
from ...common.settings import DATASET_NAMES, Experiment
from ...common.tables.schema import Schema
from ...common.text import pluralize, quote_argument
from ...common.threshold import describe_threshold, latest_threshold
from ..coordination.participation_record import ParticipationRecord
from ..coordination.sample_counts import may_show_counts
from ..evaluation.result_tables import ResultTable, result_tables
from ..evaluation.score_text import describe_scores
from ..evaluation.scores import (
    CLASS_ACCURACY_PREFIX,
    SCORE_SOURCES,
    best_row,
    columns_by_metric,
    early_stop_reason,
    has_class_accuracies,
    has_value,
    is_validated,
    last_scored_row,
    score,
    score_columns,
    source_of,
    usable_metric,
    validation_scores,
    without_single_site_scores,
)
from ..storage.checkpoint import STAGES_LEFT_NOTE, Checkpoint
from ..storage.engine_note import stored_engine
from .outcome import RunOutcome
from .site_comparison import SiteComparison, compare_sites

# An update that is this many times as far from the others as is typical is marked as an outlier.
OUTLIER_DISTANCE = 3
UNSCORED_WARNING = "Nobody has scored the model for the server."
SEEDED_NOISE_NOTE = "The noise is seeded, so it guarantees nothing."
SIMULATED_NOTE = "simulated"  # The checkpoint's note that virtual clients have trained the model.


@dataclass(frozen=True)
class LiveState:
    """What only a running server can show about its run, such as the connected clients."""

    snapshot: Snapshot  # The progress and the connected clients, as `fedloom status` gets them.
    introduction: str  # What is trained, on which data, and with which privacy protections.
    is_trained: bool  # Whether the last round is done. The site comparison may still follow.
    lacks_clients: bool  # Whether the run is waiting for clients to connect.
    is_pausing: bool  # Whether it is in the pause between two rounds (--round-pause).
    run_key: str  # It tells this run from others, and stays the same after a restart.
    shard_sizes: Sequence[int]  # Each shard's training samples, if the server has split the data.
    result_files: Sequence[str]  # Once the run has ended, its main files that are up to date.
    unwritable_files: Sequence[str]  # The result files that another program has locked.
    pooled_metrics: Sequence[str]  # The metrics that are computed over all holdouts together.


@dataclass(frozen=True)
class ModelDiagnostics:
    """How well a tabular model's predictions are calibrated, and how much each column matters."""

    source: str  # The rows on which they were measured: "test", "holdout" or "validation".
    calibration: Sequence[Row]  # The rows of calibration.csv.
    importance: Sequence[Row]  # The rows of importance.csv.
    rows: int = 0  # How many rows were measured. The calibration may cover fewer.

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self | None:
        """Return the stored calibration and column importance of the current model, or None."""
        notes = checkpoint.notes
        if notes.get("diagnostics", {}).get("round") != checkpoint.state.round:
            return None
        source = notes["diagnostics"]["source"]
        rows = notes["diagnostics"].get("rows", 0)
        return cls(source, notes["calibration.csv"], notes["importance.csv"], rows)


@dataclass(frozen=True)
class TunedSetting:
    """A hyperparameter whose value was chosen on validation data, from several that were tried."""

    name: str
    value: Any
    tried: tuple[Any, ...]

    @property
    def edge(self) -> str:
        """Return "lowest" or "highest" if the chosen value is that extreme of those tried.

        Otherwise, or if the values are not numbers, return "".
        """
        if len(self.tried) < 2 or not all(type(value) in (int, float) for value in self.tried):
            return ""
        return {min(self.tried): "lowest", max(self.tried): "highest"}.get(self.value, "")


@dataclass(frozen=True)
class RunView:
    """Everything that is shown of a run, whether it is live or stored."""

    folder: Path
    experiment: Experiment
    outcome: RunOutcome
    rows: tuple[Row, ...] = ()  # The rows of metrics.csv.
    events: ParticipationRecord = field(default_factory=ParticipationRecord)
    counts: Mapping[str, Sequence[int]] = field(default_factory=dict)  # By class, then by shard.
    schema: Schema | None = None
    has_images: bool = True  # Whether fedloom read the data as images.
    has_sites: bool = False  # Whether the data came as sites, and was not partitioned by fedloom.
    given_site_names: Sequence[str] = ()  # The sites' names, if the server has all their data.
    has_personal_models: bool = False  # Whether the run recorded that clients have own models.
    comparison_rows: Sequence[Row] | None = None  # sites.csv, or None until the sites are asked.
    diagnostics: ModelDiagnostics | None = None
    privacy_statement: Sequence[tuple[str, list[str]]] = ()  # Headings, each with its lines.
    is_simulated: bool = False  # Whether any of the training was done by virtual clients.
    is_batched: bool = False  # Whether they were trained by the batched engine.
    withheld: bool = False  # Whether the privacy settings hide who took part.
    live: LiveState | None = None
    results: Mapping[str, Any] = field(default_factory=dict)  # What the jobs have stored, by name.
    # The mean and variance of each layer's final weights. Only reports fill it in.
    layer_statistics: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    label: str = ""  # The user's name for the run's cell in a sweep.
    tuned: tuple[TunedSetting, ...] = ()

    @classmethod
    def build(
        cls,
        folder: Path,
        experiment: Experiment,
        checkpoint: Checkpoint,
        events: ParticipationRecord,
        *,
        schema: Schema | None,
        has_sites: bool,
        given_site_names: Sequence[str] = (),
        counts: Mapping[str, Sequence[int]] | None = None,
        live: LiveState | None = None,
    ) -> Self:
        """Collect what is shown of a run from its checkpoint and events, without private details.

        A live run passes its shards' sample `counts` if they are newer than the checkpoint's.
        """
        notes = checkpoint.notes
        has_compared = notes.get("compared", {}).get("round") == checkpoint.state.round
        view = cls(
            folder=folder,
            experiment=experiment,
            outcome=RunOutcome.of(
                experiment,
                checkpoint.metrics,
                events,
                schema,
                has_stages_left=STAGES_LEFT_NOTE in notes,
            ),
            rows=checkpoint.metrics,
            events=events,
            counts=checkpoint.counts if counts is None else counts,
            schema=schema,
            has_images=experiment.data.dataset in DATASET_NAMES or bool(checkpoint.classes),
            has_sites=has_sites or "writers" in notes,
            given_site_names=given_site_names or notes.get("writers", ()),
            has_personal_models=bool(notes.get("personal")),
            comparison_rows=checkpoint.sites if has_compared else None,
            diagnostics=ModelDiagnostics.of(checkpoint),
            privacy_statement=notes.get("statement", ()),
            is_simulated=_was_simulated(experiment, checkpoint, events),
            is_batched=stored_engine(checkpoint) == "batched",
            live=live,
            results=notes,
        )
        return view.redact()

    def redact(self) -> Self:
        """Return a copy of this view without the details that the run's privacy settings hide.

        It may lose sample counts, site names and parts of the live status. Metrics and events need
        no filtering here, because they were filtered when the run recorded them.
        """
        privacy = privacy_of(self.experiment)
        may_show = privacy.may_show
        view = self
        if not may_show_counts(privacy, has_classes=len(view.counts) > 1):
            view = replace(view, counts={name: [0] * len(row) for name, row in view.counts.items()})
        if not may_show("counts", "checkpoint"):
            view = replace(view, counts={})
        if not may_show("clients", "status"):
            view = replace(view, withheld=True, has_sites=False, given_site_names=())
        if view.live:
            shown = {name: v for name, v in vars(view.snapshot).items() if may_show(name, "status")}
            snapshot = replace(Snapshot(**shown), withheld=view.withheld)
            sizes = () if view.withheld else view.live.shard_sizes
            view = replace(view, live=replace(view.live, snapshot=snapshot, shard_sizes=sizes))
        return view

    @property
    def snapshot(self) -> Snapshot:
        """Return the progress and the connected clients. Only a live run has them."""
        assert self.live, "a stored run has no snapshot"
        return self.live.snapshot

    @property
    def name(self) -> str:
        """Return the name of the run's folder."""
        return self.folder.resolve().name

    @property
    def is_centralized(self) -> bool:
        """Return whether the run is a baseline that trains on all the data in one place."""
        return self.experiment.baseline.centralised

    @property
    def is_personal(self) -> bool:
        """Return whether clients have personalized models, each scored on its own holdout."""
        # If the server gets no holdout scores, a custom strategy has only the global model's.
        is_scored = self.has_personal_models and self.experiment.receives_scores
        return is_scored or self.experiment.is_personal

    # Metrics

    @cached_property
    def metric(self) -> DecidingMetric | None:
        """Return the metric by which the run's best round is picked, or None for the default.

        The default is the accuracy, or the loss if the run has no accuracy.
        """
        return usable_metric(self.rows, deciding_metric(self.experiment, self.schema))

    @property
    def main_metric(self) -> str:
        """Return the name of the metric that a page shows where it has room for only one."""
        if self.metric:
            return self.metric.name
        return "accuracy" if self.score_series("accuracy") else "loss"

    @cached_property
    def metrics(self) -> dict[str, list[str]]:
        """Map each measured metric to its columns in metrics.csv, those of the test set first."""
        return columns_by_metric(self.rows, self.metric)

    @cached_property
    def best_round(self) -> Row:
        """Return the metrics of the round that the validation sets chose, or an empty dict."""
        if not is_validated(self.rows):
            return {}
        best = best_row(self.rows, deciding_metric(self.experiment, self.schema))
        return best if score_columns(validation_scores(best)) else {}

    def chosen_value(self, column: str) -> float:
        """Return the value of a metrics column in the round that scored best on validation data.

        If no round was picked that way, return the column's last measured value.
        """
        if not self.best_round:
            return self.final_value(column)
        return self.best_round[column] if has_value(self.best_round, column) else math.nan

    @property
    def class_columns(self) -> list[str]:
        """Return the columns that hold the test accuracy of one class each."""
        if not (self.rows and has_class_accuracies(self.rows[0])):
            return []
        return [column for column in self.rows[0] if column.startswith(CLASS_ACCURACY_PREFIX)]

    @property
    def classes(self) -> list[str]:
        """Return the names of the classes in the training data and in the test set."""
        tested = (column.removeprefix(CLASS_ACCURACY_PREFIX) for column in self.class_columns)
        counted = (name for name in self.counts if name != WITHHELD_CLASS)
        return list(dict.fromkeys([*counted, *tested]))

    def series(self, column: str) -> dict[int, float]:
        """Return one column of metrics.csv by round, without the rounds that have no value."""
        return {row["round"]: row[column] for row in self.rows if has_value(row, column)}

    def score_column(self, metric: str) -> str:
        """Return the name of a metric's main column: `test_METRIC`, or else `holdout_METRIC`.

        The holdout column is used if there is no test score, or if clients have personal models.
        The validation column is used if there is no other.
        """
        sources = SCORE_SOURCES[1:] if self.is_personal else SCORE_SOURCES
        columns = (f"{source}_{metric}" for source in sources)
        return next(filter(self.series, columns), f"holdout_{metric}")

    def score_series(self, metric: str) -> dict[int, float]:
        """Return a metric's values by round, on the test set or else on the clients' holdouts."""
        return self.series(self.score_column(metric))

    def final_value(self, column: str) -> float:
        """Return the last measured value in a column of metrics.csv, even if it is NaN."""
        row = next((row for row in reversed(self.rows) if column in row), {})
        return row[column] if has_value(row, column) else math.nan

    def final_score(self, metric: str) -> float:
        """Return a metric's last value, on the test set or else on the clients' holdouts."""
        return self.final_value(self.score_column(metric))

    def score_alone(self, metric: str) -> float:
        """Return the mean score of the models that sites trained only on their own data.

        Each site is weighted by the size of its holdout.
        """
        scores = [
            (site["holdout_samples"], value)
            for site in self.comparison_rows or ()
            if (value := site.get(f"{metric}_alone")) is not None
        ]
        total = sum(size for size, _ in scores)
        return math.fsum(size * value for size, value in scores) / total if total else math.nan

    def bytes_per_update(self) -> float:
        """Return the mean number of bytes that the server received for each aggregated update."""
        updates = sum(self.series("participants").values())
        received = sum(self.series("bytes_up").values())
        return received / updates if received and updates else math.nan

    def recent_scores(self, metric: str, limit: int) -> tuple[str, list[float]]:
        """Return a metric's column, and up to `limit` of its latest values within 1,000 rounds."""
        for source in SCORE_SOURCES:
            column = f"{source}_{metric}"
            if values := [row[column] for row in self.rows[-1000:] if has_value(row, column)]:
                return column, values[-limit:]
        return "", []

    def rounds_to(self, target: float) -> int | None:
        """Return the first round whose accuracy reaches `target`, or None if none does."""
        reached = (row for row in self.rows if (score(row, "accuracy") or 0) >= target)
        return next((row["round"] for row in reached), None)

    @cached_property
    def tables(self) -> dict[str, ResultTable]:
        """Return the run's result tables for display, as far as they exist.

        They hold summary statistics of the columns, regression coefficients and the survival curve.
        """
        tables = result_tables(self.results)
        codes = self.schema.describe_missing_codes() if self.schema else ""
        if codes and (description := tables.get("description")):
            tables["description"] = replace(description, notes=[*description.notes, codes])
        return tables

    def describe_positive(self) -> str:
        """Say which of a table's two classes is positive and, unless chosen, how to change that."""
        if not (self.schema and self.schema.positive_class):
            return ""
        text = self.schema.describe_positive()
        files = self.experiment.files
        if self.schema.target.positive or files.classes or files.schema:
            return text
        other = quote_argument(self.schema.classes[0])
        return f"{text} To make it the other class, start a new run with --positive {other}."

    # Sites and clients

    @cached_property
    def site_names(self) -> list[str]:
        """Return each shard's site name ("" if unknown), or no names if the data has no sites."""
        if not self.has_sites:
            return []
        shards = self.experiment.data.clients
        if self.given_site_names:
            return list(self.given_site_names)
        if self.comparison_rows and len(self.comparison_rows) == shards:
            return [row["site"] for row in self.comparison_rows]
        return [self.events.client_name(shard) for shard in range(shards)]

    @cached_property
    def site_comparison(self) -> SiteComparison | None:
        """Return each site's scores with the federated model and with a model of its own.

        The result is None if the run has no --compare-alone.
        """
        return compare_sites(self.experiment, self.comparison_rows)

    @cached_property
    def never_counted(self) -> dict[str, str]:
        """Return the sites that have contributed nothing to the model, each with the cause."""
        if self.is_centralized or self.withheld:
            return {}  # A baseline trains on every site's data without asking any client.
        rounds = self.outcome.round
        if self.live and not self.live.snapshot.finished:
            rounds += 1  # A site that has not been sampled yet may be in the next round.
        return self.events.never_counted(rounds)

    @cached_property
    def counted_by_round(self) -> dict[int, frozenset[int]]:
        """Return, for each complete round in the event log, the shards whose updates were used."""
        if self.is_centralized or self.withheld:
            return {}
        logged = sorted(self.events.counted_by_round.items())
        return {number: shards for number, shards in logged if number <= self.outcome.round}

    @cached_property
    def update_distances(self) -> dict[int, dict[int, float]]:
        """Return each update's distance from the others (1 is typical), by shard and round."""
        distances: dict[int, dict[int, float]] = {}
        for number, pairs in sorted(self.events.distances_by_round.items()):
            if number <= self.outcome.round:
                for shard, distance in pairs:
                    distances.setdefault(shard, {})[number] = distance
        return dict(sorted(distances.items()))

    @property
    def outlier_counts(self) -> dict[int, int]:
        """Map each shard whose update was ever far from the others to the number of such rounds."""
        counts = {
            shard: sum(distance > OUTLIER_DISTANCE for distance in by_round.values())
            for shard, by_round in self.update_distances.items()
        }
        return {shard: count for shard, count in counts.items() if count}

    # Sentences

    @property
    def score_warnings(self) -> list[str]:
        """Return the run's warnings that its scores may be misleading."""
        sources = {source_of(columns[0]) for columns in self.metrics.values()}
        is_scored = sources - {"train"} or any(map(score_columns, self.rows)) or not self.rows
        unscored = {} if is_scored else {"unscored": UNSCORED_WARNING}
        return list((unscored | self.events.score_warnings).values())

    def describe_outcome(self) -> str:
        """Return a sentence that says how the run ended, and after how many of its rounds."""
        outcome = self.outcome
        progress = self._describe_progress()
        if outcome.is_running:
            return f"Still running, with {progress} done when this report was written."
        cause = f", by {outcome.cause}." if outcome.cause else ". Its process was probably killed."
        return {
            "finished": f"{self._describe_finish()}.",
            "stopped early": f"Stopped early after {progress}, {outcome.cause}.",
            "interrupted": f"Interrupted after {progress}{cause}",
            "failed": f"Failed after {progress}: {outcome.cause}",
        }[outcome.kind]

    def describe_result(self, *, with_planned_rounds: bool = False, for_sites: bool = False) -> str:
        """Return the closing line of a finished run, with its final scores and its epsilon.

        With `with_planned_rounds`, a run that stopped early opens with "Stopped early after 2 of
        9 rounds" instead of "Finished 2 rounds". With `for_sites`, no score is a single site's own.
        """
        text = self._describe_finish()
        if with_planned_rounds and self.outcome.kind == "stopped early":
            text = f"Stopped early after {self._describe_progress()}"
        early_stop = early_stop_reason(self.experiment.schedule, self.rows, self.metric)
        if reason := self.events.stop_reason or early_stop:
            text += f", {reason}"

        last = last_scored_row(self.rows)
        shown = without_single_site_scores if for_sites else dict
        phrases = describe_scores(shown(last), self.metric)
        privacy = self.experiment.privacy
        # After a crash, a running server may know of spending that the last row lacks.
        epsilon = self.live.snapshot.epsilon if self.live else self.rows[-1].get("epsilon")
        if epsilon is not None:
            phrases.append(f"epsilon {epsilon:,.3f} at delta {privacy.dp_delta:g}")
        sentences = [f"{text}: {', '.join(phrases)}." if phrases else f"{text}."]
        if not last:
            sentences.append(UNSCORED_WARNING)
        if privacy.dp_seeded:
            sentences.append(SEEDED_NOISE_NOTE)
        if early_stop and (best := best_row(self.rows, self.metric)) is not last:
            # Without validation, that round's score has been picked on the test set itself.
            best_score = (
                f": {describe_scores(shown(best), self.metric)[0]}" if self.best_round else ""
            )
            sentences.append(f"models/best.safetensors has round {best['round']}{best_score}.")
        if threshold := self.describe_threshold():
            sentences.append(threshold)
        return " ".join(sentences)

    def describe_best_round(self) -> str:
        """Return a sentence that names the best round on the validation sets, or "" if none."""
        if not (best := self.best_round):
            return ""
        validation = validation_scores(best)
        text = f"Round {best['round']} is the best"
        for phrase in describe_scores(validation, self.metric, 1)[:1]:
            text += f", with {phrase}"
        others = {column: value for column, value in best.items() if column not in validation}
        for phrase in describe_scores(others, self.metric, 1)[:1]:
            text += f". It has {phrase}"
        return f"{text}."

    def describe_threshold(self) -> str:
        """Describe the probability threshold for predicting a rare class, or return "" if none."""
        if not (self.schema and (threshold := latest_threshold(self.rows))):
            return ""
        rule = describe_threshold(threshold, self.schema.classes)
        text = f"One class is rare, so a threshold was chosen on the validation rows. {rule}"
        if threshold > 0.5 and not self.experiment.table.positive:
            first = self.schema.classes[0]
            flag = f"--positive {quote_argument(first)}"
            text += f" To count {first} as the positive class, add {flag}."
        return text

    def describe_last_scores(self) -> str:
        """Return a sentence with the latest scores of an unfinished run, or "" if it has none."""
        for row in reversed(self.rows):
            columns = (
                column for column in row if source_of(column) in ("test", "holdout", "sites")
            )
            scores = {column: row[column] for column in columns if has_value(row, column)}
            if phrases := describe_scores(scores, self.metric):
                return f"Last scored in round {row['round']}: {', '.join(phrases)}."
        return ""

    def _describe_finish(self) -> str:
        """Return "Finished 5 rounds", or its counterpart for a regression or boosted trees."""
        if trees := self.results.get("fit", {}).get("trees"):
            return f"Finished with {pluralize(trees, 'tree')}"
        noun = self.experiment.step_noun
        return f"Finished {pluralize(self.outcome.round, noun)}"

    def _describe_progress(self) -> str:
        if self.experiment.is_regression:  # It takes as many iterations as it needs.
            return pluralize(self.outcome.round, "iteration")
        return f"{self.outcome.round:,} of {pluralize(self.experiment.schedule.rounds, 'round')}"


def _was_simulated(
    experiment: Experiment, checkpoint: Checkpoint, events: ParticipationRecord
) -> bool:
    """Return whether a run was a simulation, and did not have real clients.

    Older versions of fedloom did not store this, so for their runs it is inferred from the event
    log.
    """
    if checkpoint.notes.get(SIMULATED_NOTE) or experiment.baseline.centralised:
        return True
    has_only_virtual_clients = bool(events.counted_by_round) and not events.has_real_clients
    return experiment.data.defaults_version == 1 and has_only_virtual_clients
