"""Detect signs that training is going badly, and tell the user which setting to try.

A *hint* is advice about training, such as a lower learning rate. A *warning* says that the scores
mean less than they seem to, and is repeated on the dashboard and in the report for as long as it
applies.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.advice import (
    Change,
    advise,
    against_attack,
    higher,
    lower,
    more_clients,
    set_to,
    turn_on,
)
from ...common.deciding_metric import deciding_metric
from ...common.docker_compose import flags_to_variables
from ...common.events import Event, EventBus
from ...common.messages import EvaluateResponse
from ...common.metric_info import metric_info
from ...common.privacy.mechanisms import privacy_of
from ...common.privacy.small_counts import MIN_ROWS_TO_SHARE
from ...common.tasks.data import ServerData
from ...common.tasks.task import Task
from ...common.text import format_list, pluralize
from ..coordination.participation_record import DUPLICATE_DATA, ParticipationRecord
from .scores import (
    CLASS_ACCURACY_PREFIX,
    MAX_EXTRA_METRICS,
    SCORE_SOURCES,
    VALIDATION_SAMPLES,
    column_title,
    score,
    score_columns,
    usable_metric,
)

SYMPTOM_ROUNDS = 5  # How long poor accuracy must last. The first rounds are always poor.
MAX_START_ROUNDS = 25  # The longest that a slow start is waited for, unless the loss is falling.
MIN_LOSS_FALL = 0.01  # The share by which a loss must fall in SYMPTOM_ROUNDS to count as falling.
MAX_SHARE_SET_ASIDE = 0.5  # No hint advises a larger holdout or validation set than this.
IID_ALPHA = 100  # From here on, the Dirichlet partition is almost IID.
LOSS_GROWTH = 1.5  # A run has diverged if it ends with this many times its first loss.
SCORING_ADVICE = "Give it a test set, or let each site score for itself on a test set of its own."

Rows = Sequence[Mapping[str, Any]]


class TrainingHints:
    """Checks a run's metrics and events, and publishes each hint or warning at most once."""

    def __init__(
        self,
        task: Task,
        data: ServerData,
        events: EventBus,
        undefined: dict[str, str],
        record: ParticipationRecord,
    ) -> None:
        """Start with no hints or warnings given.

        The evaluator fills `undefined` with the reason why a metric, such as AUC, has no value.
        `record` holds the warnings that pages show, including those from before a restart.
        """
        self._record = record
        self._found: dict[str, str] = {}  # The warnings that apply to the round in progress.
        self._experiment = task.experiment
        self._task = task
        self._data = data
        self._undefined = undefined
        self._events = events
        self._num_classes = len(data.classes)
        self._validates = bool(task.experiment.data.validation) and not task.experiment.fit.is_exact
        self._published: set[str] = set()

    def check_rounds(self, rows: Rows) -> None:
        """Look for signs of bad training, such as divergence, in the rounds' metrics so far."""
        is_sgd = not self._experiment.fit.is_exact  # The advice on learning rates is for SGD.
        if is_sgd:
            self._check_divergence(rows)
        self._check_scoring_setup()
        self._check_custom_code(rows)
        self._check_deciding_metric(rows)
        self._check_validation(rows[-1])
        self._check_majority_class(rows[-1])
        if is_sgd:
            self._check_accuracy(rows)
        if is_sgd and rows[-1]["round"] == self._experiment.schedule.rounds:
            self._check_final_loss(rows)
        if score_columns(rows[-1]):  # A round without scores cannot show that a fault is gone.
            self._revise_warnings()
        self._found = {}

    def check_holdout_metrics(self, defined: Mapping[str, int], sites: int) -> None:
        """Warn about metrics that some sites, or all of them, did not compute on their holdouts.

        Args:
            defined: For each metric that any site reported, how many sites had a value for it.
            sites: How many sites scored the model.
        """
        for name, number in defined.items():
            if number < sites:
                lacking = f"{sites - number:,} of {pluralize(sites, 'site')}"
                label = metric_info(name).label
                effect = "That score is the mean over the other sites."
                if not number:
                    effect = f"So there is no holdout {label}."
                self._warn(
                    f"undefined {name}",
                    f"{label} has no value on the holdout of {lacking}, which may have only one "
                    f"class, or a NaN. {effect}",
                )
        if sites and not self._data.test:
            advice = "Name it in each site's metrics too, or give the server a test set."
            for name in self._task.metrics:
                if name not in defined:
                    self._warn_unused(name, advice)

    def check_scorer_count(self, asked: int, ready: int) -> None:
        """Warn if the model is scored on the held-out data of only a sample of the clients.

        `asked` is the number of clients that score it, and `ready` is the number that could.
        """
        if asked < ready:
            self._warn(
                "few scorers",
                f"only the same {asked:,} of {ready:,} clients score the model, so the holdout "
                "scores are those of a sample.",
            )

    def warn_withheld(
        self, responses: Sequence[EvaluateResponse], *, is_masked: bool, has_pooled: bool
    ) -> None:
        """Warn that sites have kept some scores private, because the scores cover too few rows.

        Args:
            responses: Each site's scores on its held-out data.
            is_masked: Whether scores that need counts by class, such as AUC, were to be computed
                for all sites together by secure aggregation.
            has_pooled: Whether any such score could be computed.
        """
        sites = pluralize(len(responses), "site")
        advice = self._holdout_advice()
        if self._data.clients_report_counts:  # A simulated site has no terminal of its own.
            advice = f"Each site sees its own scores. {advice}"
        if silent := sum(bool(each.withheld) and not each.samples for each in responses):
            effect = "The holdout scores leave those sites out."
            if silent == len(responses):
                effect = "So the run has no holdout scores."
            self._warn(
                "withheld scores",
                f"the scores of {silent:,} of {sites} are withheld, as a holdout has fewer than "
                f"{MIN_ROWS_TO_SHARE} rows. {effect} {advice}",
            )
        if partial := [each.withheld for each in responses if each.withheld and each.samples]:
            names = _list_metrics(sorted(set().union(*partial)))
            few = f"a class has fewer than {MIN_ROWS_TO_SHARE} rows"
            text = (
                f"{len(partial):,} of {sites} withheld {names}, as {few} in the holdout. Those "
                "scores and any calibration leave these sites out."
            )
            if is_masked:
                text = (
                    f"the holdouts give no {names}, as {few} in all of them together, or only "
                    "one site has a holdout."
                )
            if not (is_masked and has_pooled):
                self._warn("withheld classes", f"{text} {advice}")

    def warn_small_holdouts(self, names: Sequence[str], small: int, sites: int) -> None:
        """Warn that the metrics `names` leave out `small` sites with very few held-out rows.

        These metrics are computed from counts that are summed over all sites. A site with a very
        small holdout sends no counts, because they would reveal its rows.
        """
        self._warn(
            "small holdouts",
            f"{small:,} of {pluralize(sites, 'site')} hold out fewer than {MIN_ROWS_TO_SHARE} "
            f"rows, and so are left out of the holdouts' {_list_metrics(names)}. "
            f"{self._holdout_advice()}",
        )

    def _holdout_advice(self) -> str:
        """Return advice for a run whose holdouts are too small for some scores."""
        changes = [higher("holdout", MAX_SHARE_SET_ASIDE)]
        if not self._data.test:
            changes.append(turn_on("test_data", "a test set on the server (--test-data)"))
        return advise(self._experiment, *changes)

    def on_event(self, event: Event) -> None:
        """Give a hint when an event says that an update was refused for its size."""
        fault = event.fields.get("fault")
        has_noise = privacy_of(self._experiment).adds_noise
        if fault == "oversized" and not self._num_classes and not has_noise:
            self._hint(
                "oversized",
                "a weight has passed max_weight. Large targets, such as prices, need large "
                "weights: divide the targets, or raise --max-weight.",
            )
        elif fault in ("exploded", "oversized"):
            self._hint_divergence()

    def _check_divergence(self, rows: Rows) -> None:
        """Give a hint if the largest weight or the test loss has grown a hundredfold."""
        first, last = rows[0], rows[-1]
        # A regression on large targets needs large weights, so a falling loss excuses them.
        first_train_loss = rows[min(1, len(rows) - 1)].get("train_loss", 0)
        is_fitting = not self._num_classes and last.get("train_loss", math.inf) <= first_train_loss
        # Both comparisons are negated, so that a NaN in the last row counts as divergence.
        weights_grew = not last["largest_weight"] < 100 * max(first.get("largest_weight", 1), 1)
        loss_limit = 100 * max(abs(first.get("test_loss", 1)), 1)
        loss_grew = not last.get("test_loss", 0) < loss_limit and not math.isnan(loss_limit)
        if (weights_grew and not is_fitting) or loss_grew:
            self._hint_divergence()

    def _check_final_loss(self, rows: Rows) -> None:
        """Give a hint if a run ends with a much higher loss than it began with.

        A model that overfits, or whose clients drift apart, still has a falling training loss, and
        gets no such hint.
        """
        last = rows[-1]
        columns = (f"{source}_loss" for source in (*SCORE_SOURCES, "train"))
        if not (column := next((column for column in columns if column in last), "")):
            return
        start = next(row[column] for row in rows if column in row)
        if column not in rows[0] and self._num_classes and not self._task.is_custom:
            start = math.log(self._num_classes)  # The cross-entropy of an untrained classifier.
        first_train_loss = math.inf if last is rows[1] else rows[1].get("train_loss", 0)
        is_learning = last.get("train_loss", math.inf) < min(start, first_train_loss)
        if 0 < LOSS_GROWTH * start < last[column] and not is_learning:
            loss = metric_info("loss")
            self._hint_divergence(
                f"the {column_title(column)} has risen from {loss.format(start)} to "
                f"{loss.format(last[column])}"
            )

    def _check_scoring_setup(self) -> None:
        """Warn if nothing scores the model, or if scoring may not match a custom fit()."""
        task = self._task
        if not (self._data.test or self._experiment.receives_scores or self._validates):
            advice = SCORING_ADVICE
            if self._experiment.data.holdout:
                advice = "The privacy settings keep the holdout scores at the sites."
                if self._data.clients_report_counts:
                    advice += " Each site sees its own."
                advice += " For scores on the server, give it --test-data."
            self._warn("unscored", f"nobody scores the model for the server. {advice}")
            if task.is_custom:
                for name in task.metrics:
                    self._warn_unused(name, "Give the server a test set.")
        elif task.fit and not (task.evaluate or task.training_step or task.loss):
            self._warn(
                "plain scores",
                "the scores are those of the model on the data as it is, with the default loss. If "
                "fit does anything else to a batch, give evaluate.",
            )

    def _check_custom_code(self, rows: Rows) -> None:
        """Warn if a user's metric is NaN, or if the first round left the model unchanged."""
        last = rows[-1]
        if self._task.is_custom:
            for column in score_columns(last):
                if column.startswith("test_") and math.isnan(last[column]):
                    cause = self._undefined.get(column.removeprefix("test_"), "it is NaN")
                    text = f"{column_title(column)} has no value in round {last['round']}"
                    self._warn(column, f"{text}: {cause.rstrip('.')}.")
        is_unchanged = last["model_sha256"] == rows[0]["model_sha256"]
        is_first_of_sgd = len(rows) == 2 and not self._experiment.fit.is_exact
        was_idle = "idle" in self._record.score_warnings
        if is_unchanged and (was_idle or (is_first_of_sgd and last.get("samples"))):
            advice = "If you give fit, it must change the model that it is given, in place."
            self._warn("idle", f"round 1 has not changed the model. {advice}")

    def _check_deciding_metric(self, rows: Rows) -> None:
        """Warn if the metric that picks the best round, such as AUC, has no value so far."""
        metric = deciding_metric(self._experiment, self._task.spec.schema)
        is_scored = rows[-1]["round"] and score(rows[-1], "loss") is not None
        ranks_rounds = not self._experiment.fit.is_exact
        if metric and ranks_rounds and is_scored and usable_metric(rows, metric) != metric:
            self._warn(
                "no metric",
                f"{metric_info(metric.name).label} has no value so far. Until it has one, the loss "
                "decides the best round and --patience. Score on more data, or choose another "
                "--metric.",
            )

    def _check_validation(self, row: Mapping[str, Any]) -> None:
        """Warn if the clients' validation data gives no score for picking the best round."""
        schedule = self._experiment.schedule
        if not (row["round"] and VALIDATION_SAMPLES in row):
            return
        metric = deciding_metric(self._experiment, self._task.spec.schema)
        advice = advise(self._experiment, higher("validation", MAX_SHARE_SET_ASIDE))
        if not row[VALIDATION_SAMPLES] and (schedule.patience or not self._task.spec.schema):
            self._warn(
                "no validation",
                f"round {row['round']} has no validation score, which takes {MIN_ROWS_TO_SHARE} "
                "samples at a site. Until a round has one, the last counts as the best, and "
                f"--patience stops nothing. {advice}",
            )
        elif metric and schedule.metric and f"validation_{metric.name}" not in row:
            self._warn(
                "no metric",
                f"{metric_info(metric.name).label} has no value on the validation sets. Until it "
                f"has one, their loss decides the best round and --patience. {advice}",
            )

    def _check_majority_class(self, row: Mapping[str, Any]) -> None:
        """Give a hint if accuracy is high while balanced accuracy is at chance."""
        if not self._num_classes or row["round"] <= 1:
            return
        is_at_chance = (score(row, "balanced_accuracy") or 1) < 1 / self._num_classes + 0.02
        if is_at_chance and (score(row, "accuracy") or 0) > 0.8:
            self._hint(
                "rare",
                "the model nearly always answers the most common class, so its accuracy says "
                "little. Look at the balanced accuracy or the AUC instead. With two classes, "
                "`fedloom predict --threshold` can give the rare one more often.",
            )

    def _check_accuracy(self, rows: Rows) -> None:
        """Give a hint if test accuracy stays near chance, or some classes are never predicted."""
        recent = [row for row in rows[-SYMPTOM_ROUNDS:] if "test_accuracy" in row]
        if not (recent and self._num_classes) or self._may_be_starting(rows):
            return
        accuracies = [row["test_accuracy"] for row in recent]
        near_chance = 1 / self._num_classes + 0.05
        is_improving = accuracies[0] < near_chance or accuracies[-1] > accuracies[0] + 0.05
        if max(accuracies) < near_chance:
            advice = self._stall_advice(rows[0], rows[-1], recent[-1])
            self._hint("stall", f"accuracy has stalled near chance. {advice}")
        elif not is_improving and all(row.get("test_classes_never_predicted") for row in recent):
            names = ", ".join(
                f"class {column.removeprefix(CLASS_ACCURACY_PREFIX)}"
                for column, accuracy in recent[-1].items()
                if CLASS_ACCURACY_PREFIX in column and not accuracy
            )
            advice = advise(self._experiment, *self._against_skew(), *self._more_steps())
            self._hint(
                "classes",
                f"some classes are never predicted (the accuracy is 0% on {names}). Too few "
                f"sampled clients may hold them. {advice}",
            )

    def _may_be_starting(self, rows: Rows) -> bool:
        """Return whether it is too early to call a poor accuracy a fault.

        Many small clients start slowly, so a run gets half of its rounds to leave chance behind.
        Weights that have doubled show that it has moved, and then the first few rounds are enough.
        """
        number, rounds = rows[-1]["round"], self._experiment.schedule.rounds
        # Adaptive clipping spends its first rounds on finding the clipping norm.
        adapts_clip = self._experiment.privacy.dp_clip_quantile
        grace_rounds = 3 * SYMPTOM_ROUNDS if adapts_clip else SYMPTOM_ROUNDS
        if _weights_doubled(rows[0], rows[-1]):
            return bool(number < min(grace_rounds, rounds))
        if number < max(grace_rounds, min(rounds / 2, MAX_START_ROUNDS)):
            return True
        losses = [row["test_loss"] for row in rows[-SYMPTOM_ROUNDS:] if "test_loss" in row]
        is_falling = len(losses) > 1 and losses[-1] < (1 - MIN_LOSS_FALL) * losses[0]
        return is_falling and number < rounds

    def _stall_advice(
        self, first: Mapping[str, Any], last: Mapping[str, Any], last_scored: Mapping[str, Any]
    ) -> str:
        """Return advice, such as a lower learning rate, for a run whose accuracy stays near chance.

        It is based on the metrics of the first, the last and the last scored round.
        """
        experiment = self._experiment
        if privacy_of(experiment).adds_noise:
            return self._noise_advice()
        # Steps that are too large kill the ReLU units, and leave large weights behind.
        if _weights_doubled(first, last):
            return f"The steps look too large. {self._lr_advice(0.1)}"
        test_loss = last_scored.get("test_loss", math.nan)  # A user's evaluate need not give one.
        if last.get("train_loss", math.inf) < test_loss / 2:
            advice = advise(experiment, *self._against_skew(), higher("rounds"))
            return f"Each client learns its own data, but their average does not. {advice}"
        return f"The weights barely move. {self._lr_advice(10, *self._more_steps())}"

    def _lr_advice(self, factor: float, *others: Change) -> str:
        """Return advice to multiply the learning rate by `factor`, wherever that rate is set."""
        if self._task.fit:
            return f"Try a {'lower' if factor < 1 else 'higher'} learning rate in fit."
        return advise(
            self._experiment, set_to("lr", self._experiment.training.lr * factor), *others
        )

    def _against_skew(self) -> list[Change]:
        """Return the changes that give a round a more even mix of the classes."""
        changes = more_clients(self._experiment)
        if self._data.partition and not self._data.site_names:  # Only then does alpha split it.
            changes.append(higher("alpha", IID_ALPHA))
        return changes

    def _more_steps(self) -> list[Change]:
        """Return the change that lets a client take more steps in a round."""
        return [higher("local_steps" if self._experiment.training.local_steps else "local_epochs")]

    def _noise_advice(self) -> str:
        experiment = self._experiment
        if privacy_of(experiment).protects_records:
            changes = [higher("batch_size"), Change("lr", "another --lr", bool)]
            changes += [higher("dp_epsilon"), lower("dp_noise_multiplier")]
        else:
            changes = more_clients(experiment)
            if not experiment.privacy.dp_clip_quantile:  # That sets the clipping norm itself.
                changes.append(lower("dp_clip"))
        return f"The noise may be larger than the updates. {advise(experiment, *changes)}"

    def _hint_divergence(self, sign: str = "") -> None:
        """Give the hint for a run that diverges. `sign` says what shows that."""
        if privacy_of(self._experiment).adds_noise:
            # Clipped updates cannot explode, so the cause is the noise.
            self._hint("stall", f"{sign or 'the weights keep growing'}. {self._noise_advice()}")
            return
        advice = self._lr_advice(0.1)
        if self._task.fit:
            advice += " Or look for a NaN in that site's data."
        if not (sign and "stall" in self._published):
            self._hint("explosion", f"{sign or 'updates are exploding'}. {advice}")

    def _hint(self, symptom: str, text: str) -> None:
        is_attacked = self._experiment.attack.attack != "none"
        if is_attacked and symptom in ("stall", "explosion", "classes"):
            symptom = "attack"
            text = f"the attack is working. {against_attack(self._experiment)}"
        if symptom not in self._published:
            self._published.add(symptom)
            self._events.emit("hint", f"Hint: {text}".strip(), symptom=symptom)

    def _warn_unused(self, metric: str, advice: str) -> None:
        self._warn(f"unused {metric}", f"nobody computes the server's metric {metric}. {advice}")

    def _revise_warnings(self) -> None:
        """Publish which warnings have changed since they were given, and which no longer apply.

        The event has no text, so a warning that comes and goes does not fill the terminal.
        """
        shown = self._record.score_warnings
        withdrawn = {symptom: "" for symptom in shown if not symptom.startswith(DUPLICATE_DATA)}
        current = withdrawn | self._found
        if changed := {key: text for key, text in current.items() if text != shown.get(key)}:
            self._events.emit("revision", "", warnings=changed)

    def _warn(self, symptom: str, text: str) -> None:
        text = f"Warning: {text}".strip()
        self._found[symptom] = flags_to_variables(text)  # As the event has it.
        if symptom not in self._published:
            self._published.add(symptom)
            self._events.emit("warning", text, about="scores", symptom=symptom)


def _weights_doubled(first: Mapping[str, Any], last: Mapping[str, Any]) -> bool:
    return bool(last["largest_weight"] > 2 * first.get("largest_weight", math.inf))


def _list_metrics(names: Sequence[str]) -> str:
    return format_list((metric_info(name).label for name in names), MAX_EXTRA_METRICS)
