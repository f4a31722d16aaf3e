"""Write settings.md, and Compose's list of variables, from the settings themselves: `make docs`."""

import importlib
from pathlib import Path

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
from fedloom.common.settings.group import choices

PAGE = Path(__file__).with_name("settings.md")
VARIABLES = Path(__file__).parents[1] / "docker/variables.env"
# docker-compose.yml sets these itself, and a client's invite comes through a volume.
FIXED = {"host", "advertise", "invite", "invite_file", "state_dir", "data_dir", "cache_dir"}
FIXED |= {"dashboard_host", "linger"}
OPENING = """\
# Settings

<!-- Written by `make docs` from common/settings/. -->

Each setting is a flag, a variable and a key in a TOML file. A flag beats a variable, which beats
the file.

| Flag | Variable | Key |
| --- | --- | --- |
| `--local-epochs 5` | `FEDLOOM_LOCAL_EPOCHS=5` | `local_epochs = 5` |
| `--augment`, `--no-augment` | `FEDLOOM_AUGMENT=1`, `=0` | `augment = true` |

`--config FILE` or `FEDLOOM_CONFIG` names the file, which is UTF-8. Put a Windows path in single
quotes. A command passes over the settings of other commands, so one file serves them all. A run's
own `config.toml` repeats the run.

Settings marked **experiment** decide the result. The server owns them and tells its clients, and
a run resumes only with the same ones, `rounds` excepted. The others may change on resume.

Exit status: 0 done, 2 wrong settings or input, 130 interrupted, 1 anything else.
"""


def own_fields(group: type[SettingsGroup]) -> list[str]:
    """Without those that it inherits, which are listed under their own group."""
    return [name for name in group.model_fields if name in group.__annotations__]


def page() -> str:
    commands = {name: importlib.import_module(f"fedloom.cli.{name}").GROUPS for name in COMMANDS}
    groups = dict.fromkeys(
        g for top in ALL_GROUPS for g in reversed(top.mro()) if g not in SettingsGroup.mro()
    )
    lines = [OPENING]
    for group in groups:
        users = [f"`{c}`" for c, own in commands.items() if any(issubclass(g, group) for g in own)]
        fixed = any(issubclass(g, group) for g in [*Experiment.groups(), BaselineSettings])
        lines += [
            f"## {group.title}\n",
            f"{'**Experiment.** ' * fixed}For {', '.join(users)}.\n",
            "| Setting | Default | Meaning |\n| --- | --- | --- |",
        ]
        for name in own_fields(group):
            field = group.model_fields[name]
            default = "unset" if field.default is None else f"`{str(field.default).lower()}`"
            if isinstance(field.default, Path):
                default = "in the user's profile"
            options = ", ".join(f"`{choice}`" for choice in choices(field.annotation))
            meaning = " ".join(str(field.description).split())
            meaning += f" One of {options}." if options else ""
            lines.append(f"| `{name}` | {default} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


def variables() -> str:
    names = sorted(
        {name for group in SERVER_GROUPS + CLIENT_GROUPS for name in group.model_fields} - FIXED
    )
    comment = "# Written by `make docs`. Each of these passes from the shell to the containers."
    return "\n".join([comment, "HF_ENDPOINT", "HF_TOKEN", *map(variable, ["config", *names]), ""])


if __name__ == "__main__":
    VARIABLES.write_text(variables(), encoding="utf-8", newline="\n")
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
