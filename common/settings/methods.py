"""Settings of the federated method: strategy, compression, aggregation, attack and baseline."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ..traits import PartTraits, Trait
from .group import (
    Count,
    NameList,
    Placeholder,
    Section,
    SettingsGroup,
    Share,
    ignored_unless,
    join_names,
    split_names,
)

ROBUST_AGGREGATORS = ("median", "trimmed-mean", "krum", "geometric-median")
COLLUDING_ATTACKS = ("alie", "ipm")  # These are computed from all the honest updates.
DEFAULT_ATTACK_SCALES = {"sign-flip": 1.0, "noise": 0.1, "alie": 1.5, "ipm": 2.0}

ClassName = Annotated[str, Field(pattern=r"^(.+\.py|[\w.]+):\w+$")]


def is_strategy_path(strategy: str) -> bool:
    """Return whether `strategy` names a user's class, as in method.py:Mine."""
    return ":" in strategy


def split_options(given: object) -> dict[str, str]:
    """Return the text of each option in a dict, in a list of NAME=VALUE, or in "a=1,b=2".

    If a name occurs twice, the later value counts.
    """
    if isinstance(given, Mapping):
        if not all(str(name).isidentifier() for name in given):
            raise ValueError("should have names of letters, digits and _, as in option.beta = 0.5")
        return {
            str(name): value if isinstance(value, str) else json.dumps(value, default=str)
            for name, value in given.items()
        }
    options: dict[str, str] = {}
    for line in given if isinstance(given, list | tuple) else [given]:
        name = ""
        text = str(line or "")[:100_000]
        is_list = re.fullmatch(r"[^=]*= ?\[[^=]*\]", text)  # Its quotes are not those of CSV.
        for entry in [text] if is_list else split_names(text):
            if match := re.match(r"([\w-]+) ?= ?(.*)", entry):
                name = match[1].replace("-", "_")
                options[name] = match[2]
            elif name:  # The comma was part of a value, as in betas=[0.9,0.99].
                options[name] += f",{entry}"
            else:
                raise ValueError("should be NAME=VALUE, as in beta=0.5")
    return options


def join_options(given: object) -> str | None:
    """Normalize options to one line of NAME=VALUE, sorted by name, or to None if there is none."""
    options = sorted(split_options(given).items())
    return join_names([f"{name}={value}" for name, value in options]) or None


OptionList = Annotated[str | None, BeforeValidator(join_options), Placeholder("NAME=VALUE")]


class StrategySettings(SettingsGroup):
    """Settings that choose the federated algorithm and its hyperparameters.

    The options that a strategy cannot be combined with are not declared here. They follow from the
    methods that its class overrides.
    """

    section = Section.STRATEGY

    strategy: Literal[
        "fedavg", "fedprox", "fedavgm", "fedadam", "fedyogi", "fednova", "scaffold",
        "feddyn", "moon", "ditto", "own",
    ] | ClassName = "fedavg"  # fmt: skip
    """Algorithm, such as fedprox. To use your own, name a subclass of FedAvg, such as
    method.py:Mine. You do not need to type `own`, which a run records when its strategy is an
    object passed from Python."""
    mu: Annotated[float, Field(ge=0, le=1e30)] = 0.01
    """Strength of the term that keeps a client close to the global model. It is used by fedprox,
    feddyn, moon and ditto. The default is 1 for moon, and 0.1 for ditto."""
    server_lr: Annotated[float, Field(gt=0)] | None = None
    """Learning rate of the server. By default it is 1 for fedavgm and scaffold, and 0.01 for
    fedadam and fedyogi."""
    server_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Momentum of the server in fedavgm, fedadam and fedyogi."""
    server_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """Decay rate of the second moment in fedadam and fedyogi."""
    server_tau: Annotated[float, Field(gt=0, le=1e30)] = 1e-3
    """Term added to the square root of the second moment in fedadam and fedyogi. It corresponds to
    Adam's eps."""
    option: OptionList = None
    """Value of an option that your strategy declares in its class Options. Repeat the flag for
    several options. In a config file write option.beta = 0.5, and in Python pass a dict."""
    personal: Annotated[NameList, Placeholder("PATTERNS")] | None = None
    """Layers that each client trains for itself and never sends. Give patterns of tensor names such
    as 'head.*', separated by commas."""

    def parts(self) -> Iterator[PartTraits]:
        """Declare which options cannot be used if each client keeps some layers to itself."""
        if self.personal:
            yield PartTraits(
                "personal",
                traits={Trait.PERSONAL_LAYERS, Trait.PERSONAL_MODELS, Trait.KEEPS_CLIENT_STATE},
                ignores={
                    "recalibration_samples": (
                        "The server has no whole model to recalibrate. Leave one out."
                    )
                },
            )


class CompressionSettings(SettingsGroup):
    """Settings that choose the codec with which clients compress their updates."""

    section = Section.STRATEGY

    compress: Literal["none", "fp16", "int8", "topk"] = "none"
    """How to compress the clients' uploads. `fp16` reduces them to half their size, `int8` to a
    quarter, and `topk` to less than a tenth."""
    topk_ratio: Annotated[Share, Field(gt=0, le=1)] = 0.3
    """Share of an update's values that topk compression sends."""

    def parts(self) -> Iterator[PartTraits]:
        """Declare which options cannot be used with the chosen compression method."""
        yield PartTraits(
            f"compress {self.compress}",
            traits=() if self.compress == "none" else {Trait.COMPRESSES_UPDATES},
            ignores=ignored_unless(self.compress, {"topk_ratio": ["topk"]}),
        )


