"""The client's slow half: loading and training on one thread, while the stream stays attended.

It outlives connections, so a client that dials again keeps its shard and its strategy's state.
PyTorch is imported on that thread, after the first Welcome: a wrong invite is reported at once.
"""

import asyncio
import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from ...common.data.catalog import OnProgress
from ...common.settings import Belongings, Machine, Protection
from ...proto import federation_pb2 as pb

if TYPE_CHECKING:
    from ...common.tasks.own_code import OwnCode
    from ..workload import Workload

T = TypeVar("T")
Loader = Callable[[pb.Welcome, Machine, bytes | None, OnProgress], "Workload"]


def loader_for(own: Belongings, terms: Protection, parts: "OwnCode | None" = None) -> Loader:
    def load(
        welcome: pb.Welcome, machine: Machine, shared: bytes | None, on_progress: OnProgress
    ) -> "Workload":
        from ..setup import load_workload

        return load_workload(welcome, machine, shared, on_progress, own, terms, parts)

    return load


class Abandoned(BaseException):
    """Raised inside the work that nobody waits for any more. No `except Exception` stops it."""


@dataclass
class Meter:
    """How the worker thread and the event loop tell each other about one piece of work."""

    ticks: int = 0
    done: float = 0.0
    abandoned: bool = False

    def advance(self, done: float) -> None:
        if self.abandoned:
            raise Abandoned
        self.ticks, self.done = self.ticks + 1, done


class Worker:
    def __init__(self, machine: Machine, on_progress: OnProgress, loader: Loader) -> None:
        self.machine, self._on_progress, self._loader = machine, on_progress, loader
        self.welcome: pb.Welcome | None = None  # the one that `_workload` answers
        self._workload: Workload | None = None
        self._thread = ThreadPoolExecutor(1, "fedloom-work")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def holds(self, welcome: pb.Welcome) -> bool:
        held = self.welcome
        return held is not None and (held.run, held.shard) == (welcome.run, welcome.shard)

    async def load(self, welcome: pb.Welcome, shared: bytes | None, meter: Meter) -> pb.Ready:
        def report(step: str, done: int, total: int) -> None:
            self._on_progress(step, done, total)
            # Not `advance`: a download is worth finishing even if this connection is lost.
            meter.ticks, meter.done = meter.ticks + 1, done / total if total else 0

        def work() -> pb.Ready:
            if not (self._workload and self.holds(welcome)):
                self.welcome = self._workload = None
                importlib.import_module("torch").set_num_threads(self.machine.threads)
                report("", 0, 0)
                self._workload = self._loader(welcome, self.machine, shared, report)
                self.welcome = welcome
            return self._workload.ready()

        # Always through the thread: a client whose training hangs must not say that it is ready.
        return await self._run(work, meter)

    async def answer(
        self, request: pb.Request, payload: bytes, meter: Meter
    ) -> tuple[pb.Reply, bytes]:
        def work() -> tuple[pb.Reply, bytes]:
            assert self._workload, "a Request comes only after Ready"
            return self._workload.answer(request, payload, meter.advance)

        return await self._run(work, meter)

    async def _run(self, work: Callable[[], T], meter: Meter) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except asyncio.CancelledError:
            meter.abandoned = True
            raise
