"""A client's ledger: a file that records how much of its privacy budget the client has spent.

No server chooses the file, and it outlives runs, servers and this process. It has two separate
totals, since the epsilon of local DP is for the whole client and that of record DP for one record.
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

from ...common.errors import ClientBudgetExhausted, InputError
from ...common.files import read_small_file, write_atomically
from ...common.messages import TrainRequest
from ...common.privacy import noise
from ...common.privacy.accountant import (
    Accountant,
    DPSGDSteps,
    NoisySums,
    NoisyUploads,
    Releases,
    upload_cost,
)
from ...common.privacy.statement import EpsilonSpent
from ...common.settings import PrivacyTerms
from ...common.settings.privacy import NoiseMultiplier
from ...common.updates.round_inputs import ClientRoundInputs
from ...common.updates.transforms import GaussianNoise

FORMAT: Literal[2] = 2  # Format 1, which is still read, is the same without `records`.


class LedgerEntry(BaseModel):
    """The number of DP-SGD steps that one run has taken at one sampling rate and noise level."""

    run: str
    rate: Annotated[float, Field(gt=0, le=1)]
    noise_multiplier: NoiseMultiplier
    steps: Annotated[int, Field(ge=1, le=2**53)]


class LedgerContents(BaseModel):
    """The fields of a client's JSON file of privacy spending, from which epsilon is computed."""

    format: Literal[1, 2]
    uploads: int  # The number of uploads under local DP.
    cost: Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]  # Their total cost.
    records: list[LedgerEntry] = []  # The steps under record DP.

    def local_releases(self) -> Releases:
        """Return the client's noisy uploads in all runs with local DP, for computing epsilon."""
        return NoisyUploads(self.cost)

    def record_releases(self, run: str | None = None) -> Releases:
        """Return the DP-SGD steps of all runs with record DP, or only those of one run."""
        steps = Counter[tuple[float, float]]()
        for entry in self.records:
            if run in (None, entry.run):
                steps[entry.rate, entry.noise_multiplier] += entry.steps
        return tuple(NoisySums(rate, multiplier, n) for (rate, multiplier), n in steps.items())

    def with_upload(self, noise_multiplier: float) -> "LedgerContents":
        """Return a copy of the client's privacy spending with one more upload under local DP."""
        cost = self.cost + upload_cost(noise_multiplier)
        return self.model_copy(update={"uploads": self.uploads + 1, "cost": cost})

    def with_steps(self, run: str, steps: DPSGDSteps, noise_multiplier: float) -> "LedgerContents":
        """Return a copy of the client's privacy spending with one more round of DP-SGD steps.

        The round is merged with the run's earlier ones at the same sampling rate and noise level.
        """
        new = LedgerEntry(
            run=run,
            rate=steps.sampling_rate,
            noise_multiplier=noise_multiplier,
            steps=steps.num_steps,
        )
        others = []
        for entry in self.records:
            if (entry.run, entry.rate, entry.noise_multiplier) == (run, new.rate, noise_multiplier):
                new.steps += entry.steps
            else:
                others.append(entry)
        return self.model_copy(update={"records": [*others, new]})


