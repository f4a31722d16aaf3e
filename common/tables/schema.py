"""A table's schema, which says how each column becomes features. All sites use the same one.

The schema is stored and sent as TOML, and users may edit it and pass it with --schema.
"""

import hashlib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from ..errors import InputError
from ..privacy.small_counts import MIN_ROWS_TO_SHARE as MIN_ROWS_TO_SHARE
from ..settings.config import read_toml
from ..text import format_list, join_words, pluralize, sanitize
from .cell_syntax import PLAIN_NUMBER, CellRule, is_missing_marker, normalize_key, number_to_text
from .dates import DateOrder, DatePart

FILE = "schema.toml"
MAX_CATEGORIES = 200
MAX_FEATURES = 10_000
MAX_NAME_LENGTH = 200
MAX_SCHEMA_BYTES = 900_000  # A schema, or a site's outline of its columns, must fit in one message.
POSITIVE_CLASSES = ("no", "yes")  # The classes of a target that --positive divides.


def category_key(name: str) -> str:
    """Return the form in which categories are compared, so "2.0" equals "2" and "Yes" "yes"."""
    if PLAIN_NUMBER.fullmatch(name.strip()):
        return number_to_text(float(name))
    return normalize_key(name)


def _toml_value_to_text(value: object) -> object:
    """Convert a number or boolean to text, since a user may write a category without quotes."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _dict_to_pairs(value: object) -> object:
    """Convert a TOML table to a tuple of pairs, which keeps the schema hashable."""
    return tuple(value.items()) if isinstance(value, dict) else value


Name = Annotated[
    str,
    BeforeValidator(_toml_value_to_text),
    pydantic.Field(min_length=1, max_length=MAX_NAME_LENGTH),
]
ReasonByColumn = Annotated[tuple[tuple[str, str], ...], BeforeValidator(_dict_to_pairs)]
BASIC_FIELDS = {"name", "kind", "mean", "scale", "categories"}
STRICT_AND_FROZEN = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ColumnSchema(BaseModel):
    """The rule that turns one column of a table into features.

    A number becomes (value - mean) / scale, and a category becomes a one-hot vector. A text is
    passed unchanged to a pretrained model's tokenizer.

    Attributes:
        missing: Further values that stand for a missing value.
        drop_symbols: Whether <5, $5 and 5% are all read as the number 5.
        as_written: Whether categories such as 071 and 0071 differ, though they are one number.
        positive: The values of a target that count as its second class. All others are the first.
        date: The table's column of dates, if this entry stands for one `part` of them.
        date_order: How 01/02/2024 is read in a file whose other dates do not show that.
    """

    model_config = STRICT_AND_FROZEN

    name: Name
    kind: Literal["number", "category", "text"]
    mean: float = 0.0
    scale: Annotated[float, pydantic.Field(gt=0)] = 1.0
    categories: Annotated[tuple[Name, ...], pydantic.Field(max_length=MAX_CATEGORIES)] = ()
    missing: tuple[Name, ...] = ()
    drop_symbols: bool = False
    as_written: bool = False
    positive: tuple[Name, ...] = ()
    date: Name | None = None
    part: DatePart | None = None
    date_order: DateOrder | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        required = {"number": {"mean", "scale"}, "category": {"categories"}}.get(self.kind, set())
        if self.model_fields_set & {"mean", "scale", "categories"} != required:
            keys = " and ".join(sorted(required)) or "its name"
            raise ValueError(f"{self.name} is a {self.kind}: give just {keys}")
        if len(set(map(self.category_key, self.categories))) < len(self.categories):
            raise ValueError(f"{self.name} has a category twice")
        if self.positive and len(self.categories) != 2:
            raise ValueError(f"{self.name} has positive values, so it needs exactly two classes")
        if bool(self.date) != bool(self.part):
            raise ValueError(f"{self.name} needs both date and part, or neither")
        return self

    def category_key(self, name: str) -> str:
        """Return the form in which this column's categories are compared."""
        return normalize_key(name) if self.as_written else category_key(name)

    def rule(self, *, is_target: bool = False) -> CellRule:
        """Return the settings for parsing this column's cells, such as its missing values.

        In a target column, NA may be the name of a class.
        """
        classes = (self.positive or self.categories) if is_target else ()
        not_missing = tuple(filter(is_missing_marker, classes))
        return CellRule(self.missing, not_missing, self.drop_symbols, self.as_written)

    @property
    def key(self) -> str:
        """The column's name in normalized form."""
        return normalize_key(self.name)

    @property
    def source(self) -> str:
        """The name of the file's column that this entry reads.

        The entries for a date's year, month, weekday and hour all read the same column.
        """
        return self.date or self.name

    @property
    def source_key(self) -> str:
        """The normalized name of the file's column that this entry reads, to look it up by."""
        return normalize_key(self.source)

    @property
    def num_features(self) -> int:
        """The number of features for this column, including a last one that flags missing cells."""
        return (1 if self.kind == "number" else len(self.categories)) + 1


