"""Follow a run in the terminal: print its events, redraw its progress, and react to Enter."""

import asyncio
import os
import signal
import sys
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..common.events import Event
from ..common.metric_info import metric_info
from ..common.settings import DashboardSettings
from ..common.text import format_duration, pluralize, sanitize
from . import terminal
from .server_startup import say_where_report_is

if TYPE_CHECKING:
    from ..common.messages import ClientStatus, Snapshot
    from ..server.monitoring.view import RunView
    from ..server.run import Run

REFRESH_SECONDS = 0.25
SPARKLINE_POINTS = 50
MAX_FREE_SHARDS_LISTED = 10
WARNING_EVENTS = (
    *("leave", "refusal", "retry", "warning", "rejection", "coverage", "lost_state"),
    *("raised", "abort", "budget"),
)
EVENT_STYLES = dict.fromkeys(WARNING_EVENTS, "yellow") | {
    "bug": "red",
    "hint": "cyan",
    "positive": "bold",
    "comparison": "cyan",
    "dashboard": "bold cyan",
    "finish": "bold green",
}
STATE_STYLES = {
    "training": "green",
    "uploading": "cyan",
    "idle": "dim",
    "standby": "dim",
    "absent": "yellow",
}


def run_with_progress(
    run: "Run",
    work: Coroutine[Any, Any, None],
    *,
    dashboard: DashboardSettings | None = None,
    with_clients: bool = True,
    last_line: str = "",
) -> None:
    """Run a coroutine that trains `run`, show the progress, and write the report at the end.

    Args:
        run: The run to follow.
        work: The coroutine that trains it.
        dashboard: The settings of the dashboard, which stays up until the report is written.
        with_clients: Whether the live display has a table of the clients.
        last_line: What `work` still does after the run has finished. The report is written
            during that time.
    """
    from ..server.monitoring import status
    from ..server.monitoring.dashboard import with_dashboard

    is_interactive = terminal.console.is_interactive
    folder = run.folder.path
    report_tasks: list[asyncio.Future[None]] = []
    # An error is printed when the program exits, and the live display shows what is waited for.
    hidden_events = {"error", "interrupt"} | ({"waiting"} if is_interactive else set())
    if is_interactive and not with_clients:
        hidden_events.add("join")

    def on_event(event: Event) -> None:
        if event.kind in hidden_events or not event.text:
            return
        text = event.text
        if event.kind == "round" and not is_interactive and (left := status.seconds_left(run)):
            text += f", about {format_duration(left)} left"
        for line in text, *event.details:
            terminal.say(line, EVENT_STYLES.get(event.kind, ""))
        if event.kind == "finish":
            terminal.restore()
            terminal.say(f"The model and metrics are in {folder}")
            if last_line:
                terminal.say(last_line)
            if run.folder.output.report:
                report_tasks.append(asyncio.ensure_future(asyncio.to_thread(_write_report, run)))

    async def refresh() -> None:
        while is_interactive and not run.finished:
            view = status.view_of(run, with_clients=with_clients)
            terminal.show(_live_display(view, with_clients))
            await asyncio.sleep(REFRESH_SECONDS)

    async def work_and_refresh() -> None:
        refresher = asyncio.create_task(refresh())
        try:
            await work
            await asyncio.gather(*report_tasks)
        finally:
            refresher.cancel()

    run.events.listeners.append(on_event)
    terminal.after_interrupt = "Run the same command to resume."
    with terminal.live_display():
        following = work_and_refresh()
        asyncio.run(with_dashboard(run, dashboard, following) if dashboard else following)


def _write_report(run: "Run") -> None:
    from ..lab.run_report import write_run_report

    say_where_report_is(write_run_report(run, terminal.warn))


def _live_display(view: "RunView", with_clients: bool) -> RenderableType:
    snapshot = view.snapshot
    planned = snapshot.rounds or snapshot.round + 1  # A regression's next step may be its last.
    progress_bar = terminal.bar(describe_progress(snapshot), snapshot.round / planned, "")
    parts: list[RenderableType] = [Text(), progress_bar]
    metric = view.metric.name if view.metric else "accuracy"
    column, scores = view.recent_scores(metric, SPARKLINE_POINTS)
    if scores:
        parts.append(Text(_describe_trend(column, scores)))
    if with_clients:
        max_rows = max(terminal.console.height - 7, 3)
        parts += [client_table(snapshot, max_rows), Text(describe_wait(snapshot), "dim")]
    return Group(*parts)


