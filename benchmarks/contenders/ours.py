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
from fedloom.server.run import Run

WORK = json.loads(os.environ["BENCH"])
play_round, descend = Run._round, Trainer.descend
training = multiprocessing.Value("d")  # seconds, in all the workers


def timed_descent(*arguments):
    began, result = time.monotonic(), descend(*arguments)
    with training.get_lock():
        training.value += time.monotonic() - began
    return result


async def timed_round(run):
    """From the first request to the stored checkpoint."""
    await run.driver.quorum()
    began, launched = time.monotonic(), time.time() - WORK["launched"]
    await play_round(run)
    row = {"seconds": time.monotonic() - began, "launch": launched}
    row["accuracy"] = run.checkpoint.metrics[-1].get("test_accuracy")
    row["training"], training.value = training.value / cpu_count(), 0
    with Path(WORK["log"]).open("a") as log:
        print(json.dumps(row), file=log)


Run._round = timed_round
Trainer.descend = timed_descent if WORK["trains"] else lambda *_: ({"loss": 0.0}, 1)
main(sys.argv[1:])
