"""Federated evaluation: each client scores the global model on data that it did not train on."""

import math
import re

from ...common.updates.frozen import Frozen
from ...common.updates.layout import Layout
from ...proto import federation_pb2 as pb
from ..coordination.broadcast import Broadcast
from ..coordination.driver import Driver, Question
from ..coordination.sample_counts import MOST_SAMPLES
from ..state import GlobalState

MOST_SCORES = 32
NAME = re.compile(r"\w{1,40}")  # A score's name becomes a column's.


async def score_on_clients(
    driver: Driver, layout: Layout, frozen: Frozen, state: GlobalState
) -> dict[str, float]:
    """Each score's mean over all held-out samples, and its deviation between clients.

    There is no quorum: a client that fails is only left out.
    """
    replies: dict[int, pb.EvaluateResponse] = {}
    question = Question(
        request=lambda shard: pb.Request(evaluate=pb.EvaluateRequest(round=state.round)),
        objection=_objection,
        accept=lambda shard, reply, _: replies.update({shard: reply.evaluate}),
        broadcast=Broadcast(layout, frozen, state.weights, {}),
        noun="score",
    )
    await driver.exchange(state.round, sorted(driver.coordinator.ready), question)
    scored = [reply for reply in replies.values() if reply.samples]
    figures: dict[str, float] = {"holdout_clients": len(scored)}
    for name in sorted({name for reply in scored for name in reply.scores})[:MOST_SCORES]:
        pairs = [(reply.samples, reply.scores[name]) for reply in scored if name in reply.scores]
        total = sum(n for n, _ in pairs)
        mean = math.fsum(n * score for n, score in pairs) / total
        variance = math.fsum(n * (score - mean) ** 2 for n, score in pairs) / total
        figures |= {f"holdout_{name}": mean, f"holdout_{name}_std": math.sqrt(variance)}
    return figures


def _objection(shard: int, reply: pb.Reply) -> str | None:
    scores = reply.evaluate.scores
    if reply.size or not reply.HasField("evaluate") or reply.evaluate.samples > MOST_SAMPLES:
        return "it is not a set of scores"
    if len(scores) > MOST_SCORES or not all(NAME.fullmatch(n) and n != "clients" for n in scores):
        return f"it may have {MOST_SCORES} scores, each named by up to 40 letters and digits"
    if not all(abs(score) < 1e100 for score in scores.values()):
        return "a score is not finite"
    return None
