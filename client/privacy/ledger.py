"""A client's ledger: a file that records how much of its privacy budget the client has spent.

No server chooses the file, and it outlives runs, servers and this process. Two things spend the
budget: DP-SGD steps under record-level differential privacy (DP), and noisy uploads under local DP.
Both reveal something about the same records, so the budget limits their combined cost.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, Field
from torch import Tensor

from ...common.errors import ClientBudgetExhausted, InputError
from ...common.files import read_small_file
from ...common.messages import TrainRequest
from ...common.privacy import noise
from ...common.privacy.accountant import (
    Accountant,
    DPSGDSteps,
    NoisySums,
    NoisyUploads,
    upload_cost,
    with_replacement,
)
from ...common.settings import PrivacyTerms
from ...common.settings.privacy import NoiseMultiplier
from ...common.statement.sections import EpsilonSpent
from ...common.updates.round_inputs import ClientRoundInputs
from ...common.updates.transforms import GaussianNoise
from .ledger_file import lock_ledger, write_ledger

FORMAT: Literal[2] = 2  # Format 1, which is still read, is the same without `records`.


class LedgerEntry(BaseModel):
    """The number of DP-SGD steps that one run has taken at one sampling rate and noise level."""

    run: str
    rate: Annotated[float, Field(gt=0, le=1)]
    noise_multiplier: NoiseMultiplier
    steps: Annotated[int, Field(ge=1, le=2**53)]
    group: str = ""  # The column whose groups were sampled and clipped, if not single records.


class LedgerContents(BaseModel):
    """The fields of a client's JSON file of privacy spending, from which epsilon is computed."""

    format: Literal[1, 2]
    uploads: int  # The number of uploads under local DP.
    cost: Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]  # Their total cost.
    records: list[LedgerEntry] = []  # The steps under record DP.

    @property
    def unit(self) -> str:
        """What the reported epsilon protects: one "record", or one "group" of records.

        A group is, for example, all rows of one patient. It is the unit only if all DP-SGD steps
        used the same groups.
        """
        groups = {entry.group for entry in self.records}
        return "group" if len(groups) == 1 and all(groups) else "record"

    def local_releases(self) -> NoisyUploads:
        """Return the client's noisy uploads in all runs with local DP, for computing epsilon."""
        return NoisyUploads(self.cost)

    def record_releases(self) -> tuple[NoisySums, ...]:
        """Return the DP-SGD steps of all runs, as input for computing the privacy cost (epsilon).

        Steps with the same sampling rate and noise level are counted together. The resulting
        epsilon is for adding or removing one record, or one group of records if `unit` is "group".
        """
        is_for_records = self.unit == "record"
        steps = Counter[tuple[float, float, bool]]()
        for entry in self.records:
            # Adding or removing a record replaces its group by another.
            is_replaced = is_for_records and bool(entry.group)
            steps[entry.rate, entry.noise_multiplier, is_replaced] += entry.steps
        return tuple(
            NoisySums(rate, multiplier, repeats, is_replaced)
            for (rate, multiplier, is_replaced), repeats in steps.items()
        )

    def total_epsilon(self, delta: float, *, is_replaced: bool = False) -> float:
        """Return the privacy cost (epsilon) of all of this client's runs together.

        By default, epsilon limits how much adding or removing one record can affect the results.
        With `is_replaced`, it limits the effect of replacing one record by another. If `unit` is
        "group", a whole group of records takes the place of one record.
        """
        uploads = self.local_releases()
        if not self.records:
            return Accountant(delta).epsilon(uploads)
        steps = with_replacement(self.record_releases()) if is_replaced else self.record_releases()
        return Accountant(delta).epsilon(steps + uploads.as_sums())

    def of_run(self, run: str) -> "LedgerContents":
        """Return only the DP-SGD steps that one run has taken."""
        entries = [entry for entry in self.records if entry.run == run]
        return LedgerContents(format=FORMAT, uploads=0, cost=0, records=entries)

    def with_uploads(self, noise_multiplier: float, count: int) -> "LedgerContents":
        """Return a copy of the client's privacy spending with more uploads under local DP."""
        cost = self.cost + count * upload_cost(noise_multiplier)
        return self.model_copy(update={"uploads": self.uploads + count, "cost": cost})

    def with_steps(self, new: LedgerEntry) -> "LedgerContents":
        """Return a copy of the client's privacy spending with one more round of DP-SGD steps.

        The round is merged with the run's earlier ones that differ only in their number of steps.
        """
        steps = new.steps
        others = []
        for entry in self.records:
            if entry.model_copy(update={"steps": new.steps}) == new:
                steps += entry.steps
            else:
                others.append(entry)
        merged = new.model_copy(update={"steps": steps})
        return self.model_copy(update={"records": [*others, merged]})


