"""A pretrained model as far as it travels: plain data, from which its library builds the layers."""

import hashlib
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..errors import FedloomError, InputError
from ..text import plain

FILE = "pretrained.json"  # in a run's folder, and in a site's
Colours = tuple[float, float, float]


class Data(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def decode(cls, content: bytes, what: str) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            raise InputError(f"{what} is garbled: {plain(error.errors()[0]['msg'])}.") from None

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class Base(Data):
    library: Literal["timm", "torchvision", "transformers"]
    config: dict[str, Any]
    # For images
    side: Annotated[int, Field(ge=4, le=1024)] = 224
    takes_any_side: bool = False
    mean: Colours = (0.485, 0.456, 0.406)
    std: Colours = (0.229, 0.224, 0.225)
    processor: dict[str, Any] = {}  # transformers' preprocessor_config.json
    # For texts
    tokenizer: str = ""  # tokenizer.json
    special_tokens: dict[str, str] = {}
    most_tokens: Annotated[int, Field(ge=2, le=8192)] = 256
    pooling: Literal["mean", "first"] = "mean"
    # Where this machine has the weights, if it does: a folder, or torchvision's name for them.
    source: Annotated[Path | str | None, Field(exclude=True)] = None

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.encode()).hexdigest()


class Tuning(Data):
    """All that it takes to build a run's classifier, but for its weights."""

    base: Base
    name: str  # the base's, as the run's settings have it
    classes: tuple[str, ...]
    tune: Literal["head", "lora", "all"]
    lora_rank: int
    lora_freeze_a: bool
    side: int  # of the images that the base is given
    read_as: tuple[int, int, int] | None = None  # the shape in which the run's images are kept


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"pretrained needs {name.partition('.')[0]}. In fedloom's folder, run: pip install "
            "'.[pretrained]'"
        ) from error


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """The libraries' errors run to many lines, and are of every kind."""
    try:
        yield
    except FedloomError:
        raise
    except Exception as error:
        cause = plain(" ".join(str(error).split()), 240).rstrip(".")
        raise InputError(f"{what}: {type(error).__name__}: {cause}.") from error