def min_robust_updates(aggregator: str, hostile: int) -> int:
    """Return how many updates a robust aggregator needs to withstand `hostile` hostile ones."""
    return 2 * hostile + (3 if aggregator == "krum" else 1)


class AggregationSettings(SettingsGroup):
    """Settings that choose how the server combines the updates of a round."""

    section = Section.ROBUSTNESS

    aggregator: Literal["mean", "median", "trimmed-mean", "krum", "geometric-median"] = "mean"
    """How the server combines the updates of a round. `mean` weights each update by its number of
    samples. The others are robust against some malicious clients, and give all updates the same
    weight."""
    tolerate: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Number of malicious updates per round that a robust aggregator must withstand. By default it
    is a quarter of the updates."""
    mixing: bool = False
    """Replace each update by the mean of its nearest neighbors, before a robust aggregator combines
    them."""

    def parts(self) -> Iterator[PartTraits]:
        """Declare which options the chosen aggregator cannot be combined with.

        Every aggregator but the mean needs the single updates, and not only their sum.
        """
        name = f"aggregator {self.aggregator}"
        readers = {"tolerate": ROBUST_AGGREGATORS, "mixing": ROBUST_AGGREGATORS}
        yield PartTraits(name, ignores=ignored_unless(self.aggregator, readers))
        if self.aggregator != "mean":
            yield PartTraits(
                name,
                traits={Trait.NEEDS_SINGLE_UPDATES},
                forbids={
                    Trait.UPLOADS_EXTRAS: "its formulas hold only for the mean. Leave one out.",
                    Trait.REPLACES_MEAN: "only one of them can combine the updates. Leave one out.",
                },
            )


class AttackSettings(SettingsGroup):
    """Settings that make some clients hostile, in order to study robust aggregation."""

    section = Section.ROBUSTNESS

    attack: Literal["none", "sign-flip", "label-flip", "noise", "alie", "ipm"] = "none"
    """Make some clients malicious, to test an aggregator. `sign-flip` reverses their updates,
    `label-flip` trains on wrong labels, and `noise` sends random values. In `alie` ("a little is
    enough") and `ipm` (inner product manipulation) the attackers see the honest updates, so these
    work only in a simulation."""
    attackers: Count = 1
    """Number of malicious clients. They are the clients with the lowest shard numbers."""
    attack_scale: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Strength of the attack. By default it is 1 for sign-flip, 0.1 for noise, 1.5 for alie and 2
    for ipm."""

    @property
    def scale(self) -> float:
        """Return `attack_scale`, or this attack's default strength."""
        return self.attack_scale or DEFAULT_ATTACK_SCALES[self.attack]

    def is_attacker(self, shard: int) -> bool:
        """Return whether the client that holds this shard is hostile."""
        return self.attack != "none" and shard < self.attackers

    def parts(self) -> Iterator[PartTraits]:
        """Declare what the chosen attack needs, such as a simulation if the attackers collude."""
        traits = set()
        if self.attack in COLLUDING_ATTACKS:  # No real client sees the others' updates.
            traits = {Trait.NEEDS_SINGLE_UPDATES, Trait.SIMULATION_ONLY}
        elif self.attack == "label-flip":
            traits = {Trait.CHANGES_TRAINING_STEP, Trait.NEEDS_CLASS_LABELS}
        scaled = list(DEFAULT_ATTACK_SCALES)
        readers = {"attackers": [*scaled, "label-flip"], "attack_scale": scaled}
        yield PartTraits(
            f"attack {self.attack}", traits, ignores=ignored_unless(self.attack, readers)
        )


class BaselineSettings(SettingsGroup):
    """The setting that turns a simulation into centralized training, for comparison."""

    section = Section.ROUNDS

    centralised: bool = False
    """Train on all the data in one place, as `fedloom baseline` does."""

    def parts(self) -> Iterator[PartTraits]:
        """Declare which options cannot be used if this run is a centralized baseline."""
        if not self.centralised:
            return
        for_clients = (
            "aggregator",
            "attack",
            "select",
            "buffer",
            "speed_spread",
            "personal",
            "compare_alone",
            "holdout",
        )
        for_uploads = ("dp", "secure_aggregation", "compress")
        reason = "centralised trains only with the default optimizer, sgd, and not by fit."
        yield PartTraits(
            "centralised",
            forbids=dict.fromkeys(
                (Trait.NON_SGD_OPTIMIZER, Trait.CUSTOM_TRAINING_LOOP), f"{reason} Try --clients 1."
            ),
            ignores=(
                dict.fromkeys(for_clients, "A baseline has no clients. Leave it out.")
                | dict.fromkeys(for_uploads, "A baseline has no uploads. Leave it out.")
            ),
            tolerates=list(StrategySettings.model_fields),
        )
