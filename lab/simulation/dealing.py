"""Dealing a round's turns to the workers, so that they end together."""

import heapq
from collections.abc import Mapping

FEW = 16  # turns in a hand, beyond which the first deal is even enough


def deal(costs: Mapping[int, int], workers: int) -> list[list[int]]:
    """A hand of shards for each worker that gets any, the costliest hand first."""
    hands: list[tuple[int, int, list[int]]] = [(0, place, []) for place in range(workers)]
    for shard in sorted(costs, key=lambda shard: (-costs[shard], shard)):
        total, place, hand = hands[0]  # The longest turn goes to whoever has least.
        hand.append(shard)
        heapq.heapreplace(hands, (total + costs[shard], place, hand))
    dealt = [hand for *_, hand in hands if hand]
    while True:
        dealt.sort(key=lambda hand: -sum(costs[shard] for shard in hand))
        if not any(_trade(dealt[0], other, costs) for other in reversed(dealt[1:])):
            return dealt


def _trade(fuller: list[int], other: list[int], costs: Mapping[int, int]) -> bool:
    """Hand over one turn, or swap two, if that brings the two hands closer."""
    if max(len(fuller), len(other)) > FEW:
        return False
    gap = sum(costs[shard] for shard in fuller) - sum(costs[shard] for shard in other)
    takes = [(None, 0), *((shard, costs[shard]) for shard in other)]
    trades = (
        (abs(gap - 2 * (costs[give] - back)), give, take) for give in fuller for take, back in takes
    )
    left, give, take = min(trades, key=lambda trade: trade[0])
    if left >= gap:
        return False
    fuller.remove(give)
    other.append(give)
    if take is not None:
        other.remove(take)
        fuller.append(take)
    return True
