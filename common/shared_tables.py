"""Sends a run's tables of results, such as coefficients.csv, to the sites with the final model.

They travel as JSON in an extra tensor, since they may be larger than one message.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch

from .description.table import ALL_SITES
from .job import Row
from .messages import GlobalModel
from .updates.weights import Weights

SHARED_FILES = ("description.csv", "coefficients.csv", "survival.csv")
TENSOR = ".tables"

Tables = dict[str, list[Row]]  # The rows of each file, by its name.


def attach_tables(tables: Tables) -> Weights:
    """Encode a run's result tables as a tensor, to send to the sites with the final model.

    Rows that describe a single site are left out, so that no site sees another site's results.
    """
    shared = {
        name: [row for row in rows if row.get("site", ALL_SITES) == ALL_SITES]
        for name, rows in tables.items()
        if name in SHARED_FILES
    }
    content = bytearray(json.dumps(shared).encode())
    return {TENSOR: torch.frombuffer(content, dtype=torch.uint8)} if shared else {}


def detach_tables(model: GlobalModel) -> tuple[GlobalModel, Tables]:
    """Split a received final model into its weights and the result tables that came with it.

    A malformed table is left out.
    """
    tensors = dict(model.tensors)
    content: Any = {}
    if TENSOR in tensors:
        try:
            content = dict(json.loads(tensors.pop(TENSOR).numpy().tobytes()))
        except (ValueError, TypeError):
            content = {}
    tables = {name: content[name] for name in SHARED_FILES if _is_table(content.get(name))}
    return GlobalModel(tensors, model.sha256), tables


def _is_table(rows: object) -> bool:
    """Return whether a JSON value is a list of rows, each with only texts and numbers."""
    return isinstance(rows, list) and all(
        isinstance(row, Mapping) and not any(isinstance(c, list | dict) for c in row.values())
        for row in rows
    )