def _describe_trend(column: str, scores: list[float]) -> str:
    """Return a metric's latest value, followed by a one-line chart of its scores so far.

    The chart's scale runs from 0 to 1, and is widened if a score lies outside that range.
    """
    from ..server.evaluation.scores import metric_of, source_of

    levels = "_.-=*#" if terminal.console.options.ascii_only else "▁▂▃▄▅▆▇█"
    low, high = min(0, *scores), max(1, *scores)
    heights = ((score - low) / (high - low) for score in scores)
    sparkline = "".join(levels[min(int(h * len(levels)), len(levels) - 1)] for h in heights)
    info = metric_info(metric_of(column))
    return f"{source_of(column).capitalize()} {info.label} {info.format(scores[-1])}  {sparkline}"


def describe_progress(snapshot: "Snapshot") -> str:
    """Return a phrase such as "3 of 20 rounds done, epsilon 1.250, about 2 min left"."""
    if not snapshot.rounds:
        return f"{pluralize(snapshot.round, 'iteration')} done"
    text = f"{snapshot.round} of {snapshot.rounds} rounds done"
    if snapshot.epsilon is not None:
        text += f", epsilon {snapshot.epsilon:,.3f}"
    if snapshot.seconds_left:
        text += f", about {format_duration(snapshot.seconds_left)} left"
    return text


def describe_wait(snapshot: "Snapshot") -> str:
    """Return a sentence that says what the server is waiting for, or that it has finished."""
    return "Finished." if snapshot.finished else f"Waiting for {sanitize(snapshot.waiting_for)}."


def client_table(snapshot: "Snapshot", max_rows: int | None = None) -> Table | Text:
    """Return a table with a row for each shard, and for each client that is waiting for a shard."""
    if snapshot.withheld:
        return Text("Under central differential privacy, who takes part is not shown.", "dim")
    table = Table(box=None, header_style="bold", pad_edge=False)
    for name in "shard", "client", "pid", "samples", "state":
        table.add_column(name, justify="left" if name in ("client", "state") else "right")
    by_shard = {client.shard: client for client in (*snapshot.absent, *snapshot.clients)}
    free = [shard for shard in range(snapshot.shards) if shard not in by_shard]
    is_summarized = len(free) > MAX_FREE_SHARDS_LISTED
    rows = [
        _client_cells(by_shard[shard])
        if shard in by_shard
        else [str(shard), "", "", "", Text("no client", "yellow")]
        for shard in range(snapshot.shards)
        if shard in by_shard or not is_summarized
    ]
    if is_summarized:
        rows.append(["", "", "", "", Text(f"no client on {len(free):,} shards", "yellow")])
    rows += [_client_cells(client) for client in snapshot.clients if client.shard is None]
    for row in rows[:max_rows]:
        table.add_row(*row)
    if max_rows and len(rows) > max_rows:
        table.add_row("", f"and {len(rows) - max_rows:,} more")
    return table


def _client_cells(client: "ClientStatus") -> list[str | Text]:
    name = Text(sanitize(client.name))
    if client.vouched:
        name.append(" (vouched for)", "green")
    state = Text(sanitize(client.state), STATE_STYLES.get(client.state, ""))
    if client.name and client.state in ("training", "evaluating", "uploading"):
        state.append(f" {client.done:.0%}")
    pid = str(client.pid or "")
    if client.shard is None:
        return ["", name, pid, "", state]
    return [str(client.shard), name, pid, f"{client.samples:,}" if client.samples else "", state]


def has_keyboard() -> bool:
    """Return whether standard input is a terminal.

    A pipe or a file is never read, because it may hold the rest of the script that started fedloom.
    """
    return bool(sys.stdin and sys.stdin.isatty())


async def start_on_enter(run: "Run", work: Coroutine[Any, Any, None]) -> None:
    """Await `work`, and meanwhile let Enter start training with the clients that have joined."""
    from ..server.coordination.coordinator import START_BY_ENTER

    loop = asyncio.get_running_loop()

    def on_enter() -> None:
        wait = run.client_manager.coordinator.waiting_for()
        if not wait or wait.on != "clients":
            return
        replies = {
            "now": "Starting with the clients that are ready. Others may join later.",
            "after loading": "Training starts when the clients that have joined have loaded their "
            "data. To start with only those that are ready, press Enter again.",
            "too few": f"Too few clients have joined: a round needs {run.experiment.min_clients} "
            "(--min-clients). Press Enter again when more have joined.",
        }
        terminal.say(replies[run.client_manager.coordinator.request_start()])

    def read_input() -> None:
        while True:
            try:
                if not os.read(0, 1024):
                    return
            except OSError:  # The server is a background job, and may return to the foreground.
                time.sleep(1)
                continue
            with suppress(RuntimeError):  # The event loop has already ended.
                loop.call_soon_threadsafe(on_enter)

    if has_keyboard():
        run.client_manager.coordinator.start_advice = START_BY_ENTER
        if sys.platform != "win32":
            # Without this, reading the terminal would suspend a background job.
            signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        threading.Thread(target=read_input, daemon=True).start()
    await work
