"""The client's slow half: loading and training on one thread, while the stream stays attended.

It outlives connections, so a client that dials again need not load its shard again. PyTorch is
imported on that thread, after the first Welcome: a wrong invite is reported at once.
"""

import asyncio
import importlib
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ...common import wire
from ...common.data.catalog import OnProgress
from ...common.errors import Abandoned, FedloomError, InputError
from ...common.messages import EvaluateRequest, GlobalModel, Ready, Request, TrainRequest, Welcome
from ...common.settings import ClientFiles, MachineSettings, PrivacyTerms
from ...proto import federation_pb2 as pb
from ..home import Lodging

if TYPE_CHECKING:
    from ...common.tasks.user_code import UserCode
    from ..outcome import Outcome
    from ..seat import Seat
    from ..table import Informant
    from ..workload import Answer, Workload

T = TypeVar("T")
Loader = Callable[[Welcome, MachineSettings, bytes | None, OnProgress], "Workload | Informant"]


def loader_for(
    own: ClientFiles,
    terms: PrivacyTerms,
    code: "UserCode | None" = None,
    test_data: Path | None = None,
) -> Loader:
    """`setup.load_workload`, which is imported only when it is called."""

    def load(
        welcome: Welcome, machine: MachineSettings, shared: bytes | None, on_progress: OnProgress
    ) -> "Workload | Informant":
        from ..setup import load_workload

        return load_workload(welcome, machine, shared, on_progress, own, terms, code, test_data)

    return load


def is_untimed(own: ClientFiles) -> bool:
    """Of this client's task. Reading that now also finds its faults before any dial."""
    if not own.task:
        return False
    from ...common.tasks.task_file import read_task_file

    return read_task_file(own.task).is_untimed


