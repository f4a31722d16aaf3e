"""Running a `Client` on a background thread, so that the connection stays responsive.

The transport awaits `ClientRunner.load`, `answer` and `finish`. The runner outlives connections, so
a client that reconnects need not load its shard again.

PyTorch is imported only after the server's first Welcome, so that a wrong invite is reported at
once. That is why this module imports the rest of the client inside its functions.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..common.data.catalog import OnProgress
from ..common.errors import FedloomError, WorkCancelled
from ..common.messages import Ready, Request, Welcome
from ..common.settings import ClientFiles, MachineSettings, PrivacyTerms
from ..common.text import sanitize
from .latest_model import LatestModel, ReceivedModel
from .result_folder import ResultFolder
from .score_log import ScoreLog
from .state import RunStateDir

if TYPE_CHECKING:
    from ..common.tasks.user_code import UserCode
    from .client import Client
    from .handler import HandlerOutput, RequestHandler
    from .results import ClientResults
    from .schema_handler import SchemaHandler

T = TypeVar("T")
# Loads the data and builds a handler. The bytes are what the server has sent on request, if any.
HandlerLoader = Callable[
    [Welcome, MachineSettings, bytes | None, OnProgress], "RequestHandler | SchemaHandler"
]


def make_loader(
    files: ClientFiles,
    terms: PrivacyTerms,
    code: "UserCode | None" = None,
    test_data: Path | None = None,
) -> HandlerLoader:
    """Return a function that loads a client's data and model, ready for the server's requests.

    PyTorch is imported only when that function is called.
    """

    def load(
        welcome: Welcome, machine: MachineSettings, sent: bytes | None, on_progress: OnProgress
    ) -> "RequestHandler | SchemaHandler":
        from .setup import load_request_handler

        return load_request_handler(
            welcome, machine, sent, on_progress, files, terms, code, test_data
        )

    return load


def has_untimed_task(files: ClientFiles) -> bool:
    """Return whether the client's --task file has code that runs without reporting progress.

    A custom `fit` function is an example, since fedloom cannot see its steps. This function reads
    the file, so any error in it is reported before the client connects.
    """
    if not files.task:
        return False
    from ..common.tasks.task_file import read_task_file

    return read_task_file(files.task).is_untimed


@dataclass(frozen=True)
class ClientOptions:
    """A client's options for joining a run: what it asks the server for, and where results go."""

    wants_model: bool = False  # Whether it wants the final model when the run has finished.
    out: Path | None = None  # The folder for that model, its scores and its privacy statement.
    untimed: bool = False  # Whether the server must keep it even while it reports no progress.
    terms: PrivacyTerms = field(default_factory=PrivacyTerms)  # The privacy that it insists on.
    inputs: tuple[Path | None, ...] = ()  # The data that it reads, which no result may displace.


@dataclass
class WorkProgress:
    """The progress of one piece of work, shared by the background thread and the event loop."""

    steps: int = 0  # Increases whenever the work advances, even if `done` stays the same.
    done: float = 0.0  # The share of the work that is done.
    cancelled: bool = False  # Set by the event loop when it no longer needs the result.

    def record(self, done: float) -> None:
        """Note that a background computation, such as training, has advanced by one step."""
        self.steps += 1
        self.done = done

    def advance(self, done: float) -> None:
        """Note one step of a background computation, or raise `WorkCancelled` to stop it."""
        if self.cancelled:
            raise WorkCancelled
        self.record(done)


