"""The fedloom command itself, with a clock on it. Its forked clients inherit these two hooks."""

import json
import os
import sys
import time
from pathlib import Path

from fedloom.cli.main import main
from fedloom.client.trainer import Trainer
from fedloom.server.run import Run

WORK = json.loads(os.environ["BENCH"])
play_round = Run._round


async def timed_round(run):
    """From the first request to the stored checkpoint."""
    await run.driver.quorum()
    began, launched = time.monotonic(), time.time() - WORK["launched"]
    await play_round(run)
    row = {"seconds": time.monotonic() - began, "launch": launched}
    row["accuracy"] = run.checkpoint.metrics[-1].get("test_accuracy")
    with Path(WORK["log"]).open("a") as log:
        print(json.dumps(row), file=log)


Run._round = timed_round
if not WORK["trains"]:
    Trainer.descend = lambda *_: ({"loss": 0.0}, 1)
main(sys.argv[1:])
