"""The statistical test that decides whether one method's lead over the others may be chance."""

import math
import statistics
from collections.abc import Callable, Sequence

from ...server.monitoring.view import RunView
from .labels import labels_by_condition
from .runs import RunGroups, completed

SIGNIFICANCE = 0.05


def paired_p_value(differences: Sequence[float]) -> float:
    """Return the two-sided p-value of the paired t-test, given each pair's difference."""
    from scipy.special import stdtr

    if len(differences) < 2 or not any(differences):
        return 1.0
    error = statistics.stdev(differences) / math.sqrt(len(differences))
    t = abs(statistics.fmean(differences)) / error if error else math.inf
    return float(2 * stdtr(len(differences) - 1, -t))


def significant_leader(
    groups: RunGroups, score: Callable[[RunView], float], sign: int
) -> str | None:
    """Return the label of the method that is significantly better than every other, or None.

    `sign` is 1 if a higher `score` is better, and -1 if a lower one is. Methods that faced
    different conditions, such as data splits, are not compared.

    The method with the best mean score is compared with each other method by a paired t-test,
    which asks whether its lead could be chance. Runs with the same seed form a pair, because they
    have the same shards and initial weights. The method must pass every test, so making several
    tests does not raise the risk of a false result, and needs no correction.
    """
    scores = {
        label: {
            run.experiment.schedule.seed: sign * value
            for run in completed(runs)
            if math.isfinite(value := score(run))
        }
        for label, runs in groups.items()
        if not runs[0].is_centralized
    }
    scores = {label: by_seed for label, by_seed in scores.items() if by_seed}
    if len(scores) < 2 or len(labels_by_condition({k: groups[k] for k in scores})) > 1:
        return None
    best = max(scores, key=lambda label: statistics.fmean(scores[label].values()))
    leader = scores.pop(best)
    if len(leader) < len(groups[best]):  # Its mean leaves out the seeds on which it failed.
        return None
    for other in scores.values():
        leads = [leader[seed] - other[seed] for seed in leader if seed in other]
        if sum(leads) <= 0 or paired_p_value(leads) >= SIGNIFICANCE:
            return None
    return best
