"""Settings of privacy: the run's, and those on which a client insists."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from .group import Group, UserPath
from .machine import STATE_DIR

NOISE_RANGE = 1e-6, 1e6  # of a noise multiplier
FEWEST_MASKED = 3  # clients in a secure sum; of two, each could subtract its own update
MOST_MASKED = 100  # in one round, since rebuilding their secrets takes time as the cube of this

NoiseMultiplier = Annotated[float, Field(ge=NOISE_RANGE[0], le=NOISE_RANGE[1])]
Epsilon = Annotated[float, Field(ge=1e-3, le=1e9)]
Delta = Annotated[float, Field(ge=1e-12, lt=1)]


class PrivacySettings(Group):
    """Privacy"""

    dp: Literal["none", "central", "local"] = "none"
    """Differential privacy: noise on the server's sum, or on each update before it leaves."""
    dp_clip: Annotated[float, Field(ge=1e-4, le=1e6)] = 1.0
    """A client's whole update is scaled down to at most this L2 norm."""
    dp_noise_multiplier: NoiseMultiplier | None = None
    """The noise's deviation, as a multiple of `dp_clip`. Give this or `dp_epsilon`."""
    dp_epsilon: Epsilon | None = None
    """The budget for the whole run. The noise is calibrated to spend it over `rounds`."""
    dp_delta: Delta = 1e-5
    """The delta of (epsilon, delta)-differential privacy. Keep it well below 1 / clients."""
    dp_seeded: bool = False
    """Derive noise and sampling from `seed`, to repeat an experiment. It guarantees nothing."""
    secure_aggregation: bool = False
    """Clients mask their updates, so that the server learns only the weighted sum."""


class Protection(Group):
    """This client's own privacy"""

    dp_floor: NoiseMultiplier | None = None
    """Take part only under local DP, and never with a noise multiplier below this."""
    dp_budget: Epsilon | None = None
    """Take part only under local DP, and leave before epsilon, over all runs, passes this."""
    dp_budget_delta: Delta = 1e-5
    """The delta at which `dp_budget` holds."""
    dp_ledger: UserPath | None = None
    """The file that records this client's spending. Unset: one for this user on this machine."""

    @property
    def in_force(self) -> bool:
        return bool(self.dp_floor or self.dp_budget or self.dp_ledger)

    @property
    def ledger_path(self) -> Path:
        return self.dp_ledger or STATE_DIR / "privacy-ledger.json"
