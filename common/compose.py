"""What differs under Docker Compose, whose users can set variables but cannot give flags."""

import os
import re
from typing import get_args

from .settings.config import OWNER, variable

# A command in backticks, or a flag and the word after it.
FLAG = re.compile(r"`[^`]*`|(?<![\w-])--(no-)?([a-z][a-z-]*[a-z])(?: (\S*[^\s.,;:)]))?")


def in_compose() -> bool:
    return bool(os.environ.get("FEDLOOM_IN_COMPOSE"))


def reworded(text: str) -> str:
    """Under Compose, "try --lr 0.1" becomes "try FEDLOOM_LR=0.1". A command stays as it is."""
    return FLAG.sub(_as_variable, text) if in_compose() and not text.startswith("  ") else text


def _as_variable(match: re.Match[str]) -> str:
    name, word = (match[2] or "").replace("-", "_"), match[3] or ""
    if name not in OWNER and name != "config":
        return match[0]
    kind = OWNER[name].model_fields[name].annotation if name in OWNER else str
    rest = word and f" {reworded(word)}"
    if kind is bool:
        return f"{variable(name)}={int(not match[1])}{rest}"
    is_value = word in get_args(kind) or (word and not re.fullmatch(r"[a-z]+|-.*", word))
    return f"{variable(name)}={word}" if is_value else f"{variable(name)}{rest}"
