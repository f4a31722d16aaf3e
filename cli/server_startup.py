"""Helpers for the commands that host a run: opening it, and printing how clients can join."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.files import user_path
from ..common.settings import PRIVATE, AccessSettings, Experiment, OutputSettings, ServerLimits
from ..common.text import format_command
from . import terminal
from .exiting import on_interrupt

if TYPE_CHECKING:
    from ..server.run import Run
    from ..server.transport.listener import Endpoints


@contextmanager
def open_run(
    values: Mapping[str, Any], limits: ServerLimits, *, keep_leases: bool = False
) -> Iterator["Run"]:
    """Load the data, open the run's folder, and print what is about to be trained.

    If the run fails or is interrupted inside the block, a report is written that says so.
    """
    from ..lab.run_report import report_failure, report_interruption
    from ..lab.run_setup import prepare_run
    from ..server.monitoring import status

    with terminal.live_display():
        prepared = prepare_run(values, on_progress=terminal.show_progress)
    for line in prepared.data.notes:
        terminal.say(line)
    with prepared.open(OutputSettings.from_values(values), limits, keep_leases=keep_leases) as run:
        for line in status.introduction(run):
            terminal.say(line, "bold")
        terminal.say(f"Run folder: {run.folder.path}")

        async def report_on_signal(signal_name: str) -> None:
            terminal.restore()
            say_where_report_is(report_interruption(run, signal_name, terminal.warn))

        try:
            with on_interrupt(report_on_signal):
                yield run
        except Exception as error:
            say_where_report_is(report_failure(run, error, terminal.warn))
            raise


def say_where_report_is(page: Path | None) -> None:
    """Print the path of a run's report, if one has been written."""
    if page:
        terminal.say(f"The report is in {page}")


def say_how_to_join(endpoints: "Endpoints", access: AccessSettings, experiment: Experiment) -> None:
    """Print the command with which a client joins the run.

    The command holds the invite, which is a secret. So it is printed directly, and not as an event
    that would reach the log.
    """
    from ..server.transport.listener import NAMED_ONLY

    if not endpoints.invites:
        terminal.say(NAMED_ONLY, "bold cyan")
        return
    if access.invite_file:
        targets = [["--invite-file", str(access.invite_file)]]
    else:
        targets = [[invite.to_text()] for invite in endpoints.invites]
    flags = []
    if access.insecure and not endpoints.invites[0].address.is_loopback:
        flags += ["--insecure"]
    is_local = all(invite.address.is_loopback for invite in endpoints.invites)
    flags += _code_flags(experiment, is_local)
    terminal.say("A client joins with one of:" if len(targets) > 1 else "A client joins with:")
    for target in targets:
        terminal.say("  " + format_command(["fedloom", "client", *target, *flags]), "bold cyan")
    if experiment.data.dataset == PRIVATE:
        terminal.say("Each adds its own data and a folder: --local-data PATH --out results")


def _code_flags(experiment: Experiment, is_local: bool) -> list[str]:
    """Return the flags with which a client names the run's task, model and strategy of a user.

    A client on this machine gets each file's full path. On another machine that path would not
    exist, and may reveal private names, so a client there gets only the file's name.
    """

    def locate(file: str | Path) -> str:
        return str(user_path(str(file)).absolute()) if is_local else Path(file).name

    flags = ["--task", locate(experiment.files.task)] if experiment.files.task else []
    named = {"--model": experiment.model.model, "--strategy": experiment.strategy.strategy}
    for flag, value in named.items():
        source, _, name = (value or "").rpartition(":")
        if source:
            location = locate(source) if source.endswith(".py") else source
            flags += [flag, f"{location}:{name}"]
    return flags
