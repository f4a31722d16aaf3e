"""The checkpoint's record of whether a simulation trains clients sequentially or batched.

That choice is called the engine. The two round differently, so a run must keep its engine.
"""

from pathlib import Path

from ...common.errors import InputError
from .checkpoint import Checkpoint, WriteAheadNotes

ENGINE = "engine"
ENGINE_IS_GIVEN = "engine_is_given"  # Whether the user chose it, so that config.toml must name it.


def stored_engine(checkpoint: Checkpoint) -> str | None:
    """Return how a run's clients were trained so far: "sequential" or "batched".

    The result is None before the first round. A run that recorded neither had real clients or an
    earlier version of fedloom, and so is sequential.
    """
    return checkpoint.notes.get(ENGINE, "sequential") if checkpoint.state.round else None


def note_engine(
    journal: WriteAheadNotes, checkpoint: Checkpoint, engine: str, *, is_given: bool
) -> None:
    """Record for the next checkpoint whether clients are trained sequentially or batched."""
    was_given = bool(stored_engine(checkpoint) and given_engine(checkpoint))
    journal.notes = journal.notes | {ENGINE: engine, ENGINE_IS_GIVEN: is_given or was_given}


def given_engine(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the setting `engine` (sequential or batched) as a dict, or {} if it was not given."""
    notes = checkpoint.notes
    return {"engine": notes[ENGINE]} if notes.get(ENGINE_IS_GIVEN) else {}


def note_real_clients(folder: Path, journal: WriteAheadNotes, checkpoint: Checkpoint) -> None:
    """Record that a run continues with real clients, which train like the sequential engine.

    Raises InputError if earlier rounds were simulated with batched clients, which round
    differently.
    """
    if stored_engine(checkpoint) == "batched":
        raise InputError(
            f"{folder} was simulated with the batched engine, and real clients round differently. "
            "Resume it with `fedloom simulate`, or choose another --out."
        )
    if ENGINE in journal.notes:  # A simulation may have been stopped before its first round.
        note_engine(journal, checkpoint, "sequential", is_given=False)
