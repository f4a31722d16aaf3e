"""Settings of the training: a client's local training, and the rounds of the federation."""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ..traits import PartTraits, Trait
from .group import Count, Placeholder, Section, SettingsGroup, Share, ignored_unless


class TrainingSettings(SettingsGroup):
    """Settings of the training that one client does on its own shard in one round."""

    section = Section.TRAINING

    local_epochs: Count = 1
    """Epochs per client in each round."""
    local_steps: Count | None = None
    """Maximum number of training steps per client in each round. It ends the client's training even
    if its `local_epochs` are not complete. By default there is no limit. With `chat` the limit is
    10, unless you give `local_epochs`."""
    batch_size: Count = 64
    """Samples in a training step. The default is 16 for a table and for images that the sites bring
    themselves. It is 32, 16 or 8 for a data set of fewer than 10,240 images, such as digits."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """Optimizer for local training. Its state is reset in each round. With `pretrained` the default
    is adamw, except when only the head of an image model is trained."""
    lr: Annotated[float, Field(gt=0, le=1e30)] = 0.01
    """Learning rate. The clients use it for local training. For a table the default is 0.05. For
    trees it scales each new tree, and the default is 0.1."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Momentum of the clients' SGD optimizer. The momentum buffer is reset in each round."""
    weight_decay: Annotated[float, Field(ge=0, le=1e30)] = 0.0
    """Weight decay (L2 penalty) of the clients' optimizer."""
    grad_clip: Annotated[float, Field(gt=0)] | None = None
    """Maximum L2 norm of the gradient in each step. By default gradients are not clipped, except at
    1 for a table and with `chat`."""
    augment: bool = False
    """Augment the images with random crops and horizontal flips. Each image is padded by reflection
    before it is cropped."""
    flip: bool = False
    """Flip a random half of the images horizontally, without cropping them."""
    shift: Annotated[int, Field(ge=0, le=64)] = 0
    """Shift each image at random by up to this many pixels in each direction."""
    normalize: bool = True
    """Scale each image channel to mean 0 and standard deviation 1. Otherwise pixel values run from
    0 to 1."""
    shuffle: bool = True
    """Shuffle the samples before each epoch."""
    even_batches: bool = False
    """Make all batches of images in an epoch equally large. This avoids a very small last batch."""
    adjust_logits: bool = False
    """Correct for each client's class imbalance when training on images. The logarithm of the
    client's class frequencies is added to the logits, so that the model does not have to learn
    those frequencies."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Floating-point precision of training. `bf16` trains under torch.autocast. It does not change
    the precision of the weights, the aggregation or the evaluation."""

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


FractionChanges = Annotated[
    str, AfterValidator(_normalize_fraction_changes), Placeholder("ROUND:SHARE")
]


class SeedSettings(SettingsGroup):
    """The random seed, as a group of its own for commands that split data but do not train."""

    section = Section.DATA

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42
    """Random seed. It determines the split of the data, the initial weights, the sampling of
    clients and the order of batches."""


class RoundSettings(SeedSettings):
    """Settings of the rounds: how many there are, who takes part, and when to evaluate or stop."""

    section = Section.ROUNDS

    recipe: Literal["fast", "best"] | None = None
    """Preset of tuned settings for images. `fast` reaches a higher accuracy than the defaults in
    the same time. `best` reaches a still higher one, and takes far longer. A setting that you give
    overrides the preset, but the default values listed in a run's config.toml do not."""
    rounds: Count = 20
    """Number of training rounds. Raise it to continue a finished run. Trees use 100 by default."""
    fraction: Annotated[Share, Field(gt=0, le=1)] = 0.5
    """Share of clients in each round. They are sampled from the clients that are ready. If each
    site has its own data, the default is 1."""
    fraction_after: FractionChanges | None = None
    """Change `fraction` during the run. For example, 50:0.6 uses 0.6 after round 50. Separate
    several changes with commas."""
    clients_per_round: Count | None = None
    """Number of clients in each round. It overrides `fraction`."""
    client_dropout: Annotated[Share, Field(ge=0, lt=1)] = 0.0
    """Probability that a sampled client drops out of a round. Use it to imitate unreliable
    clients."""
    select: Literal["uniform", "loss"] = "uniform"
    """How to sample the clients of a round. `uniform` samples at random. `loss` samples twice as
    many as needed, and keeps those whose last training loss was highest."""
    buffer: Count | None = None
    """End each round as soon as this many updates have arrived. Slower clients keep training, and
    their updates are used in a later round (buffered asynchronous training)."""
    speed_spread: Annotated[float, Field(ge=0, le=10)] | None = None
    """Give simulated clients different speeds. The value is the standard deviation of the logarithm
    of their training times. The run then also reports simulated time."""
    min_clients: Count | None = None
    """Minimum number of valid updates in a round. By default it is 2. It is 1 in a run with one
    client, 3 with secure aggregation, and as many as needed with a robust aggregator."""
    lr_schedule: Literal["step", "cosine"] = "step"
    """How the learning rate falls from round to round. `step` multiplies it by `lr_decay` at fixed
    intervals. `cosine` lowers it to 0 along half a cosine."""
    lr_horizon: Count | None = None
    """Length of the cosine schedule, in rounds. A run cannot be continued past it. By default it
    equals `rounds`."""
    lr_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Factor, such as 0.8, by which the step schedule multiplies the learning rate."""
    lr_decay_every: Count = 20
    """Number of rounds between two applications of `lr_decay`."""
    target_accuracy: Annotated[Share, Field(gt=0, le=1)] | None = None
    """Stop when the test accuracy reaches this value, such as 0.9."""
    metric: Annotated[str, AfterValidator(_check_metric_syntax)] | None = None
    """Metric by which models are compared. It chooses the best round and the best run of a sweep,
    and is used by `patience` and `compare_alone`. Give a metric of your own with its direction,
    such as f1:max or fid:min. By default it is auc for a table with two classes, and
    balanced_accuracy for one with more. For other data it is the accuracy or, if there is none, the
    error."""
    patience: Count | None = None
    """Stop early after this many evaluations in a row in which `metric` has not improved. Trees
    stop after this many rounds without a lower validation loss, by default 10."""
    eval_every: Count = 1
    """Evaluate the model once in this many rounds. The first and the last round are always
    evaluated. For trees the default is 20."""
    compare_alone: bool = False
    """Compare with each client training on its data alone. At the end of the run, each client
    trains a model on only its own data, and evaluates both that model and the federated one on its
    holdout. With personal models the default is on."""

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
