"""Signs of trouble in training, each with the setting to try."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.settings import Experiment
from ...common.tables.schema import FEWEST_ROWS
from ...common.tasks.problem import Problem
from ...common.text import count
from ..coordination.events import Event, Events
from .scores import names_in, score

PATIENCE = 5  # rounds for which a symptom must last; the first ones are always poor
NOISE_CURE = "Noise may drown the updates: try more clients in a round, or a lower --dp-clip."
RECORD_CURE = "Under record dp, try a larger --batch-size or --dp-epsilon, or another --lr."
SCORING_CURE = "Give it a test set, or let each site score for itself on a test set of its own."


class Hints:
    """Each hint is given once."""

    def __init__(self, experiment: Experiment, problem: Problem, events: Events) -> None:
        self._experiment, self._problem, self._events = experiment, problem, events
        self._classes = len(problem.classes)
        self._given: set[str] = set()

    def review(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Look at the first and the latest rounds."""
        first, last = rows[0], rows[-1]
        # Large targets need large weights. Those are no fault while the loss is lower than it was.
        earliest = rows[min(1, len(rows) - 1)].get("train_loss", 0)
        learns = not self._classes and last.get("train_loss", math.inf) <= earliest
        grown = not last["largest_weight"] < 100 * max(first.get("largest_weight", 1), 1)
        most = 100 * max(abs(first.get("test_loss", 1)), 1)
        if (grown and not learns) or not (last.get("test_loss", 0) < most or math.isnan(most)):
            self._explosion()
        self._review_own_code(rows)
        balanced = score(last, "balanced_accuracy") or 1
        is_blind = self._classes and balanced < 1 / self._classes + 0.02
        if is_blind and last["round"] > 1 and (score(last, "accuracy") or 0) > 0.8:
            self._give(
                "rare",
                "the model nearly always answers the most common class, so its accuracy says "
                "little. Go by AUC, and by the probabilities that predict gives.",
            )
        recent = [row for row in rows[-PATIENCE:] if "test_accuracy" in row]
        searching = 2 * PATIENCE * bool(self._experiment.privacy.dp_clip_quantile)
        if last["round"] < PATIENCE + searching or not (recent and self._classes):
            return
        accuracies = [row["test_accuracy"] for row in recent]
        near_chance = 1 / self._classes + 0.05
        climbing = accuracies[0] < near_chance or accuracies[-1] > accuracies[0] + 0.05
        if max(accuracies) < near_chance:
            lr = self._experiment.training.lr
            # Steps that are too large kill the units, and leave large weights behind.
            if self._experiment.privacy.dp != "none":
                cure = self._noise_cure
            elif last["largest_weight"] > 2 * first.get("largest_weight", math.inf):
                cure = f"The steps look too large: try --lr {lr / 10:g}."
            elif last.get("train_loss", math.inf) < recent[-1]["test_loss"] / 2:
                cure = "Clients learn, and their mean does not: try a higher --fraction or --alpha."
            else:
                cure = f"The weights barely move: try --lr {lr * 10:g}, or more --local-epochs."
            self._give("stall", f"accuracy has stalled near chance. {cure}")
        elif not climbing and all(row.get("test_classes_never_predicted") for row in recent):
            prefix = "test_accuracy_"
            scores = {n.removeprefix(prefix): v for n, v in recent[-1].items() if prefix in n}
            names = ", ".join(name for name, score in scores.items() if not score)
            self._give(
                "classes",
                f"some classes are never predicted (never right: {names}). Too few sampled clients "
                "may hold them: try a higher --fraction or --alpha, or more --local-epochs.",
            )

    def review_holdouts(self, defined: Mapping[str, int], sites: int) -> None:
        """`defined` says of each score that a site has named how many sites had a value for it."""
        for name, number in defined.items():
            if number < sites:
                lacking = f"{sites - number:,} of {count(sites, 'site')}"
                self._warn(
                    f"undefined {name}",
                    f"{name} has no value on the holdout of {lacking}, which may have one class, "
                    f"or a NaN. holdout_{name} is the mean over the others, and all other scores "
                    "count.",
                )
        for name in self._problem.task.metrics if sites and not self._problem.test else ():
            if name not in defined:
                self._unused(
                    name, "Name it in each site's metrics too, or give the server a test set."
                )

    def review_scorers(self, asked: int, ready: int) -> None:
        if asked < ready:
            self._warn(
                "few scorers",
                f"only the same {asked:,} of {ready:,} clients score the model, so the holdouts' "
                "figures are those of a sample.",
            )

    def review_small_holdouts(self, names: Sequence[str], small: int, sites: int) -> None:
        """Counts from so few rows would give those rows away, so a site sends none."""
        self._warn(
            "small holdouts",
            f"{small:,} of {count(sites, 'site')} hold out fewer than {FEWEST_ROWS} rows, and so "
            f"are left out of the holdouts' {' and '.join(names)}. Raise --holdout, or give "
            "--test-data.",
        )

    def _review_own_code(self, rows: Sequence[Mapping[str, Any]]) -> None:
        problem, last = self._problem, rows[-1]
        if not (problem.test or self._experiment.hears_scores):
            cure = (
                "Each site scores it for itself." if self._experiment.data.holdout else SCORING_CURE
            )
            self._warn("unscored", f"nobody scores the model for the server. {cure}")
            for name in problem.task.metrics if problem.task.is_own else ():
                self._unused(name, "Give the server a test set.")
        elif problem.task.fit and not (
            problem.task.evaluate or problem.task.training_step or problem.task.loss
        ):
            self._warn(
                "plain scores",
                "the scores are those of the model on the data as it is, with the default loss. If "
                "fit does anything else to a batch, give evaluate.",
            )
        for name in names_in(last) if problem.task.is_own else ():
            if name.startswith("test_") and math.isnan(last[name]):
                why = problem.undefined.get(name.removeprefix("test_"), "it is NaN").rstrip(".")
                self._warn(name, f"{name} has no value in round {last['round']}: {why}.")
        if (
            len(rows) == 2
            and last["model_sha256"] == rows[0]["model_sha256"]
            and last.get("samples")
        ):
            cure = "If you give fit, it must change the model that it is given, in place."
            self._warn("idle", f"round 1 has not changed the model. {cure}")

    def _unused(self, metric: str, cure: str) -> None:
        self._warn(f"unused {metric}", f"nobody computes the server's metric {metric}. {cure}")

    def _warn(self, symptom: str, text: str) -> None:
        if symptom not in self._given:
            self._given.add(symptom)
            self._events.say("warning", f"Warning: {text}", about="scores", symptom=symptom)

    def hear(self, event: Event) -> None:
        fault = event.facts.get("fault")
        if fault == "oversized" and not self._classes and self._experiment.privacy.dp == "none":
            self._give(
                "oversized",
                "a weight has passed max_weight. Large targets, such as prices, need large "
                "weights: divide the targets, or raise --max-weight.",
            )
        elif fault in ("exploded", "oversized"):
            self._explosion()

    def _explosion(self) -> None:
        if self._experiment.privacy.dp != "none":  # Clipped updates cannot explode.
            self._give("stall", f"the weights are running away. {self._noise_cure}")
            return
        cure = f"Try --lr {self._experiment.training.lr / 10:g} or less."
        if self._problem.task.fit:
            cure = "Look for a NaN in that site's data, or lower the learning rate in fit."
        self._give("explosion", f"updates are exploding. {cure}")

    @property
    def _noise_cure(self) -> str:
        return RECORD_CURE if self._experiment.privacy.dp == "record" else NOISE_CURE

    def _give(self, symptom: str, text: str) -> None:
        if (
            symptom in ("stall", "explosion", "classes")
            and self._experiment.attack.attack != "none"
        ):
            symptom, text = "attack", "the attack is working. Try another --aggregator."
        if symptom not in self._given:
            self._given.add(symptom)
            self._events.say("hint", f"Hint: {text}", symptom=symptom)