class Ledger:
    """Records a client's privacy spending in a file, and enforces the client's own budget.

    Callers spend before anything leaves the client, so that a crash may waste budget but cannot
    hide its use.

    Args:
        terms: The client's budget and noise floor, and the path of the file.
        run: A name for this site's part in the current run.
        group: The column whose groups are the unit of record DP in the current run, if any.
    """

    def __init__(self, terms: PrivacyTerms, run: str = "", group: str = "") -> None:
        self._terms = terms
        self._path = terms.ledger_path
        self._run = run
        self._group = group
        self._accountant = Accountant(terms.dp_budget_delta)

    def at_least_floor(self, noise_multiplier: float) -> float:
        """Return the server's noise multiplier, or the client's minimum (`dp_floor`) if larger."""
        return max(noise_multiplier, self._terms.dp_floor or 0)

    def surely_covers(self, run_epsilon: float | None, run_delta: float) -> bool:
        """Return whether the budget covers a run with this limit, without computing any epsilon."""
        if not (budget := self._terms.dp_budget):
            return True
        with self._locked():
            contents = self._read()
        is_unused = not (contents.cost or contents.records)
        is_within = run_epsilon is not None and run_epsilon <= budget
        return is_unused and is_within and run_delta <= self._terms.dp_budget_delta

    def covers(self, rounds: int, noise_multiplier: float, steps: DPSGDSteps | None) -> bool:
        """Return whether the budget covers this many more rounds.

        A round has `steps` under record DP, and one upload under local DP, where `steps` is None.
        """
        with self._locked():
            contents = self._read()
        after = self._with_rounds(contents, rounds, noise_multiplier, steps)
        budget = self._terms.dp_budget
        return not budget or after.total_epsilon(self._terms.dp_budget_delta) <= budget

    def check_round(self, noise_multiplier: float, steps: DPSGDSteps | None = None) -> None:
        """Raise ClientBudgetExhausted if one more round would exceed the budget."""
        with self._locked():
            self._after_round(noise_multiplier, steps)

    def spend_upload(self, noise_multiplier: float) -> None:
        """Record one upload under local DP, or raise an error if it exceeds the budget."""
        with self._locked():
            self._write(self._after_round(noise_multiplier, None))

    def spend_steps(self, steps: DPSGDSteps, noise_multiplier: float) -> None:
        """Record the privacy cost of one round of DP-SGD, or raise if it exceeds the budget."""
        with self._locked():
            self._write(self._after_round(noise_multiplier, steps))

    def spending(self, run_delta: float) -> list[EpsilonSpent]:
        """Return the privacy budget (epsilon) that the client has spent, to show to its user.

        Epsilons of zero are left out.

        The current run's epsilon is given at `run_delta`, and the totals at the client's own delta.
        """
        with self._locked():
            contents = self._read()
        own_delta = self._terms.dp_budget_delta
        all_runs = "over all runs with record or local dp"
        lines = []
        with suppress(InputError):  # Local DP without a budget does not need the `dp` extra.
            if (this_run := contents.of_run(self._run)).records:
                lines.append(_unit_spending(this_run, "in this run", run_delta))
            if contents.records:
                lines.append(_unit_spending(contents, all_runs, own_delta))
            if epsilon := self._accountant.epsilon(contents.local_releases()):
                subject = "The whole site, over all runs with local dp, by the ledger"
                lines.append(EpsilonSpent(subject, epsilon, own_delta))
        return lines

    def describe(self) -> str:
        """Say where privacy spending is recorded, and whether that file is shared or new."""
        text = f"The privacy ledger is {self._path}"
        if not self._terms.dp_ledger:
            text += ", which all of this user's clients on this machine share"
        if not self._path.exists():
            text += ". It is new, so its count starts from zero"
        return f"{text}."

    def _with_rounds(
        self, before: LedgerContents, rounds: int, noise_multiplier: float, steps: DPSGDSteps | None
    ) -> LedgerContents:
        """Return the privacy spending after more rounds of DP-SGD or, without steps, of uploads."""
        if steps is None:
            return before.with_uploads(noise_multiplier, rounds)
        entry = LedgerEntry(
            run=self._run,
            rate=steps.sampling_rate,
            noise_multiplier=noise_multiplier,
            steps=rounds * steps.num_steps,
            group=self._group,
        )
        return before.with_steps(entry)

    def _after_round(self, noise_multiplier: float, steps: DPSGDSteps | None) -> LedgerContents:
        """Return the privacy spending after one more round, or raise ClientBudgetExhausted."""
        before = self._read()
        after = self._with_rounds(before, 1, noise_multiplier, steps)
        self._check_budget(before, after, "round" if steps else "upload")
        return after

    def _check_budget(self, before: LedgerContents, after: LedgerContents, work: str) -> None:
        """Raise ClientBudgetExhausted if the total epsilon `after` exceeds the client's budget."""
        budget = self._terms.dp_budget
        delta = self._terms.dp_budget_delta
        if budget and (epsilon := after.total_epsilon(delta)) > budget:
            scope = f" for each {after.unit}" if after.records else ""
            shown = next(t for n in range(3, 18) if float(t := f"{epsilon:.{n}g}") > budget)
            raise ClientBudgetExhausted(
                f"Leaving: this client has spent epsilon {before.total_epsilon(delta):.3g}, as "
                f"{self._path} records. One more {work} would make it {shown}{scope}, past "
                f"dp_budget {budget:g}, at a dp_budget_delta of {delta:g}."
            )

    def _write(self, contents: LedgerContents) -> None:
        fields = contents.model_dump(exclude_defaults=True) | {"format": FORMAT}
        # The remaining fields are only for people who open the file, and are never read back.
        with suppress(InputError):  # Local DP without a budget does not need the `dp` extra.
            fields["epsilon"] = self._accountant.epsilon(contents.local_releases())
            fields["delta"] = self._accountant.delta
            if contents.records:
                fields["record_epsilon"] = self._accountant.epsilon(contents.record_releases())
                fields["total_epsilon"] = contents.total_epsilon(self._accountant.delta)
                fields["note"] = (
                    "uploads, cost and epsilon count only local dp, and record_epsilon only record "
                    "dp. The budget holds for total_epsilon"
                )
        write_ledger(self._path, json.dumps(fields))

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
            with lock_ledger(self._path):
                yield
        except OSError as error:
            raise InputError(
                f"Cannot keep the privacy ledger {self._path}: {error.strerror}. Nothing is "
                "uploaded without it. Choose another --dp-ledger."
            ) from error


