"""The checkpoint's record of which engine has trained a simulated run."""

from pathlib import Path

from ...common.errors import InputError
from .checkpoint import Checkpoint, WriteAheadNotes

ENGINE = "engine"
ENGINE_IS_GIVEN = "engine_is_given"  # Whether the user chose it, so that config.toml must name it.


def stored_engine(checkpoint: Checkpoint) -> str | None:
    """Return the engine of a run's rounds so far, or None if there are none.

    A run without the note had real clients or an earlier release, and so is sequential.
    """
    return checkpoint.notes.get(ENGINE, "sequential") if checkpoint.state.round else None


def note_engine(
    journal: WriteAheadNotes, checkpoint: Checkpoint, engine: str, *, is_given: bool
) -> None:
    """Record the engine of a run's next rounds, for its next checkpoint."""
    was_given = bool(stored_engine(checkpoint) and given_engine(checkpoint))
    journal.notes = journal.notes | {ENGINE: engine, ENGINE_IS_GIVEN: is_given or was_given}


def given_engine(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the setting `engine` if the user gave it, and otherwise no setting."""
    notes = checkpoint.notes
    return {"engine": notes[ENGINE]} if notes.get(ENGINE_IS_GIVEN) else {}


def note_real_clients(folder: Path, journal: WriteAheadNotes, checkpoint: Checkpoint) -> None:
    """Record that real clients go on with a run, or raise InputError if its rounds were batched."""
    if stored_engine(checkpoint) == "batched":
        raise InputError(
            f"{folder} was simulated with the batched engine, and real clients round differently. "
            "Resume it with `fedloom simulate`, or choose another --out."
        )
    if ENGINE in journal.notes:  # A simulation may have been stopped before its first round.
        note_engine(journal, checkpoint, "sequential", is_given=False)
