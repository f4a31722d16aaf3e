"""The fedloom command itself, with a clock on it. Its forked clients inherit these hooks."""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

from fedloom.cli.main import main
from fedloom.client.trainer import Trainer
from fedloom.common.host import cpu_count
from fedloom.server.jobs import training
from fedloom.server.jobs.training import TrainingJob

WORK = json.loads(os.environ["BENCH"])
train_batches, score_on_clients = Trainer.train_batches, training.score_on_clients
train_round, report = TrainingJob.train_round, TrainingJob.report
training_seconds = multiprocessing.Value("d")  # in all the workers
marks = {}


def timed_batches(*arguments, **keywords):
    began, result = time.monotonic(), train_batches(*arguments, **keywords)
    with training_seconds.get_lock():
        training_seconds.value += time.monotonic() - began
    return result


async def timed_scoring(*arguments, **keywords):
    began, result = time.monotonic(), await score_on_clients(*arguments, **keywords)
    marks["scoring"] = time.monotonic() - began
    return result


async def first_request(*arguments):
    marks.setdefault("began", time.monotonic())
    marks.setdefault("launch", time.time() - WORK["launched"])
    return await train_round(*arguments)


async def timed_report(job, state, events):
    """A round lasts from the end of the one before, so any wait for a checkpoint is in it."""
    await report(job, state, events)
    if not state.model.round:
        return
    began, marks["began"] = marks["began"], time.monotonic()
    row = {"seconds": marks["began"] - began, "launch": marks["launch"]}
    row["accuracy"], row["scoring"] = state.metrics[-1].get("test_accuracy"), marks.get("scoring")
    row["training"], training_seconds.value = training_seconds.value / cpu_count(), 0
    with Path(WORK["log"]).open("a") as log:
        print(json.dumps(row), file=log)


TrainingJob.train_round, TrainingJob.report = first_request, timed_report
training.score_on_clients = timed_scoring
Trainer.train_batches = timed_batches if WORK["trains"] else lambda *_, **__: ({"loss": 0.0}, 1)
main(sys.argv[1:])
