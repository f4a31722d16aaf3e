"""Hashes of the user's code on a server or a client, by which a resumed run detects changes."""

from pathlib import Path

from ..fingerprints.parts import FingerprintPart
from ..fingerprints.python_objects import RUNTIME, digest_of_object
from ..fingerprints.source_files import file_parts
from .user_code import UserCode

# The fields of `UserCode` that decide a result. `on_round` only watches a run, or stops it.
OBJECT_FIELDS = (
    *("build_model", "loss", "optimizer", "metrics", "strategy"),
    *("collate", "training_step", "fit", "evaluate"),
)


def code_file_parts(
    *, task_file: Path | None, model: str | None, strategy: str | None = None
) -> list[FingerprintPart]:
    """Return a hash of each of the user's Python files, and of their own modules that they import.

    `model` and `strategy` are this machine's values of those settings, such as "net.py:build".
    """
    parts = file_parts("task", str(task_file)) if task_file else []
    for role, setting in ("model", model), ("strategy", strategy):
        location, _, attribute = (setting or "").rpartition(":")
        if location:
            parts += file_parts(role, location, attribute)
    return parts


def code_parts(
    code: UserCode, *, task_file: Path | None, model: str | None, strategy: str | None
) -> list[FingerprintPart]:
    """Return hashes of the user's Python files, and of the objects passed to the Python API."""
    parts = code_file_parts(task_file=task_file, model=model, strategy=strategy)
    if task_file:
        return parts
    for field in OBJECT_FIELDS:
        if field == "strategy" and ":" in (strategy or ""):
            continue
        name = field.removeprefix("build_")
        digest = digest_of_object(getattr(code, field), is_model=name == "model")
        parts.append(
            FingerprintPart(f"{name} in {RUNTIME}", "code", f"the argument {name}", digest)
        )
    return parts
