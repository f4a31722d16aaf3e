"""A client's record of the privacy that it has spent, and the noise that it pays for there.

The record is a file that no server names. It outlives runs, servers and this process. It has two
accounts, since an epsilon for the whole client and one for each record do not mean the same.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Literal

import filelock
from pydantic import BaseModel, Field
from torch import Tensor

from ...common.errors import BudgetSpent, InputError
from ...common.files import read_small, replace
from ...common.messages import TrainRequest
from ...common.privacy import accounting, noise
from ...common.privacy.records import Steps
from ...common.privacy.statement import Spent
from ...common.settings import PrivacyTerms
from ...common.settings.privacy import NoiseMultiplier
from ...common.updates.transforms import LocalNoise
from ...common.updates.turn import Turn


class Entry(BaseModel):
    """Steps of record dp that were alike."""

    run: str
    rate: Annotated[float, Field(gt=0, le=1)]
    noise_multiplier: NoiseMultiplier
    steps: Annotated[int, Field(ge=1, le=2**53)]


class Accounts(BaseModel):
    # It is 1 until there are `records`, which a reader of format 1 would drop when it next wrote.
    format: Literal[1, 2]
    uploads: int  # under local dp
    cost: Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]  # of those
    records: list[Entry] = []

    def of_client(self, delta: float) -> float:
        return accounting.gaussian_epsilon(self.cost, delta)

    def of_records(self, delta: float, run: str | None = None) -> float:
        sums = Counter[tuple[float, float]]()
        for entry in self.records:
            if run in (None, entry.run):
                sums[entry.rate, entry.noise_multiplier] += entry.steps
        return accounting.sampled_epsilon(sums, delta)


class Ledger:
    """Spend before anything leaves: a crash may then waste budget, but cannot hide its use."""

    def __init__(self, terms: PrivacyTerms, run: str = "") -> None:
        """`run` is a name for this site's part in the present run."""
        self.terms, self._path, self._run = terms, terms.ledger_path, run

    def afford(self, noise_multiplier: float) -> None:
        """Raises BudgetSpent if one more upload with this noise would be too many."""
        with self._turn():
            self._after(noise_multiplier)

    def spend(self, noise_multiplier: float) -> None:
        """For one upload under local dp."""
        with self._turn():
            after = self._after(noise_multiplier)
            self._write(after, after.of_records(self.terms.dp_budget_delta))

    def spend_steps(self, steps: Steps, noise_multiplier: float) -> None:
        """For one round under record dp."""
        new = Entry(
            run=self._run, rate=steps.rate, noise_multiplier=noise_multiplier, steps=steps.number
        )
        with self._turn():
            before, delta = self._read(), self.terms.dp_budget_delta
            alike = [e for e in before.records if e.model_copy(update={"steps": new.steps}) == new]
            new.steps += sum(entry.steps for entry in alike)
            records = [*(entry for entry in before.records if entry not in alike), new]
            after = before.model_copy(update={"format": 2, "records": records})
            epsilon = after.of_records(delta)
            if self.terms.dp_budget and epsilon > self.terms.dp_budget:
                raise self._spent("each record", before.of_records(delta), "round", epsilon)
            self._write(after, epsilon)

    def spending(self, delta: float) -> list[Spent]:
        """For a privacy statement. `delta` is the run's."""
        with self._turn():
            accounts, own = self._read(), self.terms.dp_budget_delta
        found = [
            ("Each record in this run", accounts.of_records(delta, self._run), delta),
            ("Each record, over all runs with record dp", accounts.of_records(own), own),
            ("The whole site, over all runs with local dp", accounts.of_client(own), own),
        ]
        return [Spent(f"{who}, by the ledger", used, at) for who, used, at in found if used]

    def describe(self) -> str:
        shared = ", which all of this user's clients on this machine share"
        new = ". It is new, so its count starts from zero" * (not self._path.exists())
        return f"The privacy ledger is {self._path}{shared * (not self.terms.dp_ledger)}{new}."

    def _after(self, noise_multiplier: float) -> Accounts:
        before, delta = self._read(), self.terms.dp_budget_delta
        cost = before.cost + accounting.local_cost(noise_multiplier)
        after = before.model_copy(update={"uploads": before.uploads + 1, "cost": cost})
        if self.terms.dp_budget and after.of_client(delta) > self.terms.dp_budget:
            raise self._spent("", before.of_client(delta), "upload", after.of_client(delta))
        return after

    def _spent(self, unit: str, before: float, work: str, after: float) -> BudgetSpent:
        return BudgetSpent(
            f"Leaving: this client has spent epsilon {before:.3g}{unit and f' for {unit}'}, as "
            f"{self._path} records. One more {work} would make it {after:.3g}, past dp_budget "
            f"{self.terms.dp_budget:g}, at a dp_budget_delta of {self.terms.dp_budget_delta:g}."
        )

    def _write(self, accounts: Accounts, record_epsilon: float) -> None:
        delta = self.terms.dp_budget_delta
        told: dict[str, object] = {"epsilon": accounts.of_client(delta), "delta": delta}
        if accounts.records:  # All of `told` is only for people.
            told["record_epsilon"] = record_epsilon
            told["note"] = "uploads, cost and epsilon count only local dp"
        content = accounts.model_dump(exclude_defaults=True) | told
        replace(self._path, json.dumps(content).encode(), 0o600)

    def _read(self) -> Accounts:
        if not self._path.exists():
            return Accounts(format=1, uploads=0, cost=0)
        try:
            return Accounts.model_validate(json.loads(read_small(self._path)))
        except (ValueError, RecursionError):
            raise InputError(
                f"The privacy ledger {self._path} is damaged, or from a newer fedloom, so what "
                "this client has spent is unknown. Restore it: deleting it would start the count "
                "afresh."
            ) from None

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

    def admit(self, request: TrainRequest) -> None:
        super().admit(request)
        self.ledger.afford(self._multiplier(request))

    def apply(self, delta: Tensor, turn: Turn) -> Tensor:
        self.ledger.spend(multiplier := self._multiplier(turn.request))
        # A server's wish for seeded noise would void this client's terms.
        return delta + noise.gaussian(len(delta), multiplier * self.privacy.dp_clip, os.urandom)

    def _multiplier(self, request: TrainRequest) -> float:
        return max(request.noise_multiplier, self.ledger.terms.dp_floor or 0)
