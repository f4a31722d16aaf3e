"""Describe a pretrained model as plain data, from which its library can build the layers.

A server sends these descriptions to its clients, and a run folder stores them as JSON. So the names
of their fields are part of the stored format.
"""

import hashlib
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..errors import FedloomError, InputError
from ..leave_reasons import LeaveReason
from ..text import sanitize

PRETRAINED_FILE = "pretrained.json"  # The FineTuningSpec in a run's or a site's result folder.

Rgb = tuple[float, float, float]


class _JsonSpec(BaseModel):
    """A frozen pydantic model that converts to and from JSON bytes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def decode(cls, content: bytes, what: str) -> Self:
        """Parse JSON. If it is invalid, raise an InputError that calls the content `what`."""
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            raise InputError(f"{what} is garbled: {sanitize(error.errors()[0]['msg'])}.") from None

    def encode(self) -> bytes:
        """Return the fields as JSON."""
        return self.model_dump_json().encode()


class ChatSpec(_JsonSpec):
    """What is needed, besides its layers and its tokenizer, to tune a language model on chats."""

    template: Annotated[str, Field(min_length=1)]  # The chat template, in Jinja.
    dtype: Literal["float32", "bfloat16", "float16"]  # The type of the pretrained weights.
    positions: int | None  # The most tokens that the model takes, if it has a limit.
    stop_tokens: Annotated[tuple[int, ...], Field(min_length=1)]  # Each ends a generated answer.
    repetition_penalty: float


class PretrainedSpec(_JsonSpec):
    """The architecture of a pretrained model and how to prepare its inputs, without its weights."""

    library: Literal["timm", "torchvision", "transformers"]
    config: dict[str, Any]

    # For image models
    side: Annotated[int, Field(ge=4, le=1024)] = 224  # The image size that it was trained on.
    takes_any_side: bool = False
    bgr: bool = False  # Whether it takes the channels in reverse order.
    mean: Rgb = (0.485, 0.456, 0.406)  # In the model's order, for values from 0 to 1.
    std: Rgb = (0.229, 0.224, 0.225)
    processor: dict[str, Any] = {}  # The settings of its library's image processor.
    # Whether that processor resizes and crops each image, or fedloom takes the center square.
    resizing: Literal["processor", "square"] = "square"

    # For text models
    tokenizer: str = ""  # The content of tokenizer.json.
    special_tokens: dict[str, str] = {}
    most_tokens: Annotated[int, Field(ge=2, le=8192)] = 256  # Longer texts are truncated.
    truncation_side: Literal["left", "right"] = "right"
    pooling: Literal["mean", "first"] = "mean"
    omitted_layers: tuple[str, ...] = ()  # The token classifier's layers that a bare encoder lacks.
    chat: ChatSpec | None = None  # It is set for a language model that is tuned on chats.

    # Where this machine has the weights, if it does: a folder, or torchvision's name for them.
    source: Annotated[Path | str | None, Field(exclude=True)] = None

    @property
    def sha256(self) -> str:
        """A hash of the pretrained model's description, wherever its weights are stored."""
        return hashlib.sha256(self.encode()).hexdigest()


class FineTuningSpec(_JsonSpec):
    """Everything but the weights that is needed to build a run's fine-tuned model."""

    base: PretrainedSpec
    name: str  # The name of the pretrained model, as the run's settings give it.
    classes: tuple[str, ...]
    tune: Literal["head", "lora", "all"]
    lora_rank: int
    lora_freeze_a: bool
    side: int  # Images are resized to this side before they enter the pretrained model.
    read_as: tuple[int, int, int] | None = None  # The shape to which image files are decoded.
    max_tokens: int | None = None  # The length at which chats are cut.


def import_library(name: str) -> Any:
    """Import a package of the `pretrained` extra, or raise an error that says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"pretrained needs {name.partition('.')[0]}. In fedloom's folder, run: pip install "
            "'.[pretrained]'",
            leave_reason=LeaveReason.MISSING_PACKAGE,
        ) from error


@contextmanager
def one_line_errors(prefix: str) -> Iterator[None]:
    """Turn any error from a model library, which may be many lines long, into a one-line error."""
    try:
        yield
    except FedloomError:
        raise
    except Exception as error:
        cause = sanitize(" ".join(str(error).split()), 240).rstrip(".")
        raise InputError(f"{prefix}: {type(error).__name__}: {cause}.") from error
