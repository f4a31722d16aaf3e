"""Settings of privacy: the run's, and those on which a client insists."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from .group import Group, UserPath
from .machine import STATE_DIR
from .table import Names, names_in

NOISE_RANGE = 1e-6, 1e6  # of a noise multiplier
CLIP_RANGE = 1e-4, 1e6
FEWEST_MASKED = 3  # clients in a secure sum; of two, each could subtract its own update
MOST_MASKED = 100  # in one round, since rebuilding their secrets takes time as the cube of this

NoiseMultiplier = Annotated[float, Field(ge=NOISE_RANGE[0], le=NOISE_RANGE[1])]
Epsilon = Annotated[float, Field(ge=1e-3, le=1e9)]
Delta = Annotated[float, Field(ge=1e-12, lt=1)]
REQUIREMENTS = ("dp", "secure-aggregation")


def _requirements(text: str) -> str:
    names = [name.lower().replace("_", "-") for name in names_in(text)]
    if not set(names) <= set(REQUIREMENTS):
        raise ValueError(f"should be {' or '.join(REQUIREMENTS)}, or both with a comma between")
    return ",".join(names)


class PrivacySettings(Group):
    """Privacy"""

    dp: Literal["none", "central", "local", "record"] = "none"
    """Differential privacy: noise on the server's sum, on each update before it leaves, or on
    each step of training. The first two protect whole clients, and the last single records."""
    dp_clip: Annotated[float, Field(ge=CLIP_RANGE[0], le=CLIP_RANGE[1])] = 1.0
    """A client's whole update, or under record dp each record's gradient, is scaled down to at
    most this L2 norm."""
    dp_clip_quantile: Annotated[float, Field(ge=0.1, le=0.9)] | None = None
    """Under central dp, let the clip follow this quantile of the updates' norms, such as 0.5.
    `dp_clip` is then only where it starts."""
    dp_noise_multiplier: NoiseMultiplier | None = None
    """The noise's deviation, as a multiple of `dp_clip`. Give this or `dp_epsilon`."""
    dp_epsilon: Epsilon | None = None
    """The budget for the whole run. The noise is calibrated to spend it over `rounds`."""
    dp_delta: Delta = 1e-5
    """The delta of (epsilon, delta)-differential privacy. Keep it well below 1 / clients, or
    under record dp 1 / records."""
    dp_seeded: bool = False
    """Derive noise and sampling from `seed`, to repeat an experiment. It guarantees nothing."""
    secure_aggregation: bool = False
    """Clients mask their updates, so that the server learns only the weighted sum."""


class Protection(Group):
    """This client's own privacy"""

    require: Annotated[Names, AfterValidator(_requirements)] | None = None
    """Leave a run that lacks these: dp, secure-aggregation, or both. dp is unseeded noise that this
    client adds itself, local or record, and needs `dp_budget`."""
    dp_floor: NoiseMultiplier | None = None
    """Never add noise with a multiplier below this. It demands local DP, or `require` dp."""
    dp_budget: Epsilon | None = None
    """Leave before epsilon, over all runs, passes this. It demands local DP, or `require` dp."""
    dp_budget_delta: Delta = 1e-5
    """The delta at which `dp_budget` holds."""
    dp_ledger: UserPath | None = None
    """The file that records this client's spending. Unset: one for this user on this machine."""

    def requires(self, name: str) -> bool:
        return name in names_in(self.require)

    @property
    def in_force(self) -> bool:
        return bool(self.dp_floor or self.dp_budget or self.dp_ledger)

    @property
    def ledger_path(self) -> Path:
        return self.dp_ledger or STATE_DIR / "privacy-ledger.json"
