"""The facts about the data, such as its classes, that clients need in order to build the model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError

from ..errors import FedloomError
from ..pretrained.specs import FineTuningSpec, PretrainedSpec
from ..tables.schema import Schema
from ..text import sanitize


@dataclass(frozen=True)
class TaskSpec:
    """What must be known about the data, beyond the settings, to build the model.

    The server derives the spec from its files. With it, a client or `fedloom predict` builds the
    same task without those files. A spec is plain data, and never names a path or code to run.

    Attributes:
        kind: The name of the Task class. It is empty if the settings are to decide the class.
        classes: The class names in the order of their labels, unless a schema lists them.
        schema: A table's columns, categories and scales.
        pretrained: The configuration of a pretrained model, without its weights.
        tuning: How a saved model was fine-tuned. A running task derives this from its settings.
        threshold: A saved model's threshold for a rare class. See `common/threshold.py`.
        options: Any further JSON values that a kind of data needs, such as an input size.
    """

    kind: str = ""
    classes: tuple[str, ...] = ()
    schema: Schema | None = None
    pretrained: PretrainedSpec | None = None
    tuning: FineTuningSpec | None = None
    threshold: float | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def class_names(self) -> Sequence[str]:
        """Return the class names, from the schema if the data is a table."""
        return self.schema.classes if self.schema else self.classes

    def encode(self) -> str:
        """Return these facts about the data as the JSON text that the server sends to clients.

        A pretrained model's configuration is left out. It can hold a large tokenizer, so it is
        sent separately, and only to clients that do not have it in their cache.
        """
        return _EncodedSpec(
            kind=self.kind,
            classes=self.classes,
            schema_text=self.schema.toml if self.schema else "",
            options=dict(self.options),
        ).model_dump_json()

    @classmethod
    def decode(cls, text: str, pretrained: PretrainedSpec | None = None) -> "TaskSpec":
        """Parse a server's JSON facts about the data, and add the pretrained model's config."""
        try:
            sent = _EncodedSpec.model_validate_json(text)
        except ValidationError as error:
            cause = sanitize(error.errors()[0]["msg"])
            raise FedloomError(
                f"The server's description of its task is invalid: {cause}."
            ) from None
        return cls(
            kind=sent.kind,
            classes=tuple(sanitize(name) for name in sent.classes),
            schema=Schema.parse(sent.schema_text) if sent.schema_text else None,
            pretrained=pretrained,
            options=sent.options,
        )

    def to_notes(self) -> dict[str, Any]:
        """Return a table's schema and this spec's `options` as metadata for a checkpoint."""
        notes: dict[str, Any] = {}
        if self.schema:
            notes["schema"] = self.schema.toml
        if self.options:
            notes["task_options"] = json.dumps(dict(self.options))
        return notes

    @classmethod
    def from_saved(
        cls,
        *,
        classes: Sequence[str],
        notes: Mapping[str, Any],
        schema: Schema | None,
        tuning: FineTuningSpec | None,
    ) -> "TaskSpec":
        """Read the facts about a saved model's data from its checkpoint and accompanying files.

        Those files are the schema and pretrained.json.
        """
        return cls(
            classes=tuning.classes if tuning else tuple(classes),
            schema=schema,
            pretrained=tuning.base if tuning else None,
            tuning=tuning,
            options=json.loads(notes.get("task_options", "{}")),
        )


class _EncodedSpec(BaseModel):
    """The JSON form of a `TaskSpec`, the facts about the data, which a client validates."""

    kind: str
    classes: tuple[str, ...]
    schema_text: str
    options: dict[str, Any]
