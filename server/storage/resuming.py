"""Temporary: the old call of `RunFolder.start`."""

from typing import Any

from .checkpoint import Checkpoint
from .run_folder import RunFolder


def first_checkpoint(
    folder: RunFolder, experiment: Any, problem: Any, layout: Any, first: Any
) -> Checkpoint:
    return folder.start(
        experiment,
        partition_hash=problem.partition_hash,
        classes=problem.classes if problem.of_images else [],
        schema=problem.schema.text if problem.schema else None,
        layout=layout,
        weights=first,
    )
