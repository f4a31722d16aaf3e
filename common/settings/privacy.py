"""Settings of privacy: the mechanisms that a run uses, and the protection that a client demands."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ..traits import PartTraits
from .group import NameList, SettingsGroup, UserPath, ignored_unless, split_names
from .runtime import DEFAULT_STATE_DIR

NOISE_RANGE = 1e-6, 1e6  # The smallest and the largest noise multiplier.
CLIP_RANGE = 1e-4, 1e6
MIN_MASKED_CLIENTS = 3  # In a sum of two, each client could subtract its own update.
MAX_MASKED_CLIENTS = 100  # The time to rebuild a round's secrets grows as the cube of its clients.
REQUIREMENTS = ("dp", "secure-aggregation")

NoiseMultiplier = Annotated[float, Field(ge=NOISE_RANGE[0], le=NOISE_RANGE[1])]
Epsilon = Annotated[float, Field(ge=1e-3, le=1e9)]
Delta = Annotated[float, Field(ge=1e-12, lt=1)]


class PrivacySettings(SettingsGroup):
    """Settings that turn on differential privacy (DP) and secure aggregation for a run."""

    title = "Privacy"

    dp: Literal["none", "central", "local", "record"] = "none"
    """Differential privacy. central adds noise to the server's sum, local to each update before it
    is sent, and record to each training step. The first two protect whole clients, and the last
    protects single records."""
    dp_clip: Annotated[float, Field(ge=CLIP_RANGE[0], le=CLIP_RANGE[1])] = 1.0
    """Clip each client's update to at most this L2 norm. Under record dp, clip each record's
    gradient."""
    dp_clip_quantile: Annotated[float, Field(ge=0.1, le=0.9)] | None = None
    """Under central dp, adapt the clipping norm to this quantile of the updates' norms, such as
    0.5. `dp_clip` is then its initial value."""
    dp_noise_multiplier: NoiseMultiplier | None = None
    """The noise's standard deviation, as a multiple of `dp_clip`. Give this or `dp_epsilon`."""
    dp_epsilon: Epsilon | None = None
    """The privacy budget for the whole run. The noise is calibrated to spend it over `rounds`."""
    dp_delta: Delta = 1e-5
    """The delta of (epsilon, delta)-differential privacy. Keep it well below 1 / clients, or
    under record dp 1 / records."""
    dp_seeded: bool = False
    """Derive the noise and the sampling from `seed`, to repeat an experiment. The run then has no
    privacy guarantee."""
    secure_aggregation: bool = False
    """Clients mask their updates, so that the server learns only the weighted sum."""

    def parts(self) -> Iterator[PartTraits]:
        """Yield the settings that the chosen kind of differential privacy leaves unused."""
        name = f"dp {self.dp}"
        dp_settings = ("dp_clip", "dp_noise_multiplier", "dp_epsilon", "dp_delta", "dp_seeded")
        readers = {setting: ["central", "local", "record"] for setting in dp_settings}
        readers["dp_clip_quantile"] = ["central"]
        yield PartTraits(name, ignores=ignored_unless(self.dp, readers))


def _normalize_requirements(text: str) -> str:
    names = [name.lower().replace("_", "-") for name in split_names(text)]
    if not set(names) <= set(REQUIREMENTS):
        raise ValueError(f"should be {' or '.join(REQUIREMENTS)}, or both with a comma between")
    return ",".join(names)


class PrivacyTerms(SettingsGroup):
    """The privacy that a client demands for itself, whatever the server asks for."""

    title = "This client's own privacy"

    require: Annotated[NameList, AfterValidator(_normalize_requirements)] | None = None
    """Refuse to take part in a run that lacks these: dp, secure-aggregation, or both. Here dp means
    unseeded local or record dp, whose noise this client adds itself. It needs `dp_budget`."""
    dp_floor: NoiseMultiplier | None = None
    """Never use a noise multiplier below this. The run must use local dp, or record dp if `require`
    includes dp."""
    dp_budget: Epsilon | None = None
    """Leave before this client's epsilon, over all runs with record or local dp together, exceeds
    this. The run must use local dp, or record dp if `require` includes dp."""
    dp_budget_delta: Delta = 1e-5
    """The delta at which `dp_budget` holds."""
    dp_ledger: UserPath | None = None
    """The file that records the privacy budget that this client has spent. Unset: one file for
    this user on this machine."""

    def requires(self, name: str) -> bool:
        """Return whether the client demands the named protection: "dp" or "secure-aggregation"."""
        return name in split_names(self.require)

    @property
    def needs_ledger(self) -> bool:
        """Return whether the client must keep a ledger, a file of the privacy budget it spent.

        It must if it has asked for a minimum of noise, a privacy budget or the ledger itself.
        """
        return bool(self.dp_floor or self.dp_budget or self.dp_ledger)

    @property
    def ledger_path(self) -> Path:
        """Return the file that records the client's spent privacy budget.

        It is `dp_ledger`, or else the default file in the user's state folder.
        """
        return self.dp_ledger or DEFAULT_STATE_DIR / "privacy-ledger.json"