class Schema(BaseModel):
    """The column that a table's model predicts, and the columns that it predicts from.

    Attributes:
        target: The column to predict.
        columns: The input columns, in the order of their features.
        time: In a survival model, the column of times. The target's second class is the event.
        left_out: The name of each unused column, with the reason. It changes no prediction.
        pooled: Likewise, each column of which only some categories have a feature of their own.
    """

    model_config = STRICT_AND_FROZEN

    target: ColumnSchema
    columns: Annotated[tuple[ColumnSchema, ...], pydantic.Field(min_length=1)]
    time: ColumnSchema | None = None
    left_out: ReasonByColumn = ()
    pooled: ReasonByColumn = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({column.key for column in self.all_columns}) < len(self.all_columns):
            raise ValueError("it names a column twice")
        if any(column.positive for column in self.columns):
            raise ValueError("only the target can have positive values")
        if self.target.date:
            raise ValueError("the target cannot be a part of a date")
        has_text = any(column.kind == "text" for column in self.all_columns)
        if has_text and not (self.is_text and self.classes):
            raise ValueError("a text column must be the only input, and the target a category")
        if self.target.kind == "category" and len(self.target.categories) < 2:
            raise ValueError(f"{self.target.name} needs two classes or more")
        if self.time and (self.time.kind != "number" or len(self.target.categories) != 2):
            raise ValueError("the time must be a number, and the target must have two classes")
        if self.num_features > MAX_FEATURES or len(self.toml.encode()) > MAX_SCHEMA_BYTES:
            raise ValueError(
                f"it has {self.num_features:,} features, and the limit is {MAX_FEATURES:,} or "
                f"{MAX_SCHEMA_BYTES:,} bytes of names: leave out columns with many categories"
            )
        return self

    @classmethod
    def from_dict(cls, content: dict[str, Any], source: str) -> Self:
        """Build a table's schema from a dict. Validation errors name `source` as its origin."""
        try:
            return cls(**content)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem["msg"].removeprefix("Value error, ")
            location = " ".join(
                f"no. {part + 1}" if isinstance(part, int) else part for part in problem["loc"]
            )
            if location:
                cause = f"{location}: {cause}"
            raise InputError(sanitize(f"{source} is not valid: {cause}.")) from None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a schema from a TOML file."""
        return cls.from_dict(read_toml(path), str(path))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a schema from the TOML text that a server sent or stored."""
        try:
            return cls.from_dict(tomllib.loads(text), "The run's schema")
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"The run's schema is not valid TOML: {error}.") from error

    @property
    def toml(self) -> str:
        """The schema as TOML, in the form that schema.toml holds."""
        content = self.model_dump(exclude_unset=True)
        sections = [("[target]", content["target"])]
        if self.time:
            sections.append(("[time]", content["time"]))
        sections += [("[[columns]]", column) for column in content["columns"]]
        if self.left_out:
            sections.append(("[left_out]", dict(self.left_out)))
        if self.pooled:
            sections.append(("[pooled]", dict(self.pooled)))
        return "\n".join(f"{title}\n{tomli_w.dumps(values)}" for title, values in sections)

    @property
    def all_columns(self) -> tuple[ColumnSchema, ...]:
        """The input columns, followed by the target column and any column of times."""
        return (*self.columns, self.target, *filter(None, [self.time]))

    @property
    def is_text(self) -> bool:
        """True if the only input is a column of texts, for a pretrained text model."""
        return [column.kind for column in self.columns] == ["text"]

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the target's classes. There are none for a number or a time to predict."""
        return () if self.time else self.target.categories

    @property
    def event(self) -> str:
        """A phrase that says which rows are positive, or end in an event in a survival model."""
        return f"{self.target.name} is {self._positive_values}"

    @property
    def positive_class(self) -> str:
        """The second of two classes as the table writes it, such as "diagnosis=CAD", or else ""."""
        return f"{self.target.name}={self._positive_values}" if len(self.classes) == 2 else ""

    @property
    def _positive_values(self) -> str:
        values = self.target.positive or self.target.categories[1:]
        return join_words(values if len(values) <= 20 else [*values[:20], "others"], "or")

    def describe_positive(self) -> str:
        """Return a sentence that says which of two classes is the positive one, or else ""."""
        if not self.positive_class:
            return ""
        if self._positive_values == self.classes[1]:
            return f"The positive class is {self.positive_class}."
        return f"The positive class is {self.positive_class}, also shown as {self.classes[1]}."

    def describe_missing_codes(self) -> str:
        """Return a sentence that lists the values that are read as missing, or "" if none are."""
        codes = dict.fromkeys(
            f"{each.source}={value}" for each in self.all_columns for value in each.missing
        )
        return f"Read as missing: {format_list(codes, 50)}." if codes else ""

    @property
    def num_features(self) -> int:
        """The number of input features that the model receives."""
        return sum(column.num_features for column in self.columns)

    @property
    def fingerprint(self) -> str:
        """A hash of everything in the schema that affects the features, ignoring spelling."""
        parts: list[object] = [
            (column.key, column.mean, column.scale, *map(column.category_key, column.categories))
            for column in self.all_columns
        ]
        for column in self.all_columns:  # Without these fields, a stored schema keeps its hash.
            if reading := column.model_dump(exclude=BASIC_FIELDS, exclude_defaults=True):
                parts.append((column.key, reading))
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

    def describe(self) -> list[str]:
        """Return sentences that say what is predicted, from which columns, and what is left out."""
        if self.time:
            target = f"the time in {self.time.name} until {self.event}"
        elif self.target.positive:
            target = f"whether {self.event}"
        elif self.classes:
            target = f"the class in {self.target.name} ({format_list(self.classes)})"
        else:
            target = f"the number in {self.target.name}"
        if self.is_text:
            return [f"Predicting {target} from the column {self.columns[0].name}."]
        kinds = [column.kind for column in self.columns]
        lines = [
            f"Predicting {target} from {pluralize(len(kinds), 'column')}: "
            f"{kinds.count('number')} numeric and {kinds.count('category')} categorical."
        ]
        if self.positive_class:
            lines.append(self.describe_positive())
        if parts := [column.name for column in self.columns if column.date]:
            lines.append(f"From dates: {format_list(parts, 50)}.")
        if codes := self.describe_missing_codes():
            lines.append(codes)
        for heading, reasons in ("Left out", self.left_out), ("Pooled", self.pooled):
            for reason, names in columns_by_reason(reasons).items():
                lines.append(f"{heading} ({reason}): {format_list(names, 50)}.")
        return lines


def columns_by_reason(reasons: ReasonByColumn) -> dict[str, list[str]]:
    """Turn (column name, reason) pairs into a dict from each reason to its column names.

    A reason says why a column is unused, or why some of its categories are merged.
    """
    names: dict[str, list[str]] = {}
    for name, reason in reasons:
        names.setdefault(reason, []).append(name)
    return names
