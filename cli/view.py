"""How a run looks in the terminal: its events as lines, and its snapshot as a live display."""

import asyncio
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..common.errors import FedloomError
from ..common.events import Event
from ..common.messages import Snapshot
from ..common.text import format_duration, sanitize
from ..server.evaluation.scores import score
from ..server.monitoring import status
from . import terminal

if TYPE_CHECKING:
    from ..server.run import Run

EVENT_STYLES = dict.fromkeys(("leave", "refusal", "retry", "warning", "rejection"), "yellow") | {
    "coverage": "yellow",
    "lost_state": "yellow",
    "bug": "red",
    "raised": "yellow",
    "abort": "yellow",
    "budget": "yellow",
    "hint": "cyan",
    "comparison": "cyan",
    "dashboard": "bold cyan",
    "finish": "bold green",
}
STATE_STYLES = {"training": "green", "uploading": "cyan", "idle": "dim", "standby": "dim"}


def watch(
    run: "Run", work: Coroutine[Any, Any, None], *, with_clients: bool = True, last_line: str = ""
) -> None:
    """Do `work`, which trains `run`, show how it goes, and draw the report.

    `last_line` says what `work` still does once the run is finished. The report is drawn meanwhile.
    """
    live, folder = terminal.console.is_interactive, run.record.folder.path
    drawing: list[asyncio.Future[None]] = []
    # The live display has the joins and waits, and an error is printed on the way out.
    quiet = {"error", "join", "waiting"} if live else {"error"}

    def on_event(event: Event) -> None:
        if event.kind in quiet:
            return
        text = event.text
        if event.kind == "round" and not live and (left := status.seconds_left(run)):
            text += f", about {format_duration(left)} left"
        for line in text, *event.facts.get("traceback", "").splitlines():
            terminal.say(line, EVENT_STYLES.get(event.kind, ""))
        if event.kind == "finish":
            terminal.restore()
            terminal.say(f"The model and metrics are in {folder}")
            if last_line:
                terminal.say(last_line)
            if run.record.output.report:
                drawing.append(
                    asyncio.ensure_future(asyncio.to_thread(draw_report, [folder], folder))
                )

    async def refresh() -> None:
        while live and not run.finished:
            recent = run.checkpoint.metrics[-1000:]
            scores = [value for row in recent if (value := score(row, "accuracy")) is not None]
            rows = max(terminal.console.height - 7, 3) if with_clients else 0
            terminal.show(display(status.snapshot(run, with_clients=with_clients), scores, rows))
            await asyncio.sleep(0.25)

    async def both() -> None:
        refresher = asyncio.create_task(refresh())
        try:
            await work
            await asyncio.gather(*drawing)
        finally:
            refresher.cancel()

    run.events.listeners.append(on_event)
    terminal.after_interrupt = "Run the same command to resume."
    with terminal.live_display():
        asyncio.run(both())


def draw_report(folders: Sequence[Path], out: Path) -> None:
    """After training, a picture that cannot be written is a pity and not a failure."""
    from ..lab.reports.report import write_report

    try:
        terminal.say(f"The pictures are in {write_report(folders, out)}")
    except FedloomError as error:
        terminal.say(f"{error} Draw them later with `fedloom report`.", "yellow")


def display(snapshot: Snapshot, accuracies: Sequence[float], rows: int) -> RenderableType:
    parts: list[RenderableType] = [Text()]
    parts.append(terminal.bar(headline(snapshot), snapshot.round / snapshot.rounds, ""))
    if accuracies:
        levels = "_.-=*#" if terminal.console.options.ascii_only else "▁▂▃▄▅▆▇█"
        curve = "".join(
            levels[min(int(a * len(levels)), len(levels) - 1)] for a in accuracies[-50:]
        )
        parts.append(Text(f"Accuracy {accuracies[-1]:.2%}  {curve}"))
    if rows:
        parts += [client_table(snapshot, rows), Text(waiting(snapshot), "dim")]
    return Group(*parts)


def headline(snapshot: Snapshot) -> str:
    left = f", about {format_duration(snapshot.seconds_left)} left" if snapshot.seconds_left else ""
    spent = f", epsilon {snapshot.epsilon:,.3f}" if snapshot.epsilon is not None else ""
    return f"{snapshot.round} of {snapshot.rounds} rounds done{spent}{left}"


def waiting(snapshot: Snapshot) -> str:
    return "Finished." if snapshot.finished else f"Waiting for {sanitize(snapshot.waiting_for)}."


def client_table(snapshot: Snapshot, rows: int | None = None) -> Table | Text:
    if snapshot.withheld:
        return Text("Under central differential privacy, who takes part is not shown.", "dim")
    table = Table(box=None, header_style="bold", pad_edge=False)
    for name in "shard", "client", "pid", "samples", "state":
        table.add_column(name, justify="left" if name in ("client", "state") else "right")
    held = {client.shard for client in snapshot.clients if client.shard is not None}
    lines: list[tuple[float, tuple[str | Text, ...]]] = [
        (shard, (str(shard), "", "", "", Text("no client", "yellow")))
        for shard in range(snapshot.shards)
        if shard not in held
    ]
    for client in snapshot.clients:
        state = Text(sanitize(client.state), STATE_STYLES.get(client.state, ""))
        if client.state in ("training", "evaluating", "uploading"):
            state.append(f" {client.done:.0%}")
        leased = client.shard is not None
        shard, samples = (str(client.shard), f"{client.samples:,}") if leased else ("", "")
        who = Text(sanitize(client.name)).append(" (vouched for)" * client.vouched, "green")
        cells = shard, who, str(client.pid or ""), samples, state
        lines.append((float("inf") if client.shard is None else client.shard, cells))
    for _, line in sorted(lines, key=lambda line: line[0])[:rows]:
        table.add_row(*line)
    if rows and len(lines) > rows:
        table.add_row("", f"and {len(lines) - rows:,} more")
    return table
