"""How a stored run has ended, which decides whether its scores are a result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from ...common.settings import Experiment
from ...common.text import count
from ...server.coordination.events import Event
from ...server.evaluation.stopping import early_stop
from ...server.run import Stop
from ...server.state import Row


@dataclass(frozen=True)
class Ending:
    kind: Literal["finished", "stopped early", "interrupted", "failed"]
    round: int  # the last that is complete
    cause: str = ""  # of an early stop, as in "at the target accuracy", or a failure's message

    @property
    def is_result(self) -> bool:
        return self.kind in ("finished", "stopped early")

    def describe(self, planned: int) -> str:
        done = f"{self.round:,} of {count(planned, 'round')}"
        return {
            "finished": f"Finished {count(self.round, 'round')}.",
            "stopped early": f"Stopped early after {done}, {self.cause}.",
            # Neither Ctrl-C nor a kill leaves a trace, so the folder looks like a live run's.
            "interrupted": f"Interrupted after {done}, or still running.",
            "failed": f"Failed after {done}: {self.cause}",
        }[self.kind]


def ending_of(experiment: Experiment, rows: Sequence[Row], events: Iterable[Event]) -> Ending:
    """The rows are asked first, since the log may be missing or lag behind them."""
    # A table's run is first stored when its sites have agreed on the schema, before round 0.
    schedule, done = experiment.schedule, rows[-1]["round"] if rows else 0
    if done >= schedule.rounds:
        return Ending("finished", done)
    if rows and (cause := early_stop(schedule, rows)):
        return Ending("stopped early", done, cause)

    ending = Ending("interrupted", done)
    for event in events:
        if event.kind == "budget":
            return Ending("stopped early", done, "at the privacy budget")  # It stays spent.
        if event.kind == "stop":
            ending = Ending("stopped early", done, Stop.ending)
        elif event.kind == "error":
            ending = Ending("failed", done, event.text or event.facts.get("error", ""))
        elif event.kind in ("start", "resume"):  # An earlier attempt's failure is over.
            ending = Ending("interrupted", done)
    return ending
