"""Write settings.md, and Compose's list of variables, from the settings themselves: `make docs`."""

import importlib
from pathlib import Path

from pydantic.fields import FieldInfo

from fedloom.cli.main import COMMANDS
from fedloom.common.settings import (
    ALL_GROUPS,
    CLIENT_GROUPS,
    SERVER_GROUPS,
    BaselineSettings,
    Experiment,
    SettingsGroup,
)
from fedloom.common.settings.config import variable
from fedloom.common.settings.group import choices, setting_names

PAGE = Path(__file__).parents[1] / "docs/reference/settings.md"
VARIABLES = Path(__file__).parents[1] / "docker/variables.env"
# docker-compose.yml sets these itself, and a client's invite comes through a volume.
SET_BY_COMPOSE = {
    "host",
    "advertise",
    "invite",
    "invite_file",
    "state_dir",
    "data_dir",
    "cache_dir",
}
SET_BY_COMPOSE |= {"dashboard_host", "linger"}
OPENING = """\
# Settings

<!-- Written by `make docs` from common/settings/. -->

Each setting is a flag, a variable and a key in a TOML file. A flag overrides a variable, which
overrides the file.

| Flag | Variable | Key |
| --- | --- | --- |
| `--local-epochs 5` | `FEDLOOM_LOCAL_EPOCHS=5` | `local_epochs = 5` |
| `--augment`, `--no-augment` | `FEDLOOM_AUGMENT=1`, `=0` | `augment = true` |

`--config FILE` or `FEDLOOM_CONFIG` names the file, which is UTF-8. Put a Windows path in single
quotes. A command skips the settings of other commands, so one file serves them all. A run's
own `config.toml` repeats the run.

Settings marked **experiment** decide the result. The server owns them and tells its clients, and
a run resumes only with the same ones, `rounds` excepted. The others may change on resume.

Exit status: 0 done, 2 wrong settings or input, 130 interrupted, 1 anything else.
"""


def page() -> str:
    """Return the text of settings.md, with one section for each group of settings."""
    commands = {name: importlib.import_module(f"fedloom.cli.{name}").GROUPS for name in COMMANDS}
    experiment_groups = [*Experiment.groups(), BaselineSettings]
    # A group's base classes get sections of their own, before it.
    groups = dict.fromkeys(
        base
        for group in ALL_GROUPS
        for base in reversed(group.mro())
        if base not in SettingsGroup.mro()
    )
    lines = [OPENING]
    for group in groups:
        users = [f"`{name}`" for name, taken in commands.items() if _includes(taken, group)]
        mark = "**Experiment.** " if _includes(experiment_groups, group) else ""
        lines += [
            f"## {group.title}\n",
            f"{mark}For {', '.join(users)}.\n",
            "| Setting | Default | Meaning |\n| --- | --- | --- |",
        ]
        for name, field in group.model_fields.items():
            if name in group.__annotations__:  # The others are inherited.
                lines.append(_table_row(name, field))
        lines.append("")
    return "\n".join(lines)


def _includes(groups: list[type[SettingsGroup]], group: type[SettingsGroup]) -> bool:
    """Return whether one of `groups` is `group` or inherits its settings."""
    return any(issubclass(each, group) for each in groups)


def _table_row(name: str, field: FieldInfo) -> str:
    if field.default is None:
        default = "unset"
    elif isinstance(field.default, Path):
        default = "in the user's profile"
    else:
        default = f"`{str(field.default).lower()}`"
    meaning = " ".join(str(field.description).split())
    if options := ", ".join(f"`{choice}`" for choice in choices(field.annotation)):
        meaning += f" One of {options}."
    return f"| `{name}` | {default} | {meaning} |"


def variables() -> str:
    """Return the text of variables.env: the variables that Compose passes to its containers."""
    names = sorted(set(setting_names(SERVER_GROUPS + CLIENT_GROUPS)) - SET_BY_COMPOSE)
    comment = "# Written by `make docs`. Each of these passes from the shell to the containers."
    return "\n".join([comment, "HF_ENDPOINT", "HF_TOKEN", *map(variable, ["config", *names]), ""])


if __name__ == "__main__":
    VARIABLES.write_text(variables(), encoding="utf-8", newline="\n")
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
