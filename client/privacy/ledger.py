"""A client's own terms for local differential privacy, and its record of what it has spent.

The record is a file that no server names. It outlives runs, servers and this process.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import filelock
from torch import Tensor

from ...common.errors import BudgetSpent, InputError
from ...common.files import read_small, replace
from ...common.privacy import accounting, noise
from ...common.settings import Protection
from ...common.updates.transforms import LocalNoise
from ...common.updates.turn import Turn
from ...proto import federation_pb2 as pb

FORMAT = 1


class Ledger:
    def __init__(self, terms: Protection) -> None:
        self.terms, self._path = terms, terms.ledger_path

    def afford(self, noise_multiplier: float) -> None:
        """Raises BudgetSpent if one more upload with this noise would be too many."""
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
            record = json.loads(read_small(self._path))
            if record["format"] == FORMAT and 0 <= record["cost"] < float("inf"):
                return int(record["uploads"]), float(record["cost"])
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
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


@dataclass(frozen=True)
class NoiseOnOwnTerms(LocalNoise):
    """Local noise that is at least the client's own floor, and is paid for in its ledger."""

    ledger: Ledger

    def admit(self, request: pb.TrainRequest) -> None:
        super().admit(request)
        self.ledger.afford(self._multiplier(request))

    def apply(self, delta: Tensor, turn: Turn) -> Tensor:
        self.ledger.spend(multiplier := self._multiplier(turn.request))
        # A server's wish for seeded noise would void this client's terms.
        return delta + noise.gaussian(len(delta), multiplier * self.privacy.dp_clip, os.urandom)

    def _multiplier(self, request: pb.TrainRequest) -> float:
        return max(request.noise_multiplier, self.ledger.terms.dp_floor or 0)
