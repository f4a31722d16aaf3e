"""Gathering settings from flags, FEDLOOM_ variables and a TOML file, in that precedence."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import InputError
from ..files import read_small, user_path
from ..text import nearest
from .combinations import refuse_combinations
from .commands import GROUPS
from .group import Group

OWNER = {name: group for group in GROUPS for name in group.model_fields}
# A key of more than 32 parts, as in a.b.c
DEEP_KEY = re.compile(
    r"""(?:^[ \t\[]*+|[{,][ \t]*+)(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){32}""", re.M
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "FEDLOOM_" + name.upper()


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = read_small(user_path(path)).decode("utf-8-sig")
        if DEEP_KEY.search(text):  # The parser's time and memory would grow as its square.
            raise RecursionError
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write lines like lr = 0.01 or dataset = 'mnist', "
            "and put a Windows path in single quotes."
        ) from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Write lines like lr = 0.01.") from None
    except ValueError:
        raise InputError(f"{path} has a number with thousands of digits.") from None


def check(name: str, value: Any, source: str) -> Any:
    """One setting's value in its proper type. `source` says where the user wrote it."""
    if name not in OWNER:
        raise InputError(f"{source[:300]} is not a setting.{nearest(name[:99].lower(), OWNER)}")
    group = OWNER[name]
    try:
        if isinstance(value, bool) and group.model_fields[name].annotation is not bool:
            problem = ", but it is not a switch"
        else:
            return getattr(group(**{name: value}), name)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Input ").removeprefix("Value error, ")
        problem = f": {cause}"
    shown = f" is {_briefly(value)}" if group.model_fields[name].repr else ""
    raise InputError(f"{source}{shown}{problem}.")


def _briefly(value: object) -> str:
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # a number of thousands of digits, or a deep nest
        return "too large to show"
    return text if len(text) <= 200 else f"{text[:60]}..."


def gather(
    groups: Iterable[type[Group]], flags: Mapping[str, Any], config: Path | None
) -> dict[str, Any]:
    """The checked values that the user gave for these groups, without any defaults.

    One file or environment can serve every command: settings of other groups are passed over.
    """
    wanted = [name for group in groups for name in group.model_fields]
    given: dict[str, tuple[Any, str]] = {}
    if config:
        for name, value in read_toml(config).items():
            if name in wanted or name not in OWNER:
                given[name] = value, f"{name} in {config}"
    for name in wanted:
        if flags.get(name) is not None:
            given[name] = flags[name], flag(name)
        elif value := os.environ.get(variable(name), "").strip():
            given[name] = value, variable(name)
    values = {name: check(name, value, source) for name, (value, source) in given.items()}
    refuse_combinations(values, wanted)
    return values
