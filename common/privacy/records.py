"""What both sides know of record dp: a round's steps, their cost, and what it cannot cover."""

from functools import lru_cache
from typing import NamedTuple

from torch import nn

from ..errors import InputError
from ..settings import TrainingSettings
from . import accounting

BATCH_NORM = nn.modules.batchnorm._BatchNorm


class Steps(NamedTuple):
    """Those of one round at one site."""

    rate: float  # the chance of each record to be in a batch
    number: int

    @classmethod
    def of(cls, records: int, settings: TrainingSettings) -> "Steps":
        size = settings.batch_size
        return cls(min(size / records, 1), settings.local_epochs * -(-records // size))


@lru_cache(maxsize=1 << 14)
def epsilon_of(steps: Steps, rounds: int, noise_multiplier: float, delta: float) -> float:
    sums = {(steps.rate, noise_multiplier): steps.number * rounds}
    return accounting.sampled_epsilon(sums if rounds else {}, delta)


def refuse_coupling(model: nn.Module, has_fit: bool) -> None:
    """What is plain to see. A site also watches what its model does while it trains."""
    accounting.library("opacus")
    if has_fit:
        raise InputError(
            "Record dp clips each record's gradient in fedloom's own loop, and fit takes that "
            "loop's place. Give training_step instead."
        )
    for name, layer in model.named_modules():
        if isinstance(layer, BATCH_NORM) and not layer.track_running_stats:
            raise InputError(
                f"Record dp cannot cover the layer {name}: BatchNorm mixes a batch's records. Put "
                "nn.GroupNorm in its place."
            )
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.is_complex():
            raise InputError(
                f"Record dp cannot cover {name}, which is complex. Store it as two real tensors."
            )
