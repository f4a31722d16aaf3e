"""Settings of the training: a client's local training, and the rounds of the federation."""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ..traits import PartTraits, Trait
from .group import Count, SettingsGroup, ignored_unless


class TrainingSettings(SettingsGroup):
    """Settings of the training that one client does on its own shard in one round."""

    title = "Local training"

    local_epochs: Count = 1
    """How many passes over its shard a client makes in a round."""
    local_steps: Count | None = None
    """End a client's round after this many steps, even if `local_epochs` are not done. Unset: no
    limit, or 10 with `chat` unless `local_epochs` is given."""
    batch_size: Count = 64
    """The number of samples in one training step. The default is 16 for a table and for the sites'
    own images, and 32, 16 or 8 for a set of fewer than 10,240 images, such as digits."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """The clients' optimizer, whose state is reset in each round. With `pretrained` the default is
    adamw, except when only the head of an image model is trained."""
    lr: Annotated[float, Field(gt=0, le=1e30)] = 0.01
    """The clients' learning rate. For a table the default is 0.05. For trees it scales each new
    tree, and the default is 0.1."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The clients' SGD momentum. Its buffer starts from zero in each round."""
    weight_decay: Annotated[float, Field(ge=0, le=1e30)] = 0.0
    """The L2 penalty in the clients' optimizer."""
    grad_clip: Annotated[float, Field(gt=0)] | None = None
    """Clip each step's gradient to at most this L2 norm. Unset: no clipping, or 1 for a table."""
    augment: bool = False
    """Crop each image at random after padding it by reflection, and flip half of the images."""
    flip: bool = False
    """Flip half of the images from left to right, without cropping them."""
    shift: Annotated[int, Field(ge=0, le=64)] = 0
    """Move each image at random by up to this many pixels in each direction."""
    normalize: bool = True
    """Give each channel mean 0 and standard deviation 1. Otherwise pixels run from 0 to 1."""
    shuffle: bool = True
    """Shuffle the samples before each epoch."""
    even_batches: bool = False
    """Split an epoch of images into batches of equal size, so that the last one is not tiny."""
    adjust_logits: bool = False
    """When training on images, add the logarithm of the client's class frequencies to the logits,
    so that the model does not have to learn those frequencies."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """With bf16, training runs under autocast. Weights, sums and scoring keep their precision."""

    def steps_in_round(self, batches_per_epoch: int) -> int:
        """Return the number of steps in one round of a client that has this many batches."""
        steps = self.local_epochs * batches_per_epoch
        return min(steps, self.local_steps or steps)

    def samples_in_round(self, samples: int) -> int:
        """Return how many samples a client trains on in a round, given the size of its data.

        A sample counts again in each epoch.
        """
        seen = self.local_epochs * samples
        return min(seen, self.local_steps * self.batch_size) if self.local_steps else seen

    @property
    def augments(self) -> bool:
        """Return whether the images are changed at random during training."""
        return bool(self.augment or self.flip or self.shift)

    def parts(self) -> Iterator[PartTraits]:
        """Declare which options the optimizer, and choices such as `precision`, exclude."""
        if self.optimizer != "sgd":
            yield PartTraits(
                f"optimizer {self.optimizer}",
                traits={Trait.NON_SGD_OPTIMIZER},
                ignores={"momentum": "Use sgd."},
            )
        if self.augment:
            reason = "augment flips and shifts already. Give it, or flip and shift."
            yield PartTraits("augment", ignores={"flip": reason, "shift": reason})
        if self.even_batches:
            yield PartTraits("even_batches", traits={Trait.SETS_BATCH_SIZES})
        if self.adjust_logits:
            yield PartTraits("adjust_logits", traits={Trait.USES_CLASS_FREQUENCIES})
        if self.precision != "fp32":
            yield PartTraits(f"precision {self.precision}", traits={Trait.REDUCED_PRECISION})


def _parse_fraction_changes(text: str) -> list[tuple[int, float]]:
    """Parse changes in the share of clients sampled, such as "50:0.6,80:1".

    The result is (round, fraction) pairs, sorted by round.
    """
    try:
        pairs = [entry.split(":") for entry in text.split(",")]
        changes = sorted((int(number), float(fraction)) for number, fraction in pairs)
        rounds_are_distinct = len(dict(changes)) == len(changes)
        are_in_range = all(number >= 0 and 0 < fraction <= 1 for number, fraction in changes)
        if rounds_are_distinct and are_in_range:
            return changes
    except ValueError:
        pass
    raise ValueError("should be ROUND:FRACTION, like 50:0.6, or several with commas between")


def _normalize_fraction_changes(text: str) -> str:
    return ",".join(f"{number}:{fraction}" for number, fraction in _parse_fraction_changes(text))


def _check_metric_syntax(text: str) -> str:
    if not re.fullmatch(r"\w{1,40}(:max|:min)?", text):
        raise ValueError("should be a metric's name, like auc, or NAME:max or NAME:min")
    return text


class SeedSettings(SettingsGroup):
    """The random seed, as a group of its own for commands that split data but do not train."""

    title = "Seed"

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42
    """The random seed for the shards, the initial weights, the sampling of clients and the order
    of batches."""


class RoundSettings(SeedSettings):
    """Settings of the rounds: how many there are, who takes part, and when to evaluate or stop."""

    title = "Rounds"

    recipe: Literal["fast", "best"] | None = None
    """A preset of defaults for images: fast learns more in the same time, and best reaches a higher
    accuracy in far more time. Any setting that you give overrides the recipe's, but the
    defaults in a run's config.toml do not."""
    rounds: Count = 20
    """How many rounds to train. Raise it to extend a finished run. For trees the default is
    100."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of the ready clients that is sampled in each round. For sites that each have their
    own data, the default is 1."""
    fraction_after: Annotated[str, AfterValidator(_normalize_fraction_changes)] | None = None
    """Change `fraction` during the run: 50:0.6 means 0.6 after round 50. Separate several changes
    with commas."""
    clients_per_round: Count | None = None
    """Sample this many clients in each round, whatever `fraction` is."""
    client_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The probability that a sampled client is treated as lost in a round."""
    select: Literal["uniform", "loss"] = "uniform"
    """How clients are sampled. loss draws twice as many as needed, and takes those whose last
    training loss was highest."""
    buffer: Count | None = None
    """End a round as soon as this many updates have arrived. Slower clients keep training, and
    their updates count in a later round."""
    speed_spread: Annotated[float, Field(ge=0, le=10)] | None = None
    """In a simulation, give the clients different speeds: this is the standard deviation of the
    logarithm of their training times. The run then keeps a simulated clock."""
    min_clients: Count | None = None
    """The minimum number of valid updates in a round. Unset: 2, or 1 in a run of one client, or 3
    with secure aggregation, or as many as a robust aggregator needs."""
    lr_schedule: Literal["step", "cosine"] = "step"
    """How `lr` falls from round to round: in steps of `lr_decay`, or along half a cosine to 0."""
    lr_horizon: Count | None = None
    """How many rounds the cosine schedule lasts. A run cannot be extended past them. Unset:
    `rounds`."""
    lr_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Multiply `lr` by this, such as 0.8, after every `lr_decay_every` rounds."""
    lr_decay_every: Count = 20
    """The number of rounds between two steps of `lr_decay`."""
    target_accuracy: Annotated[float, Field(gt=0, le=1)] | None = None
    """Finish as soon as the test accuracy reaches this value, such as 0.9."""
    metric: Annotated[str, AfterValidator(_check_metric_syntax)] | None = None
    """The metric that decides the best round, `patience`, the verdict of `compare_alone` and a
    sweep's winner. Give your own metric with its direction, as in f1:max or fid:min. Unset: for a
    table's classes, auc if there are two and balanced_accuracy if there are more. Otherwise the
    accuracy, or without one the error."""
    patience: Count | None = None
    """Finish after this many evaluated rounds in a row without a better value of `metric`. Trees
    finish after this many rounds without a lower validation loss, by default 10."""
    eval_every: Count = 1
    """Evaluate once in this many rounds. The first and the last are always evaluated. For trees the
    default is 20."""
    compare_alone: bool = False
    """At the end, each client also trains a model on only its own data, and scores that model and
    the federated one on its holdout. It is on by default for personal models."""

    @property
    def fraction_changes(self) -> list[tuple[int, float]]:
        """Return the changes in the share of clients sampled, as sorted (round, fraction) pairs."""
        return _parse_fraction_changes(self.fraction_after) if self.fraction_after else []

    def lr_factor_in_round(self, number: int) -> float:
        """Return the learning rate of round `number`, as a share of the first round's."""
        rounds_done = max(number - 1, 0)
        if self.lr_horizon:
            return (1 + math.cos(math.pi * rounds_done / self.lr_horizon)) / 2
        return self.lr_decay ** (rounds_done // self.lr_decay_every)

    def fraction_in_round(self, number: int) -> float:
        """Return the share of the clients that is sampled in round `number`."""
        changed = [fraction for after, fraction in self.fraction_changes if number > after]
        return changed[-1] if changed else self.fraction

    def parts(self) -> Iterator[PartTraits]:
        """Declare which options the learning rate schedule and the client selection exclude."""
        readers = {"lr_decay": ["step"], "lr_decay_every": ["step"], "lr_horizon": ["cosine"]}
        yield PartTraits(
            f"lr_schedule {self.lr_schedule}",
            ignores=ignored_unless(self.lr_schedule, readers),
            tolerates=["lr_decay_every"] if self.lr_decay == 1 else [],
        )
        if self.clients_per_round:
            yield PartTraits(
                "clients_per_round",
                ignores={"fraction_after": "clients_per_round would override it. Leave one out."},
                tolerates=["fraction"],
            )
        if self.select == "loss":
            yield PartTraits(
                "select loss",
                traits={Trait.CHOOSES_CLIENTS, Trait.NEEDS_CLIENT_LOSSES},
                forbids={Trait.CHOOSES_CLIENTS: "only one of them can choose. Leave one out."},
            )
        if self.buffer:
            yield BUFFERED_ROUNDS
        if self.speed_spread is not None:
            yield PartTraits(
                "speed_spread", traits={Trait.SIMULATION_ONLY, Trait.RECORDS_CLIENT_TIMES}
            )
        if self.patience:
            yield PartTraits("patience", traits={Trait.NEEDS_SCORES})


BUFFERED_ROUNDS = PartTraits(
    "buffer",
    traits={Trait.OVERLAPS_ROUNDS},
    forbids={
        Trait.UPLOADS_EXTRAS: (
            "extras need the mean of a whole round of updates, all of one model. Choose another "
            "strategy, or leave out buffer."
        ),
        Trait.CHOOSES_CLIENTS: "buffered rounds choose their own clients. Leave one out.",
    },
    ignores=dict.fromkeys(
        ("select", "client_dropout"),
        "It works on a round's sample of clients, and with buffer there is none. Leave one out.",
    ),
)
