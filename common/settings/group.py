"""The base class of all groups of settings, and the value types that several groups use."""

import csv
import io
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from inspect import get_annotations
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from ..files import user_path
from ..traits import PartTraits

# The value of `model`, `strategy` or `dataset` when the user supplies it on each machine.
CUSTOM = "own"


class Section(StrEnum):
    """The headings under which --help-all and the manual list the settings, in order."""

    DATA = "Data and partitioning"
    TABLES = "Tables"
    MODEL = "Model"
    FILES = "Your own code and test data"
    ROUNDS = "Rounds and evaluation"
    TRAINING = "Local training"
    STRATEGY = "Strategy and compression"
    ROBUSTNESS = "Robust aggregation and attacks"
    PRIVACY = "Privacy"
    CLIENT = "Client"
    CLIENT_PRIVACY = "Client privacy requirements"
    OUTPUT = "Results and dashboard"
    NETWORK = "Network and access"
    LIMITS = "Timeouts and limits"
    MACHINE = "Hardware and cache"


@dataclass(frozen=True)
class Placeholder:
    """An annotation with the word that stands for a setting's value in the help, such as FILE."""

    word: str


class SettingsGroup(BaseModel):
    """An immutable, validated group of related settings.

    Each field is one setting, and the field's docstring is its help text. Keep the first sentence
    short, because --help shows only that one.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    section: ClassVar[Section]  # Where the settings that this class declares are listed.

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Build this group of settings from a dict, skipping the settings of other groups."""
        return cls(**{name: values[name] for name in cls.model_fields if name in values})

    def parts(self) -> Iterable[PartTraits]:
        """Describe the options chosen in this group of settings, for the check of conflicts.

        Each `PartTraits` in the result stands for one chosen option, such as a compression method.
        It says what the option does, what it conflicts with, and which settings it leaves unused.
        """
        return ()


def setting_names(groups: Iterable[type[SettingsGroup]]) -> list[str]:
    """Return the names of all settings in the given groups."""
    return [name for group in groups for name in group.model_fields]


def declaring_group(group: type[SettingsGroup], name: str) -> type[SettingsGroup]:
    """Return the class that declares one of a group's settings: the group, or a base class."""
    return next(base for base in group.mro() if name in get_annotations(base))


def choices(annotation: object) -> list[str]:
    """Return the literal values that a setting's type annotation allows."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in choices(member)]


def ignored_unless(value: object, readers: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Return the settings that a chosen option leaves unused, each with advice for the user.

    The result has the form of `PartTraits.ignores`.

    Args:
        value: The chosen value, such as "int8" for `compress`.
        readers: For each dependent setting, the values that read it: {"topk_ratio": ["topk"]}.
    """
    return {
        name: f"Use {' or '.join(values)}."
        for name, values in readers.items()
        if value not in values
    }


def split_names(text: str | None) -> list[str]:
    """Split a comma-separated list of names. A name that has a comma is in double quotes."""
    one_line = " ".join((text or "").split())
    cells = next(csv.reader([one_line], skipinitialspace=True), [])
    return [name for cell in cells if (name := cell.strip())]


def join_names(given: object) -> str:
    """Normalize a list of names, or a comma-separated string, to one line of CSV."""
    names = given if isinstance(given, list | tuple) else split_names(str(given)[:100_000])
    text = io.StringIO()
    csv.writer(text).writerow(names)
    return text.getvalue().strip()


def split_pairs(text: str | None) -> list[tuple[str, str]]:
    """Split a list such as "chol=0,bp=0,-9" into pairs. A bare value belongs to the last name."""
    pairs: list[tuple[str, str]] = []
    for entry in split_names(text):
        name, equals, value = map(str.strip, entry.partition("="))
        if pairs and not equals:
            name, value = pairs[-1][0], name
        if not (name and value):
            raise ValueError("should name a column before each value, as in chol=0,pressure=-9")
        pairs.append((name, value))
    return pairs


def _join_pairs(given: object) -> str:
    """Normalize a dict of values or lists, or a list of NAME=VALUE, to one line of CSV."""
    if isinstance(given, dict):
        given = [
            f"{name}={value}"
            for name, values in given.items()
            for value in (values if isinstance(values, list | tuple) else [values])
        ]
    return join_names([f"{name}={value}" for name, value in split_pairs(join_names(given))])


UserPath = Annotated[Path, AfterValidator(user_path), Placeholder("PATH")]
FilePath = Annotated[UserPath, Placeholder("FILE")]
FolderPath = Annotated[UserPath, Placeholder("FOLDER")]
Host = Annotated[str, Placeholder("HOST")]
Share = Annotated[float, Placeholder("SHARE")]
Count = Annotated[int, Field(ge=1, le=1_000_000_000)]
Seconds = Annotated[float, Field(gt=0, le=1e9), Placeholder("SECONDS")]
NameList = Annotated[
    str, BeforeValidator(join_names), Field(min_length=1, max_length=50_000), Placeholder("NAMES")
]
PairList = Annotated[
    str,
    BeforeValidator(_join_pairs),
    Field(min_length=1, max_length=50_000),
    Placeholder("COLUMN=VALUE"),
]
NameOrPath = Annotated[
    str,
    BeforeValidator(lambda name: str(name) if isinstance(name, Path) else name),
    Field(min_length=1),
    Placeholder("NAME|PATH"),
]
