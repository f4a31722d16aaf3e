"""Whether a run's scores end it before its last round."""

from collections.abc import Callable, Sequence
from itertools import islice

from ...common.settings import Schedule
from ...common.text import count
from ..state import Row
from .scores import best_row, is_ranked, score


def asks_to_stop(on_round: Callable[[Row], object], row: Row) -> bool:
    """Only True does, and not any true value: a logger's call may return a handle."""
    answer = on_round(dict(row))
    return getattr(answer, "tolist", lambda: answer)() is True  # NumPy's and PyTorch's too


def early_stop(schedule: Schedule, rows: Sequence[Row]) -> str:
    """Why the run ends with the last of these rows, to follow "Finished". Empty if it goes on."""
    target, patience = schedule.target_accuracy, schedule.patience
    if target and rows and (score(rows[-1], "accuracy") or 0) >= target:
        return "at the target accuracy"
    if patience:
        # The best of all is among these, or the run would have ended before.
        scored = (row for row in reversed(rows) if is_ranked(row))
        latest = list(islice(scored, patience + 1))[::-1]
        if len(latest) > patience and best_row(latest) is latest[0]:
            return f"with no gain on round {latest[0]['round']} in {count(patience, 'evaluation')}"
    return ""
