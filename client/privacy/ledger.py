"""A client's own terms for local differential privacy, and its record of what it has spent.

The record is a file that no server names. It outlives runs, servers and this process.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import filelock

from ...common.errors import InputError
from ...common.files import replace
from ...common.privacy import accounting
from ...common.settings import Protection

FORMAT = 1


class BudgetSpent(Exception):
    """The client has given all that it was allowed to. The message says how much."""


class Ledger:
    def __init__(self, terms: Protection) -> None:
        self.terms, self._path = terms, terms.ledger_path

    def afford(self, noise_multiplier: float) -> None:
        with self._turn():
            self._after(noise_multiplier)

    def spend(self, noise_multiplier: float) -> None:
        """Call this before the upload: a crash may then waste budget, but cannot hide its use."""
        with self._turn():
            replace(self._path, json.dumps(self._after(noise_multiplier)).encode(), 0o600)

    def _after(self, noise_multiplier: float) -> dict[str, float]:
        uploads, before = self._read()
        cost, delta = before + accounting.local_cost(noise_multiplier), self.terms.dp_budget_delta
        epsilon = accounting.gaussian_epsilon(cost, delta)
        if self.terms.dp_budget and epsilon > self.terms.dp_budget:
            raise BudgetSpent(
                f"Leaving: this client has spent epsilon "
                f"{accounting.gaussian_epsilon(before, delta):.3g}, as {self._path} records. One "
                f"more upload would make it {epsilon:.3g}, past dp_budget {self.terms.dp_budget:g}."
            )
        told = {"epsilon": epsilon, "delta": delta}  # for people; the cost is what counts
        return {"format": FORMAT, "uploads": uploads + 1, "cost": cost, **told}

    def _read(self) -> tuple[int, float]:
        if not self._path.exists():
            return 0, 0.0
        try:
            record = json.loads(self._path.read_bytes())
            if record["format"] == FORMAT and 0 <= record["cost"] < float("inf"):
                return int(record["uploads"]), record["cost"]
        except (ValueError, KeyError, TypeError):
            pass
        raise InputError(
            f"The privacy ledger {self._path} is damaged, or from a newer fedloom, so what this "
            "client has spent is unknown. Restore it: deleting it would start the count afresh."
        )

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{self._path}.lock"):  # Clients on one machine may share it.
                yield
        except OSError as error:
            raise InputError(
                f"Cannot keep the privacy ledger {self._path}: {error.strerror}. Nothing is "
                "uploaded without it. Choose another --dp-ledger."
            ) from error
