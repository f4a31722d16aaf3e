"""What the commands that host a run share: preparing it, and saying how to join."""

import os
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.settings import PRIVATE, Access, Experiment, Limits, Machine, Output
from ..common.settings.strategy import is_own_class
from . import terminal

if TYPE_CHECKING:
    from ..server.run import Run
    from ..server.transport.listener import Door


@contextmanager
def open_run(
    values: Mapping[str, Any], limits: Limits, *, keep_leases: bool = False
) -> Iterator["Run"]:
    """Load the data, open the run's folder, and say what is about to be trained."""
    from ..common.device import choose_device
    from ..common.tasks.problem import load_problem
    from ..server import setup
    from ..server.monitoring import status

    experiment, machine = Experiment.pick(values), Machine.pick(values)
    choose_device(machine)  # A wrong one should not wait for a download.
    with terminal.live_display():
        problem = load_problem(experiment, machine, terminal.show_progress)
    for line in problem.findings:
        terminal.say(line)
    settings = experiment, problem, limits, machine, Output.pick(values)
    with setup.open_run(*settings, keep_leases=keep_leases) as run:
        terminal.say(status.introduction(run), "bold")
        terminal.say(f"Run folder: {run.record.folder.path}")
        yield run


def say_how_to_join(door: "Door", access: Access, experiment: Experiment) -> None:
    """The one place where the invite is printed. It is no event, so it reaches no log."""
    from ..server.transport.listener import NAMED_ONLY

    if not door.invites:
        terminal.say(NAMED_ONLY, "bold cyan")
        return
    if access.invite_file:
        words = [["--invite-file", str(access.invite_file)]]
    else:
        words = [[invite.spell()] for invite in door.invites]
    extra = ["--insecure"] if access.insecure and not door.invites[0].address.is_loopback else []
    extra += ["--task", task.name] if (task := experiment.files.task) else []
    if is_own_class(strategy := experiment.strategy.strategy):
        extra += ["--strategy", Path(strategy).name]
    quote = subprocess.list2cmdline if os.name == "nt" else shlex.join
    terminal.say("A client joins with" + (" one of:" if len(words) > 1 else ":"))
    for line in words:
        terminal.say("  " + quote(["fedloom", "client", *line, *extra]), "bold cyan")
    if experiment.data.dataset == PRIVATE:
        terminal.say("Each adds its own data and a folder: --local-data PATH --out results")