def _unit_spending(contents: LedgerContents, scope: str, delta: float) -> EpsilonSpent:
    """Return the total privacy cost (epsilon) in a client's ledger, with a label for the user.

    The ledger is the file that records the client's privacy spending. The cost applies to any one
    record, or to any one group of records, such as a patient's rows.
    """
    return EpsilonSpent(
        f"Each {contents.unit} {scope}, by the ledger",
        epsilon=contents.total_epsilon(delta),
        delta=delta,
        replacement_epsilon=contents.total_epsilon(delta, is_replaced=True),
        unit=contents.unit,
    )


@dataclass(frozen=True)
class BudgetedGaussianNoise(GaussianNoise):
    """Adds local DP noise, at least the client's own minimum, and records the privacy cost."""

    ledger: Ledger

    def check_request(self, request: TrainRequest) -> None:
        """Check before any training that one more upload would stay within the budget."""
        super().check_request(request)
        self.ledger.check_round(self.ledger.at_least_floor(request.noise_multiplier))

    def apply(self, delta: Tensor, turn: ClientRoundInputs) -> Tensor:
        """Record the upload's privacy cost, and return the update with Gaussian noise added."""
        noise_multiplier = self.ledger.at_least_floor(turn.request.noise_multiplier)
        self.ledger.spend_upload(noise_multiplier)
        std = noise_multiplier * self.settings.dp_clip
        # Seeded noise would break the client's terms, so the server's `dp_seeded` is ignored.
        return delta + noise.gaussian(len(delta), std, os.urandom)