class Ledger:
    """Records a client's privacy spending in a file, and enforces the client's own budget.

    Callers spend before anything leaves the client, so that a crash may waste budget but cannot
    hide its use.

    Args:
        terms: The client's budget and noise floor, and the path of the file.
        run: A name for this site's part in the current run.
    """

    def __init__(self, terms: PrivacyTerms, run: str = "") -> None:
        self._terms = terms
        self._path = terms.ledger_path
        self._run = run
        self._accountant = Accountant(terms.dp_budget_delta)

    def at_least_floor(self, noise_multiplier: float) -> float:
        """Return the server's noise multiplier, or the client's minimum (`dp_floor`) if larger."""
        return max(noise_multiplier, self._terms.dp_floor or 0)

    def check_upload(self, noise_multiplier: float) -> None:
        """Raise ClientBudgetExhausted if one more upload under local DP would exceed the budget."""
        with self._locked():
            self._after_upload(noise_multiplier)

    def spend_upload(self, noise_multiplier: float) -> None:
        """Record one upload under local DP, or raise an error if it exceeds the budget."""
        with self._locked():
            self._write(self._after_upload(noise_multiplier))

    def spend_steps(self, steps: DPSGDSteps, noise_multiplier: float) -> None:
        """Record one round under record DP, or raise an error if it exceeds the budget."""
        with self._locked():
            before = self._read()
            after = before.with_steps(self._run, steps, noise_multiplier)
            self._check_budget(
                before.record_releases(), after.record_releases(), "round", " for each record"
            )
            self._write(after)

    def spending(self, run_delta: float) -> list[EpsilonSpent]:
        """Return the epsilons that are not zero, for the client's privacy statement.

        The current run's epsilon is given at `run_delta`, and the totals at the client's own delta.
        """
        with self._locked():
            contents = self._read()
        own_delta = self._terms.dp_budget_delta
        totals = [
            ("Each record in this run", contents.record_releases(self._run), run_delta),
            ("Each record, over all runs with record dp", contents.record_releases(), own_delta),
            ("The whole site, over all runs with local dp", contents.local_releases(), own_delta),
        ]
        return [
            EpsilonSpent(f"{subject}, by the ledger", epsilon, delta)
            for subject, releases, delta in totals
            if (epsilon := Accountant(delta).epsilon(releases))
        ]

    def describe(self) -> str:
        """Say where privacy spending is recorded, and whether that file is shared or new."""
        text = f"The privacy ledger is {self._path}"
        if not self._terms.dp_ledger:
            text += ", which all of this user's clients on this machine share"
        if not self._path.exists():
            text += ". It is new, so its count starts from zero"
        return f"{text}."

    def _after_upload(self, noise_multiplier: float) -> LedgerContents:
        """Return the privacy spending after one more upload, or raise ClientBudgetExhausted."""
        before = self._read()
        after = before.with_upload(noise_multiplier)
        self._check_budget(before.local_releases(), after.local_releases(), "upload")
        return after

    def _check_budget(self, before: Releases, after: Releases, work: str, scope: str = "") -> None:
        """Raise ClientBudgetExhausted if the epsilon `after` exceeds the client's budget."""
        budget = self._terms.dp_budget
        epsilon = self._accountant.epsilon
        if budget and epsilon(after) > budget:
            raise ClientBudgetExhausted(
                f"Leaving: this client has spent epsilon {epsilon(before):.3g}{scope}, as "
                f"{self._path} records. One more {work} would make it {epsilon(after):.3g}, past "
                f"dp_budget {budget:g}, at a dp_budget_delta of {self._accountant.delta:g}."
            )

    def _write(self, contents: LedgerContents) -> None:
        fields = contents.model_dump(exclude_defaults=True) | {"format": FORMAT}
        # The remaining fields are only for people who open the file, and are never read back.
        fields["epsilon"] = self._accountant.epsilon(contents.local_releases())
        fields["delta"] = self._accountant.delta
        if contents.records:
            fields["record_epsilon"] = self._accountant.epsilon(contents.record_releases())
            fields["note"] = "uploads, cost and epsilon count only local dp"
        write_atomically(self._path, json.dumps(fields).encode(), 0o600)

    def _read(self) -> LedgerContents:
        if not self._path.exists():
            return LedgerContents(format=FORMAT, uploads=0, cost=0)
        try:
            return LedgerContents.model_validate(json.loads(read_small_file(self._path)))
        except (ValueError, RecursionError):
            raise InputError(
                f"The privacy ledger {self._path} is damaged, or from a newer fedloom, so what "
                "this client has spent is unknown. Restore it: deleting it would start the count "
                "afresh."
            ) from None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock the file of privacy spending, since several clients on one machine may share it."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{self._path}.lock"):
                yield
        except OSError as error:
            raise InputError(
                f"Cannot keep the privacy ledger {self._path}: {error.strerror}. Nothing is "
                "uploaded without it. Choose another --dp-ledger."
            ) from error


@dataclass(frozen=True)
class BudgetedGaussianNoise(GaussianNoise):
    """Adds local DP noise, at least the client's own minimum, and records the privacy cost."""

    ledger: Ledger

    def check_request(self, request: TrainRequest) -> None:
        """Check before any training that one more upload would stay within the budget."""
        super().check_request(request)
        self.ledger.check_upload(self.ledger.at_least_floor(request.noise_multiplier))

    def apply(self, delta: Tensor, turn: ClientRoundInputs) -> Tensor:
        """Record the upload's privacy cost, and return the update with Gaussian noise added."""
        noise_multiplier = self.ledger.at_least_floor(turn.request.noise_multiplier)
        self.ledger.spend_upload(noise_multiplier)
        std = noise_multiplier * self.settings.dp_clip
        # Seeded noise would break the client's terms, so the server's `dp_seeded` is ignored.
        return delta + noise.gaussian(len(delta), std, os.urandom)
