"""Federated evaluation: each client scores the global model on data that it did not train on."""

import math

from ...common.tasks.figures import MOST_FIGURES, is_name
from ...common.tasks.table_scores import POOLED, TableScores
from ...common.tasks.task import Task
from ...proto import federation_pb2 as pb
from ..coordination.broadcast import Broadcast
from ..coordination.driver import Driver, Question
from ..coordination.sample_counts import MOST_SAMPLES
from ..coordination.sampling import scorers
from ..round import Parts
from ..state import GlobalState
from .hints import Hints


async def score_on_clients(
    driver: Driver, parts: Parts, state: GlobalState, task: Task, hints: Hints
) -> dict[str, float]:
    """Each score's mean over all held-out samples, and its deviation between clients.

    There is no quorum: a client that fails is only left out, and so is a score that has no value.
    """
    replies: dict[int, pb.EvaluateResponse] = {}
    question = Question(
        request=lambda shard: state.request(shard, evaluate=pb.EvaluateRequest(round=state.round)),
        objection=_objection,
        accept=lambda shard, reply, _: replies.update({shard: reply.evaluate}),
        broadcast=Broadcast(parts.layout, parts.frozen, state.weights, {}),
        noun="score",
    )
    await driver.quiet()
    ready = list(driver.coordinator.ready)
    shards = scorers(ready, parts.experiment)
    hints.review_scorers(len(shards), len(ready))
    await driver.exchange(state.round, shards, question)
    scored = [reply for _, reply in sorted(replies.items()) if reply.samples]
    figures: dict[str, float] = {"holdout_clients": len(scored)}
    values: dict[str, list[tuple[int, float]]] = {}
    for reply in scored:
        for name in *reply.scores, *reply.undefined:
            pairs, score = values.setdefault(name, []), reply.scores.get(name, math.nan)
            pairs += [(reply.samples, score)] if abs(score) < 1e100 else []
    values = dict(sorted(values.items())[:MOST_FIGURES])
    pooled = _pooled(scored, task.pooling) if task.pooling else {}
    defined = {name: len(scored if name in pooled else pairs) for name, pairs in values.items()}
    if task.pooling:
        values = {n: pairs for n, pairs in values.items() if n in pooled or n not in POOLED}
        if too_small := sum(not reply.tally for reply in scored):
            hints.review_small_holdouts([n for n in POOLED if n in defined], too_small, len(scored))
            defined = {name: len(scored) if name in POOLED else n for name, n in defined.items()}
    hints.review_holdouts(defined, len(scored))
    for name, pairs in values.items():
        if total := sum(n for n, _ in pairs):
            mean = math.fsum(n * score for n, score in pairs) / total
            variance = math.fsum(n * (score - mean) ** 2 for n, score in pairs) / total
            figures |= {f"holdout_{name}": mean, f"holdout_{name}_std": math.sqrt(variance)}
    return figures | {f"holdout_{name}": score for name, score in pooled.items()}


def _pooled(replies: list[pb.EvaluateResponse], pooling: TableScores) -> dict[str, float]:
    sound = (reply.tally for reply in replies if all(abs(each) < 1e100 for each in reply.tally))
    tallies = [tally for tally in sound if len(tally) == pooling.size]
    return pooling.pooled([*map(math.fsum, zip(*tallies, strict=True))]) if tallies else {}


def _objection(shard: int, reply: pb.Reply) -> str | None:
    names = [*reply.evaluate.scores, *reply.evaluate.undefined]
    if reply.size or not reply.HasField("evaluate") or reply.evaluate.samples > MOST_SAMPLES:
        return "it is not a set of scores"
    if len(names) > MOST_FIGURES or not all(map(is_name, names)):
        return f"it may have {MOST_FIGURES} scores, each named by up to 40 letters and digits"
    return None
