"""A table's schema: how each column becomes features. It is the same at every site."""

import hashlib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic import Field as Rule

from ..errors import InputError
from ..settings.config import read_toml
from ..text import count, listed, plain
from .table import fold

FILE = "schema.toml"
FEWEST_ROWS = 5  # behind anything that a site tells of a column
MOST_CATEGORIES, MOST_FEATURES, LONGEST_NAME = 200, 10_000, 200
MOST_BYTES = 900_000  # of a schema or an outline, which travels as one message
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def spell(number: float) -> str:
    """A number as the name of a category: 1.0 is 1."""
    return repr(float(number) + 0.0).removesuffix(".0")


def category_key(name: str) -> str:
    return spell(float(name)) if NUMBER.fullmatch(name.strip()) else fold(name)


def _as_text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


Name = Annotated[str, BeforeValidator(_as_text), Rule(min_length=1, max_length=LONGEST_NAME)]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Field(Part):
    """One column. A number becomes (value - mean) / scale, and a category one 1 among zeros."""

    name: Name
    kind: Literal["number", "category", "text"]
    mean: float = 0.0
    scale: Annotated[float, Rule(gt=0)] = 1.0
    categories: Annotated[tuple[Name, ...], Rule(max_length=MOST_CATEGORIES)] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed = {"number": {"mean", "scale"}, "category": {"categories"}}.get(self.kind, set())
        if self.model_fields_set - {"name", "kind"} != needed:
            keys = " and ".join(sorted(needed)) or "its name"
            raise ValueError(f"{self.name} is a {self.kind}: give just {keys}")
        if len(set(map(category_key, self.categories))) < len(self.categories):
            raise ValueError(f"{self.name} has a category twice")
        return self

    @property
    def key(self) -> str:
        return fold(self.name)

    @property
    def width(self) -> int:
        """Its features. The last is 1 where the cell is missing."""
        return (1 if self.kind == "number" else len(self.categories)) + 1


class Schema(Part):
    target: Field
    columns: Annotated[tuple[Field, ...], Rule(min_length=1)]
    # Each with the reason. They are only for people to read.
    left_out: Annotated[
        tuple[tuple[str, str], ...],
        BeforeValidator(lambda given: tuple(given.items()) if isinstance(given, dict) else given),
    ] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({field.key for field in self.fields}) < len(self.fields):
            raise ValueError("it names a column twice")
        has_text = any(field.kind == "text" for field in self.fields)
        if has_text and not (self.is_text and self.classes):
            raise ValueError("a text must be its only column, and its target a category")
        if self.target.kind == "category" and len(self.classes) < 2:
            raise ValueError(f"{self.target.name} needs two classes or more")
        if self.width > MOST_FEATURES or len(self.text.encode()) > MOST_BYTES:
            raise ValueError(
                f"it has {self.width:,} features, and the limit is {MOST_FEATURES:,} or "
                f"{MOST_BYTES:,} bytes of names: leave out columns with many categories"
            )
        return self

    @classmethod
    def of(cls, content: dict[str, Any], what: str) -> Self:
        try:
            return cls(**content)
        except ValidationError as error:
            problem = error.errors()[0]
            parts = (f"no. {p + 1}" if isinstance(p, int) else p for p in problem["loc"])
            where, cause = " ".join(parts), problem["msg"].removeprefix("Value error, ")
            raise InputError(
                plain(f"{what} will not do: {where and f'{where}: '}{cause}.")
            ) from None

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.of(read_toml(path), str(path))

    @classmethod
    def parse(cls, text: str) -> Self:
        """What a server has sent or stored."""
        try:
            return cls.of(tomllib.loads(text), "The run's schema")
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"The run's schema is garbled: {error}.") from error

    @property
    def text(self) -> str:
        content = self.model_dump(exclude_unset=True) | {"left_out": dict(self.left_out)}
        parts = [("[target]", content["target"])]
        parts += [("[[columns]]", column) for column in content["columns"]]
        parts += [("[left_out]", content["left_out"])] * bool(self.left_out)
        return "\n".join(f"{title}\n{tomli_w.dumps(values)}" for title, values in parts)

    @property
    def fields(self) -> tuple[Field, ...]:
        return (*self.columns, self.target)

    @property
    def is_text(self) -> bool:
        return [field.kind for field in self.columns] == ["text"]

    @property
    def classes(self) -> tuple[str, ...]:
        """Empty for a regression."""
        return self.target.categories

    @property
    def width(self) -> int:
        return sum(field.width for field in self.columns)

    @property
    def fingerprint(self) -> str:
        """Of all that decides the features, which spelling does not."""
        parts = [(f.key, f.mean, f.scale, *map(category_key, f.categories)) for f in self.fields]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

    def describe(self) -> list[str]:
        name, kinds = self.target.name, [field.kind for field in self.columns]
        what = (
            f"the class in {name} ({listed(self.classes)})"
            if self.classes
            else f"the number in {name}"
        )
        if self.is_text:
            return [f"Predicting {what} from the column {self.columns[0].name}."]
        lines = [
            f"Predicting {what} from {count(len(kinds), 'column')}: {kinds.count('number')} of "
            f"numbers and {kinds.count('category')} of categories."
        ]
        by_reason: dict[str, list[str]] = {}
        for column, reason in self.left_out:
            by_reason.setdefault(reason, []).append(column)
        return lines + [
            f"Left out ({why}): {listed(names, 50)}." for why, names in by_reason.items()
        ]
