"""Showing the user's own traceback when no client on this machine can train.

One client's exception costs only its update, and over a network the server learns only its type.
`fedloom run` and `fedloom simulate` have their clients at hand, and record the tracebacks here.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ...common.errors import FedloomError
from ...common.settings import Experiment
from ..coordination.schedule import TooFewUpdates

ENOUGH_CLIENTS = 10  # If this many clients have raised and none has trained, the rest would too.


class ClientErrors:
    """Tracks training exceptions of the clients that `run` or `simulate` has started."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._failed_clients: set[int] = set()
        self._any_trained = False
        self._raised_in_this_round = False
        self._latest_cause = ""
        self._latest_traceback = ""

    def record(self, client: int, cause: str, traceback: str) -> None:
        """Record the cause and traceback of a client's training error (both empty on success)."""
        if traceback:
            self._failed_clients.add(client)
            self._latest_cause = cause
            self._latest_traceback = traceback
            self._raised_in_this_round = True
        else:
            self._any_trained = True

    @contextmanager
    def explain_round(self, number: int) -> Iterator[None]:
        """Show a client's traceback if the round in this `with` block fails from client errors.

        The run then ends with the latest traceback that was recorded.
        """
        self._raised_in_this_round = False
        try:
            yield
        except TooFewUpdates:
            if not self._raised_in_this_round:
                raise
            raise self._error(f"Round {number} has too few updates") from None
        # A schedule that needs no minimum of updates would run to the end and learn nothing.
        is_last = number >= self._experiment.schedule.rounds
        enough = 1 if is_last else min(self._experiment.data.clients, ENOUGH_CLIENTS)
        if len(self._failed_clients) >= enough and not self._any_trained:
            raise self._error("No client could train")

    def _error(self, what: str) -> FedloomError:
        error = FedloomError(
            f"{what}, as training raised {self._latest_cause}. The run can resume."
        )
        error.add_note(self._latest_traceback.rstrip())
        return error
