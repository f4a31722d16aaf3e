"""Settings of privacy: the mechanisms that a run uses, and the protection that a client demands."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ..traits import PartTraits
from .group import (
    FilePath,
    NameList,
    Placeholder,
    Section,
    SettingsGroup,
    ignored_unless,
    split_names,
)
from .runtime import DEFAULT_STATE_DIR

NOISE_RANGE = 1e-6, 1e6  # The smallest and the largest noise multiplier.
CLIP_RANGE = 1e-4, 1e6
MIN_MASKED_CLIENTS = 3  # In a sum of two, each client could subtract its own update.
MAX_MASKED_CLIENTS = 100  # The time to rebuild a round's secrets grows as the cube of its clients.
REQUIREMENTS = ("dp", "secure-aggregation")

NoiseMultiplier = Annotated[float, Field(ge=NOISE_RANGE[0], le=NOISE_RANGE[1])]
Epsilon = Annotated[float, Field(ge=1e-3, le=1e9), Placeholder("EPSILON")]
Delta = Annotated[float, Field(ge=1e-12, lt=1), Placeholder("DELTA")]


class PrivacySettings(SettingsGroup):
    """Settings that turn on differential privacy (DP) and secure aggregation for a run."""

    section = Section.PRIVACY

    dp: Literal["none", "central", "local", "record"] = "none"
    """Differential privacy: central, local or record. With `central`, the server adds noise to the
    sum of the updates. With `local`, each client adds noise to its update before sending it. Both
    protect a client's whole data set. With `record`, each client adds noise in every training step
    (DP-SGD), which protects single records."""
    dp_clip: Annotated[float, Field(ge=CLIP_RANGE[0], le=CLIP_RANGE[1])] = 1.0
    """Maximum L2 norm of a client's update. A larger update is scaled down. With record-level DP,
    it applies to each record's gradient instead."""
    dp_clip_quantile: Annotated[float, Field(ge=0.1, le=0.9)] | None = None
    """Adapt the clipping norm to this quantile of the update norms, such as 0.5. `dp_clip` is then
    its initial value. It needs central DP."""
    dp_noise_multiplier: NoiseMultiplier | None = None
    """Standard deviation of the noise, as a multiple of `dp_clip`. Give either this or
    `dp_epsilon`."""
    dp_epsilon: Epsilon | None = None
    """Privacy budget (epsilon) for the whole run. The noise is chosen so that the budget lasts for
    `rounds` rounds. A smaller value gives more privacy and more noise."""
    dp_delta: Delta = 1e-5
    """The delta of (epsilon, delta)-differential privacy. Keep it well below 1 divided by the
    number of clients or, with record-level DP, by the number of records."""
    dp_seeded: bool = False
    """Derive the noise and the sampling from `seed`, to make an experiment repeatable. The run then
    has no privacy guarantee."""
    secure_aggregation: bool = False
    """Hide single updates from the server. Clients mask their updates, so that the server learns
    only the weighted sum."""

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

    section = Section.CLIENT_PRIVACY

    require: Annotated[NameList, AfterValidator(_normalize_requirements)] | None = None
    """Demand dp, secure-aggregation, or both. The client refuses a run that lacks them. Here dp
    means local or record-level DP, in which this client adds the noise itself, without `dp_seeded`.
    To demand dp, also give `dp_budget`."""
    dp_floor: NoiseMultiplier | None = None
    """Smallest noise multiplier that this client will use. The run must use local DP. Record-level
    DP is also accepted if `require` includes dp."""
    dp_budget: Epsilon | None = None
    """Limit on the total epsilon that this client spends. The client leaves before the total of its
    runs with local or record-level DP would exceed it. The run must use local DP. Record-level DP
    is also accepted if `require` includes dp."""
    dp_budget_delta: Delta = 1e-5
    """The delta that goes with `dp_budget`."""
    dp_ledger: FilePath | None = None
    """File that records how much of its privacy budget this client has spent. By default there is
    one file for each user of this machine."""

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
