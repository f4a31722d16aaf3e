"""Showing the user's own traceback when no client on this machine can train.

One client's exception costs only its update. The server hears nothing of it but its type, so what
`run` and `simulate` know beyond that is kept here.
"""

from typing import TYPE_CHECKING

from ..common.errors import FedloomError

if TYPE_CHECKING:
    from ..server.coordination.driver import Driver
    from ..server.round import Parts
    from ..server.run import Play
    from ..server.state import GlobalState, Row

ENOUGH = 10  # clients that have all raised, to conclude that the rest would too


class Failures:
    def __init__(self) -> None:
        self._raised: set[int] = set()
        self._has_trained = False
        self._latest = "", ""
        self._in_this_round = False

    def note(self, client: int, cause: str, traceback: str) -> None:
        """How a client's training went. Both texts are empty unless it raised."""
        if traceback:
            self._raised.add(client)
            self._latest, self._in_this_round = (cause, traceback), True
        else:
            self._has_trained = True

    def explaining(self, play: "Play") -> "Play":
        """`play`, but ending the run with the latest traceback if exceptions leave it no hope."""
        from ..server.coordination.schedule import TooFewUpdates

        async def explained(
            driver: "Driver", parts: "Parts", state: "GlobalState"
        ) -> "tuple[GlobalState, Row]":
            number, experiment, self._in_this_round = state.round + 1, parts.experiment, False
            try:
                result = await play(driver, parts, state)
            except TooFewUpdates:
                if not self._in_this_round:
                    raise
                raise self._error(f"Round {number} has too few updates") from None
            # A schedule without a quorum would go on to the end, and learn nothing.
            is_last = number >= experiment.schedule.rounds
            enough = 1 if is_last else min(experiment.data.clients, ENOUGH)
            if len(self._raised) >= enough and not self._has_trained:
                raise self._error("No client could train")
            return result

        return explained

    def _error(self, what: str) -> FedloomError:
        cause, traceback = self._latest
        error = FedloomError(f"{what}, as training raised {cause}. The run can resume.")
        error.add_note(traceback.rstrip())
        return error
