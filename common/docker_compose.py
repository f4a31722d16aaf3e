"""Adapt messages to Docker Compose, where users set environment variables and cannot pass flags."""

import os
import re
from typing import get_args

from .settings.config import GROUP_OF_SETTING, variable

# Matches a command in backticks, which is left alone, or a flag and the word after it.
FLAG = re.compile(
    r"`[^`]*`"
    r"|(?<![\w-])--(?P<negation>no-)?(?P<name>[a-z][a-z-]*[a-z])(?: (?P<word>\S*[^\s.,;:)]))?"
)
# Matches a word that continues the sentence, or the next flag, and so is not the flag's value.
NOT_A_VALUE = re.compile(r"[a-z]+|-.*")


def in_compose() -> bool:
    """Return whether this process was started by the project's docker-compose.yml."""
    return bool(os.environ.get("FEDLOOM_IN_COMPOSE"))


def flags_to_variables(message: str) -> str:
    """Under Docker Compose, replace each flag in a message by its environment variable.

    For example, "try --lr 0.1" becomes "try FEDLOOM_LR=0.1". Commands stay as they are, whether
    they are in backticks or on an indented line. Outside Compose the message is unchanged.
    """
    if not in_compose() or message.startswith("  "):
        return message
    return FLAG.sub(_replace_flag, message)


def _replace_flag(match: re.Match[str]) -> str:
    name = (match["name"] or "").replace("-", "_")
    if name not in GROUP_OF_SETTING and name != "config":
        return match[0]
    setting_type = (
        GROUP_OF_SETTING[name].model_fields[name].annotation if name in GROUP_OF_SETTING else str
    )
    word = match["word"] or ""
    rest = f" {flags_to_variables(word)}" if word else ""
    if setting_type is bool:
        return f"{variable(name)}={0 if match['negation'] else 1}{rest}"
    is_value = word in get_args(setting_type) or (word and not NOT_A_VALUE.fullmatch(word))
    return f"{variable(name)}={word}" if is_value else f"{variable(name)}{rest}"
