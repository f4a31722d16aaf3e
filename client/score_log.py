"""A client's own scores in one run, kept on its disk so that a restart loses none of them.

Under DP or secure aggregation the server never sees these scores, so it could not send them back.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..common.files import OWNER_ONLY, append_durably
from .state import RunStateDir, StateDir

Row = dict[str, Any]


class ScoreLog:
    """The rows of a client's metrics.csv and sites.csv, as lines of JSON in its state folder.

    Args:
        state_dir: The folder for the client's state. The clients of `fedloom run` write no results,
            and so keep their scores only in memory.
        run: The run's id.
        data_key: A number that identifies the client's data, which the scores are about.
    """

    def __init__(self, state_dir: RunStateDir, run: str, data_key: int) -> None:
        self._rows: dict[str, dict[int, Row]] = {"holdout": {}, "comparison": {}}  # By round.
        self._path: Path | None = None
        if not isinstance(state_dir, StateDir):
            return
        tag = hashlib.sha256(f"{run} {data_key}".encode()).hexdigest()[:16]
        self._path = state_dir.root / f"scores-{tag}.jsonl"
        with suppress(OSError):
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError):  # A crash may have cut it short.
                    kind, round_number, row = json.loads(line)
                    self._rows[kind][round_number] = row

    def add_holdout(self, round_number: int, row: Row) -> None:
        """Store a round's holdout scores, replacing those of an earlier attempt at the round."""
        self._add("holdout", round_number, row)

    def add_comparison(self, round_number: int, row: Row) -> None:
        """Store the scores of a round's global model and of a model trained only on local data."""
        self._add("comparison", round_number, row)

    def history_before(self, round_number: int) -> list[Row]:
        """Return the rows of metrics.csv for all earlier rounds."""
        rows = self._rows["holdout"]
        return [rows[number] for number in sorted(rows) if number < round_number]

    def comparison_rows(self, round_number: int) -> list[Row]:
        """Return the stored comparison of a round's global model with the client's own, if any."""
        row = self._rows["comparison"].get(round_number)
        return [row] if row else []

    def _add(self, kind: str, round_number: int, row: Row) -> None:
        self._rows[kind][round_number] = row
        if self._path:
            with suppress(OSError):  # Without a disk, the scores last as long as the process.
                line = "\n" + json.dumps([kind, round_number, row])
                append_durably(self._path, line.encode(), OWNER_ONLY)
