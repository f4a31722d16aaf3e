"""Attacks for which the attackers know the round's honest updates, and all send the same vector.

    alie    mean - scale * deviation    Baruch, Baruch and Goldberg, 2019, "A Little Is Enough"
    ipm     -scale * mean               Xie, Koyejo and Gupta, 2019, "Fall of Empires"

The mean and the standard deviation are taken for each weight, over the honest updates. No real
client sees those, so a simulation forges the attackers' updates here, before they are aggregated.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...common.job import Row
from .aggregator import Aggregator, DecodedUpdate, RoundInfo


class CollusionAttack(Aggregator):
    """A wrapper around an aggregator that replaces the attackers' updates by a forged one."""

    def __init__(self, rule: Callable[[RoundInfo], Aggregator], plan: RoundInfo) -> None:
        super().__init__(plan)
        self._rule = rule(plan)
        self._honest: dict[int, Tensor] = {}
        self._hostile: list[DecodedUpdate] = []

    def add(self, update: DecodedUpdate) -> None:
        if self.plan.experiment.attack.is_attacker(update.shard):
            self._hostile.append(replace(update, values=update.delta.float()))
        else:
            self._honest[update.shard] = update.delta[: self.plan.layout.parameter_count].float()
            self._rule.add(update)

    def result(self) -> Tensor:
        # Without any honest update to forge from, the attackers send their own.
        forged = self._forged() if self._honest else torch.empty(0)
        while self._hostile:
            update = self._hostile.pop()
            update.delta[: len(forged)] = forged
            self._rule.add(replace(update, values=update.delta.double()))
        return self._rule.result()

    def metrics(self) -> Row:
        return self._rule.metrics()

    def _forged(self) -> Tensor:
        attack = self.plan.experiment.attack
        rows = torch.stack([self._honest.pop(shard) for shard in sorted(self._honest)])
        mean = rows.mean(0)
        if attack.attack == "ipm":
            return -attack.scale * mean
        return mean - attack.scale * rows.sub_(mean).square_().mean(0).sqrt()
