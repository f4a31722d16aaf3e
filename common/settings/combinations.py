"""Deprecated entry points. Use `common/compatibility.py`."""

from collections.abc import Container, Mapping
from typing import Any

from ..compatibility import check_settings

OF_IMAGES = ("recipe", "flip", "shift", "even_batches", "adjust_logits")


def refuse_combinations(given: Mapping[str, Any], in_use: Container[str]) -> None:
    check_settings(given, in_use if isinstance(in_use, list) else ())
