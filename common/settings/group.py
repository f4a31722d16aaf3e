"""What all groups of settings share: their base class, and kinds of value."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from ..files import user_path

OWN = "own"  # as a model, a strategy or a data set: each machine has its own copy

UserPath = Annotated[Path, AfterValidator(user_path)]
Count = Annotated[int, Field(ge=1, le=1_000_000_000)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]


class Group(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Build the group from those of `values` that belong to it."""
        return cls(**{name: values[name] for name in cls.model_fields if name in values})


def choices(annotation: object) -> list[str]:
    """The values that a setting's type lists."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices(part)]
