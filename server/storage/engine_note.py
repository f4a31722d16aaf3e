"""The checkpoint's record of which engine has trained a simulated run."""

from pathlib import Path

from ...common.errors import InputError
from .checkpoint import Checkpoint

ENGINE = "engine"
ENGINE_IS_GIVEN = "engine_is_given"  # Whether the user chose it, so that config.toml must name it.


def stored_engine(checkpoint: Checkpoint) -> str | None:
    """Return the engine of a run's rounds so far, or None if there are none.

    Real clients and the simulations of earlier releases leave no note, and are sequential.
    """
    return checkpoint.notes.get(ENGINE, "sequential") if checkpoint.state.round else None


def given_engine(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the setting `engine` if the user gave it, and otherwise no setting."""
    notes = checkpoint.notes
    return {"engine": notes[ENGINE]} if notes.get(ENGINE_IS_GIVEN) and ENGINE in notes else {}


def refuse_batched_run(folder: Path, checkpoint: Checkpoint) -> None:
    """Raise InputError if real clients would continue a run that the batched engine has trained."""
    if stored_engine(checkpoint) == "batched":
        raise InputError(
            f"{folder} was simulated with the batched engine, and real clients round differently. "
            "Resume it with `fedloom simulate`, or choose another --out."
        )
