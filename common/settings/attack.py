"""Settings of the attack in a study of hostile clients."""

from typing import Annotated, Literal

from pydantic import Field

from .group import Count, Group

COLLUDING = ("alie", "ipm")  # These need all the honest updates, which only a simulation can give.
SCALES = {"sign-flip": 1.0, "noise": 0.1, "alie": 1.5, "ipm": 2.0}


class AttackSettings(Group):
    """Attacks, for studies"""

    attack: Literal["none", "sign-flip", "label-flip", "noise", "alie", "ipm"] = "none"
    """What the attackers do. alie and ipm are only for a simulation."""
    attackers: Count = 1
    """How many clients attack: those with the lowest shard numbers."""
    attack_scale: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """The attack's strength. Unset: 1 for sign-flip, 0.1 for noise, 1.5 for alie, 2 for ipm."""

    @property
    def scale(self) -> float:
        return self.attack_scale or SCALES[self.attack]

    def is_attacker(self, shard: int) -> bool:
        return self.attack != "none" and shard < self.attackers
