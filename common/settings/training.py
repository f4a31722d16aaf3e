"""Settings of a client's local training."""

from typing import Annotated, Literal

from pydantic import Field

from .group import Count, Group


class TrainingSettings(Group):
    """Local training"""

    local_epochs: Count = 1
    """Passes over its shard that a client makes in a round."""
    batch_size: Count = 64
    """Samples in one step of SGD. For a table the default is 16."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """The clients' optimiser, which starts afresh each round. With `pretrained` the default is
    adamw, but for the head of an image model."""
    lr: Annotated[float, Field(gt=0, le=1e30)] = 0.01
    """The clients' learning rate. For a table the default is 0.05."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The clients' SGD momentum, which starts from zero each round."""
    weight_decay: Annotated[float, Field(ge=0, le=1e30)] = 0.0
    """The L2 penalty in the clients' optimiser."""
    grad_clip: Annotated[float, Field(gt=0)] | None = None
    """Scale each step's gradient down to at most this L2 norm. Unset: none, or 1 for a table."""
    augment: bool = False
    """Crop at random from a reflection-padded image, and flip half of the images."""
    flip: bool = False
    """Only flip half of the images, from left to right."""
    shift: Annotated[int, Field(ge=0, le=64)] = 0
    """Only move each image at random, by up to this many pixels each way."""
    normalize: bool = True
    """Give each channel mean 0 and deviation 1. Otherwise pixels run from 0 to 1."""
    shuffle: bool = True
    """Draw a new order of samples for each epoch."""
    even_batches: bool = False
    """Cut an epoch of images into batches of one size, so that the last is not a tiny one."""
    adjust_logits: bool = False
    """In training on images, add the logarithm of the client's own class frequencies to the model's
    scores, so that it need not learn them."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """bf16 trains under autocast. Weights, sums and scoring stay as they are."""

    @property
    def augments(self) -> bool:
        return bool(self.augment or self.flip or self.shift)
