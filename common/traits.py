"""How a run's components, such as its strategy, declare what they can be combined with.

A *part* is anything that a run is assembled from: a strategy, a codec, an aggregator, a schedule,
an attack, a privacy mechanism, a task. Each part states the traits that it has, and the traits that
it forbids in other parts. No part needs to know the others by name:

    scaffold = PartTraits("strategy scaffold", traits={Trait.UPLOADS_EXTRAS})
    local_dp = PartTraits("dp local", forbids={Trait.UPLOADS_EXTRAS: "extras get no noise."})
    refuse_conflicts([scaffold, local_dp])  # raises InputError

`combination_checks.py` collects the parts of a run and checks them.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from itertools import permutations

from .errors import InputError


class Trait(Enum):
    """A property of a run's component, such as its strategy, that may conflict with another's.

    Each value completes a sentence that starts with the name of the component.
    """

    # What happens on a client
    KEEPS_CLIENT_STATE = "keeps state on the clients between rounds"
    CHANGES_TRAINING_STEP = "changes each training step"
    CUSTOM_TRAINING_LOOP = "replaces the training loop"
    NON_SGD_OPTIMIZER = "replaces the default SGD optimizer"
    REDUCED_PRECISION = "trains in reduced precision"
    SETS_BATCH_SIZES = "sets the size of each batch"
    KEEPS_BATCH_STATISTICS = "keeps statistics of its batches"
    USES_CLASS_FREQUENCIES = "uses a site's class frequencies"
    NEEDS_CLASS_LABELS = "needs labels that are classes"
    NEEDS_WRITERS = "needs images by writer, in WRITER/CLASS folders or with --site-column"
    PERSONAL_MODELS = "gives each client a personal model"
    PERSONAL_LAYERS = "keeps some layers on each client"

    # What a client uploads
    UPLOADS_EXTRAS = "uploads more than the update"
    UPLOADS_BUFFERS = "has buffers that are uploaded with the update"
    UPLOADS_SCORES = "sends each client's scores in the clear"
    UPLOADS_SUMS = "sends sums of scores without noise"
    UPLOADS_STATISTICS = "sends counts and means of the columns without noise"
    COMPRESSES_UPDATES = "compresses the updates"
    MASKS_UPDATES = "masks the updates"

    # What happens on the server
    NEEDS_SINGLE_UPDATES = "needs each client's update separately"
    REVEALS_SITE_SUMS = "reveals each site's sums"
    NEEDS_CLIENT_LOSSES = "needs each client's loss"
    NEEDS_SCORES = "needs scores of the model"
    REPLACES_MEAN = "replaces the mean of the updates"
    CHOOSES_CLIENTS = "chooses the clients of each round"
    OVERLAPS_ROUNDS = "lets rounds overlap"
    RECORDS_CLIENT_TIMES = "keeps a clock that follows the clients' speeds"
    RECORDS_ROUND_METRICS = "records metrics of its own for each round"
    SIMULATION_ONLY = "works only in a simulation"


@dataclass(frozen=True)
class PartTraits:
    """What a component of a run, such as its strategy, does and cannot be combined with.

    Attributes:
        name: What messages call the part, in the user's terms, such as "strategy scaffold".
        traits: The traits that the part has.
        forbids: The traits that no other part may have. Each maps to the reason, which starts in
            lower case, followed by a sentence that says what to do.
        ignores: The settings that have no effect because of this part. Each maps to full sentences
            that say why and what to do. Changing one of them from its default is refused.
        tolerates: Further settings that have no effect, but that may have any value. A sweep can
            then, for example, fix `alpha` while it varies `partition`.
    """

    name: str
    traits: Collection[Trait] = ()
    forbids: Mapping[Trait, str] = field(default_factory=dict)
    ignores: Mapping[str, str] = field(default_factory=dict)
    tolerates: Collection[str] = ()


def refuse_conflicts(parts: Iterable[PartTraits]) -> None:
    """Raise an InputError if one part of a run, such as a strategy, does what another forbids."""
    for part, other in permutations(parts, 2):
        for trait, reason in other.forbids.items():
            if trait in part.traits:
                raise InputError(
                    f"{part.name} {trait.value}, which is not possible with {other.name}: {reason}"
                )
