"""Signs of trouble in training, each with the setting to try."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.settings import Experiment
from ..coordination.events import Event, Events

PATIENCE = 5  # rounds for which a symptom must last; the first ones are always poor
NOISE_CURE = "Noise may drown the updates: try more clients in a round, or a lower --dp-clip."


class Hints:
    """Each hint is given once."""

    def __init__(self, experiment: Experiment, classes: int, events: Events) -> None:
        self._experiment, self._classes, self._events = experiment, classes, events
        self._given: set[str] = set()
        events.listeners.append(self._on_event)

    def review(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Look at the first and the latest rounds."""
        first, last = rows[0], rows[-1]
        if not last["largest_weight"] < 100 * max(first.get("largest_weight", 1), 1) or (
            not last.get("test_loss", 0) < 100 * max(first.get("test_loss", 1), 1)
        ):
            self._explosion()
        recent = [row for row in rows[-PATIENCE:] if "test_accuracy" in row]
        if last["round"] < PATIENCE or not (recent and self._classes):
            return
        accuracies = [row["test_accuracy"] for row in recent]
        near_chance = 1 / self._classes + 0.05
        climbing = accuracies[0] < near_chance or accuracies[-1] > accuracies[0] + 0.05
        if max(accuracies) < near_chance:
            lr = self._experiment.training.lr
            # Steps that are too large kill the units, and leave large weights behind.
            if self._experiment.privacy.dp != "none":
                cure = NOISE_CURE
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

    def _on_event(self, event: Event) -> None:
        if event.facts.get("fault") == "exploded":
            self._explosion()

    def _explosion(self) -> None:
        if self._experiment.privacy.dp != "none":  # Clipped updates cannot explode.
            self._give("stall", f"the weights are running away. {NOISE_CURE}")
            return
        lr = self._experiment.training.lr / 10
        self._give("explosion", f"updates are exploding. Try --lr {lr:g}, or --grad-clip 5.")

    def _give(self, symptom: str, text: str) -> None:
        if symptom not in self._given:
            self._given.add(symptom)
            self._events.say("hint", f"Hint: {text}", symptom=symptom)