@dataclass(frozen=True)
class Wishes:
    """What a client asks of its server."""

    model: bool = False  # the final one, when the run is finished
    out: Path | None = None  # a folder for it, and for its own scores
    untimed: bool = False  # not to be dropped for showing no progress
    terms: PrivacyTerms = field(default_factory=PrivacyTerms)

    def __post_init__(self) -> None:
        """A folder that will not do is better found now than after the last round."""
        if self.out is None:
            return
        if (self.out / ".owner").exists():
            raise InputError(f"{self.out} is a server's run folder. Choose another --out.")
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.out).close()
        except OSError as error:
            raise InputError(f"Cannot write results to {self.out}: {error.strerror}.") from error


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
    def __init__(
        self,
        machine: MachineSettings,
        loader: Loader,
        home: Lodging,
        say: Callable[[str], None],
        on_progress: OnProgress = lambda *_: None,
        wishes: Wishes | None = None,
    ) -> None:
        self.machine, self.home, self.say, self.wishes = machine, home, say, wishes or Wishes()
        self.outcome: Outcome | None = None
        self.warnings: list[str] = []  # for a program that does not listen to `say`
        self._last_seen: tuple[int, GlobalModel] | None = None  # of the global models
        self._loader, self._on_progress = loader, on_progress
        self.welcome: Welcome | None = None  # the one that `_seat` answers
        self._seat: Seat | Informant | None = None
        self._thread = ThreadPoolExecutor(1, "fedloom-work")
        self._has_shown_traceback = False

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self.home.close()

    def holds(self, welcome: Welcome) -> bool:
        """Whether it has loaded this shard of this run."""
        held = self.welcome
        same = ("run", "shard", "task_spec")
        return held is not None and all(getattr(held, n) == getattr(welcome, n) for n in same)

    async def load(self, welcome: Welcome, shared: bytes | None, meter: Meter) -> Ready:
        def report(step: str, done: int, total: int) -> None:
            self._on_progress(step, done, total)
            # Not `advance`: a download is worth finishing even if this connection is lost.
            meter.ticks, meter.done = meter.ticks + 1, done / total if total else 0

        def work() -> Ready:
            if not (self._seat and self.holds(welcome)):
                self.welcome = self._seat = self._last_seen = self.outcome = None
                importlib.import_module("torch").set_num_threads(self.machine.threads)
                from ..seat import seated

                report("", 0, 0)
                loaded = self._loader(welcome, self.machine, shared, report)
                self._seat, self.welcome = (
                    seated(welcome, loaded, self.home, self.say, self.machine.cache_dir),
                    welcome,
                )
            return self._seat.ready(welcome)

        # Always through the thread: a client whose training hangs must not say that it is ready.
        return await self._run(work, meter)

    async def answer(self, request: Request, meter: Meter) -> "Answer":
        def work() -> "Answer":
            assert self._seat, "a Request comes only after Ready"
            if request.model and self.wishes.model:
                if isinstance(request.work, TrainRequest):
                    self._last_seen = request.round - 1, request.model
                elif isinstance(request.work, EvaluateRequest):
                    self._last_seen = request.round, request.model
            return self._seat.answer(request, meter.advance)

        answer = await self._run(work, meter)
        if answer.traceback and not self._has_shown_traceback:
            self._has_shown_traceback = True
            for line in answer.traceback.splitlines():
                self.say(line)
        return answer

    async def conclude(
        self,
        run: str,
        final: tuple[pb.FinalModel, bytes] | None,
        ending: str = "The run is finished.",
        epsilon: float | None = None,
    ) -> None:
        """Score and keep the final model or, if none has come, the last one that did."""

        def work() -> None:
            from ..outcome import Sent, conclude, describe, write
            from ..seat import Seat
            from ..statement import own_statement
            from ..workload import Workload

            is_ours = self.welcome and self.welcome.run == run
            seat = self._seat if is_ours and isinstance(self._seat, Seat) else None
            told = wire.from_proto(Welcome, final[0].welcome) if final else self.welcome
            if final:
                cut = len(final[1]) - final[0].base_size
                sent = Sent(
                    final[0].round,
                    GlobalModel(wire.decode_tensors(final[1][:cut]), final[0].model_sha256),
                )
            elif seat and self._last_seen:
                sent = Sent(*self._last_seen)
                self.warn(f"The server sent no final model. This is that of round {sent.round}.")
            else:
                self.warn("The server sent no final model. It is in the server's run folder.")
                return
            assert told
            if seat:
                workload: Workload | Informant = seat.workload
            else:
                assert final
                importlib.import_module("torch").set_num_threads(self.machine.threads)
                workload = self._loader(
                    told, self.machine, final[1][cut:] or None, self._on_progress
                )
            assert isinstance(workload, Workload), "a finished run has its schema"
            if final and (counted := final[0].last_counted):
                if not seat:
                    welcome, cache = told, self.machine.cache_dir
                    seat = Seat(welcome, workload, self.home, lambda line: None, cache)
                    self.say(f"This client had shard {welcome.shard}, and takes its own model.")
                seat.recall(counted)
            sent = sent._replace(state=seat.state) if seat else sent
            earlier = (seat.history, seat.sites) if seat else ([], [])
            self.outcome = conclude(workload, sent, *earlier, self.warn)
            for line in describe(self.outcome.history[-1]):
                self.say(line)
            if out := self.wishes.out:
                text = own_statement(workload, told, self.wishes.terms, ending, epsilon)
                write(self.outcome, out, run, text)
                self.say(f"The model and this client's scores are in {out}")

        await self._run(work, Meter())

    def break_off(self, cause: FedloomError) -> None:
        """What has left this site is to be stated, even if the site gets no model."""
        if not (self.wishes.out and self.welcome and self._last_seen):
            return
        from ..outcome import write
        from ..seat import Seat
        from ..statement import own_statement

        with suppress(FedloomError):  # `cause` is the error to tell.
            if isinstance(self._seat, Seat):
                ending, terms = f"It has left before the end: {cause}", self.wishes.terms
                text = own_statement(self._seat.workload, self.welcome, terms, ending, None)
                write(None, self.wishes.out, self.welcome.run, text)

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        self.say(f"Warning: {text}")

    async def _run(self, work: Callable[[], T], meter: Meter) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except asyncio.CancelledError:
            meter.abandoned = True
            raise