class ClientRunner:
    """Loads a client's shard, answers requests and collects its results, on a background thread.

    Args:
        machine: This machine's device, threads and cache folder.
        loader: Builds the request handler once the server has described the run.
        state_dir: The folder for the client's state.
        log: Prints a line for the client's user.
        on_progress: Shows the progress of loading the data.

    Attributes:
        options: What the client asks of the server, and where it writes its results.
        welcome: The Welcome for which a shard is loaded, if there is one.
        warnings: The warnings so far, for a program that does not show the log.
    """

    def __init__(
        self,
        machine: MachineSettings,
        loader: HandlerLoader,
        state_dir: RunStateDir,
        log: Callable[[str], None],
        on_progress: OnProgress = lambda *_: None,
        options: ClientOptions | None = None,
    ) -> None:
        self.machine = machine
        self.state_dir = state_dir
        self.log = log
        self.options = options or ClientOptions()
        self.welcome: Welcome | None = None
        self.results: ClientResults | None = None  # Set by `finish`.
        self.warnings: list[str] = []
        self._loader = loader
        self._on_progress = on_progress
        # A SchemaHandler answers in place of a Client until the sites have agreed on a schema.
        self._client: Client | SchemaHandler | None = None
        out = self.options.out
        self._folder = ResultFolder(out, filter(None, self.options.inputs), log) if out else None
        self._latest_model = LatestModel(state_dir.root, out)  # Used if no final model arrives.
        self._has_answered = False  # Whether the client has taken part in the loaded run.
        self._executor = ThreadPoolExecutor(1, "fedloom-work")
        self._has_logged_traceback = False

    def close(self) -> None:
        """Cancel any queued work, and release the locks on the shard's state and the results."""
        self._executor.shutdown(wait=False, cancel_futures=True)
        self.state_dir.close()
        if self._folder:
            self._folder.close()

    def warn(self, text: str) -> None:
        """Print a warning, and add it to `warnings`."""
        self.warnings.append(text)
        self.log(f"Warning: {text}")

    async def _in_thread(self, work: Callable[[], T], progress: WorkProgress) -> T:
        """Run `work` on the background thread. If the caller is cancelled, ask the work to stop."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, work)
        except asyncio.CancelledError:
            progress.cancelled = True
            raise

    # Loading a shard

    def has_loaded(self, welcome: Welcome) -> bool:
        """Return whether the run and the shard that the server assigns are already loaded."""
        return (
            self.welcome is not None
            and self.welcome.run == welcome.run
            and self.welcome.shard == welcome.shard
            and self.welcome.task_spec == welcome.task_spec
        )

    async def load(self, welcome: Welcome, sent: bytes | None, progress: WorkProgress) -> Ready:
        """Load the client's data and model, and return its `Ready` message for the server.

        Data that is already loaded is kept. `sent` holds any bytes that the server has sent for
        this step: the client's share of a data set, or a pretrained model's configuration.
        """

        def work() -> Ready:
            if not (self._client and self.has_loaded(welcome)):
                if self.welcome and self.welcome.run != welcome.run:
                    self._leave_early("The site missed the end of the run.")
                    self._has_answered = False
                self.welcome = self._client = self.results = None
                self._client = self._build_client(welcome, sent, progress)
                self.welcome = welcome
                if client := self._client_in(welcome.run):
                    client.check_budget(welcome, self.warn)
            return self._client.ready(welcome)

        # Even a loaded client uses the thread, so that it is not ready while its training hangs.
        return await self._in_thread(work, progress)

    def _build_client(
        self, welcome: Welcome, sent: bytes | None, progress: WorkProgress
    ) -> "Client | SchemaHandler":
        def on_progress(step: str, done: int, total: int) -> None:
            self._on_progress(step, done, total)
            # This is never cancelled: a download is worth finishing even if the connection is lost.
            progress.record(done / total if total else 0)

        self._set_up_torch()
        from .client import Client
        from .handler import RequestHandler

        on_progress("", 0, 0)  # The slow imports count as progress.
        handler = self._loader(welcome, self.machine, sent, on_progress)
        if not isinstance(handler, RequestHandler):
            self.log(handler.description)
            return replace(handler, log=self.log)
        client = Client(welcome, handler, self.state_dir, self.machine.cache_dir, self.log)
        client.log_notes()
        return client

    def _set_up_torch(self) -> None:
        import torch

        torch.set_num_threads(self.machine.threads)

    # Answering requests

    async def answer(self, request: Request, progress: WorkProgress) -> "HandlerOutput":
        """Answer one request. The first exception in training or scoring is logged in full."""

        def work() -> "HandlerOutput":
            assert self._client, "a Request comes only after Ready"
            if self.options.wants_model and self.welcome:
                self._latest_model.remember(request, self.welcome)
            output = self._client.answer(request, progress.advance)
            self._has_answered = True
            return output

        output = await self._in_thread(work, progress)
        if output.traceback and not self._has_logged_traceback:
            self._has_logged_traceback = True
            for line in output.traceback.splitlines():
                self.log(line)
        return output

    # Leaving a run

    async def finish(
        self,
        run: str,
        final: ReceivedModel | None,
        ending: str = "The run is finished.",
        epsilon: float | None = None,
    ) -> None:
        """Score the final model, print the scores, and write the result folder if there is one.

        Args:
            run: The id of the run that the client is leaving.
            final: The server's final model. If it is None, the latest global model is used.
            ending: A sentence for the privacy statement that says why the client is leaving.
            epsilon: The largest epsilon of any site, if the server has reported one.
        """

        await self._in_thread(partial(self._finish, run, final, ending, epsilon), WorkProgress())

    async def leave_after_error(self, error: FedloomError, *, is_server_gone: bool) -> None:
        """Save the last global model and a privacy statement when an error stops the client.

        The statement tells the user what has left the site. If the client was restarted and the
        server is gone, the model that the client stored before the restart is used. Nothing is
        saved if the client has no result folder.
        """
        ending = f"The site left before the end of the run: {error}"

        def work() -> None:
            if self._has_answered:
                self._leave_early(ending)
            elif is_server_gone and (stored := self._latest_model.stored()):
                self._finish(stored.welcome.run, None, ending, None)

        if not self._folder:
            return
        try:
            await self._in_thread(work, WorkProgress())
        except FedloomError as second_error:  # It must not hide the first.
            self.warn(str(second_error))

    def _leave_early(self, ending: str) -> None:
        """Save the latest model and scores of a client that leaves before the run has ended.

        Nothing is written if the client has its results already.
        """
        if self._folder and self.welcome and self._has_answered and not self.results:
            self._finish(self.welcome.run, None, ending, None)

    def _finish(
        self, run: str, final: ReceivedModel | None, ending: str, epsilon: float | None
    ) -> None:
        from .privacy_statement import site_statement
        from .results import describe_scores, lacks_personal_tensors, result_files

        client = self._client_in(run)
        folder = self._folder
        terms = self.options.terms
        received = final if final and final.round else self._fallback_model(run)
        if not received:
            if folder and client and self.welcome and self._has_answered:
                statement = site_statement(client.handler, self.welcome, terms, ending, epsilon)
                folder.write_statement(run, statement)
            return

        handler = client.handler if client else self._load_after_run(received)
        memberships = self.state_dir.memberships
        shard = memberships.check_for_result(received.welcome, handler.data.fingerprint)
        if not client and received.welcome.experiment.fit.site_effect:  # It selects the intercept.
            handler = replace(handler, data=replace(handler.data, index=shard))
        if received.last_counted or received is not final:
            client = client or self._reclaim_shard(received.welcome, handler)
            client.load_state(received.last_counted)
        state = client.state if client else b""
        self.results = self._collect_results(received, handler, state, client)
        for line in describe_scores(self.results.history[-1]):
            self.log(line)
        if (schema := self.results.schema) and schema.positive_class:
            self.log(sanitize(schema.describe_positive()))

        if folder and folder.has_model_of(run) and lacks_personal_tensors(handler, state):
            self.warn(f"{folder.path} already has a model of this run, and is left as it is.")
        elif folder:
            statement = site_statement(handler, received.welcome, terms, ending, epsilon)
            folder.write_results(run, result_files(self.results), statement)
            self.log(f"The model and this client's scores are in {folder.path}")
        self._latest_model.forget()

    def _client_in(self, run: str) -> "Client | None":
        """Return the client that has loaded a shard and a model for this run, if there is one."""
        from .client import Client

        if isinstance(self._client, Client) and self.welcome and self.welcome.run == run:
            return self._client
        return None

    def _fallback_model(self, run: str) -> ReceivedModel | None:
        """Warn that no final model has arrived, and return the run's last trained model, if any."""
        latest = self._latest_model.received or self._latest_model.stored()
        if latest and latest.welcome.run == run:
            self.warn(f"The server sent no final model. Using the model of round {latest.round}.")
            return latest
        self.warn(
            "The server sent no final model, and this client has seen no trained one. Look for the "
            "model in the server's run folder."
        )
        return None

    def _load_after_run(self, final: ReceivedModel) -> "RequestHandler":
        """Load the data and model of a client that has been restarted after the run."""
        from .handler import RequestHandler

        self._set_up_torch()
        config = final.pretrained_config
        handler = self._loader(final.welcome, self.machine, config, self._on_progress)
        assert isinstance(handler, RequestHandler), "a finished run has its schema"
        return handler

    def _reclaim_shard(self, welcome: Welcome, handler: "RequestHandler") -> "Client":
        """Rebuild a restarted client, so that it can read the state that it saved earlier.

        That state holds the client's personalized layers, which its final model needs.
        """
        from .client import Client

        client = Client(welcome, handler, self.state_dir, self.machine.cache_dir, self.log)
        self.log(f"This client had shard {welcome.shard}, and takes its own model.")
        return client

    def _collect_results(
        self,
        received: ReceivedModel,
        handler: "RequestHandler",
        state: bytes | None,
        client: "Client | None",
    ) -> "ClientResults":
        """Return a client's results: a received global model, and the client's scores.

        The model is scored now. The scores that the client stored in earlier rounds are included
        too.
        """
        from .client import find_state
        from .results import collect_results

        scores = client.scores if client else None
        if not scores and handler.data.shard:
            data_key = find_state(received.welcome, handler, self.state_dir)
            scores = ScoreLog(self.state_dir, received.welcome.run, data_key)
        return collect_results(
            handler,
            received.model,
            received.round,
            state=state,
            earlier_scores=scores,
            warn=self.warn,
        )
