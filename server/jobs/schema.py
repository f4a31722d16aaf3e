"""The stage in which sites with private tables agree on their columns, before there is a model.

The result is the *schema*, which lists the columns and how each is encoded. The server asks the
sites for two things:

    1. Outlines: the names and the types of each site's columns. Up to two more requests follow,
       for hashes of the site's categories, and for the names of the categories that another
       site has too.
    2. Sums of the columns that are numeric at every site. They are added by secure aggregation
       if the run uses it.

The sites' answers and the rules that turn them into a schema are in `common/tables/`.
"""

from collections.abc import Callable, Sequence

from ...common.errors import MissingClientsError
from ...common.events import EventBus
from ...common.federation import Federation, Query, UnrecoverableSum, vector_query
from ...common.job import Job, RunState
from ...common.messages import ColumnSumsRequest, Outline, OutlineRequest, Reply, Request
from ...common.settings import Experiment
from ...common.tables.category_matching import next_outline_requests
from ...common.tables.cell_syntax import normalize_key
from ...common.tables.schema import Schema
from ...common.tables.schema_agreement import draft_schema
from ...common.tables.site_summary import INTEGERS_PER_COLUMN
from ...common.text import pluralize, sanitize
from ...common.updates.checks import VECTOR
from ..coordination.client_manager import ClientManager

MAX_ATTEMPTS = 3
MAX_WARNINGS = 20


class SchemaJob(Job):
    """Has the sites agree on a schema: the columns of their tables, and how each is encoded.

    The schema decides the shape of the model, so this stage comes before training.
    """

    def __init__(
        self,
        experiment: Experiment,
        client_manager: ClientManager,
        initialize: Callable[[Schema], RunState],
    ) -> None:
        """Set up the stage in which the sites agree on their tables' columns (the schema).

        `initialize` builds the model for a schema, and returns the run's first state.
        """
        self._experiment = experiment
        self._client_manager = client_manager
        self._initialize = initialize

    def is_done(self, state: RunState) -> bool:
        """Return whether the sites have agreed on a schema for their table's columns."""
        return "schema" in state.results

    async def step(self, federation: Federation, state: RunState) -> RunState:
        """Have the sites agree on their table's columns. If one drops out, all are asked again."""
        for _ in range(MAX_ATTEMPTS):
            if schema := await self._agree(federation):
                return self._initialize(schema)
            text = "A site has not answered on its columns. Asking again."
            self._client_manager.events.emit("retry", text)
        raise MissingClientsError(
            f"The sites have not agreed on a schema in {MAX_ATTEMPTS} tries. Start the server and "
            "all clients again, or give --schema."
        )

    async def report(self, state: RunState, events: EventBus) -> None:
        """Send the agreed table schema to the sites. It is saved, so a crash cannot change it."""
        self._client_manager.welcome_again()

    async def _agree(self, federation: Federation) -> Schema | None:
        """Ask the sites for their column descriptions and sums, and derive the table's schema.

        Returns None unless the same sites have answered every request.
        """
        shards = await federation.wait_for_clients()
        names = [self._client_manager.coordinator.ready[shard].name for shard in shards]
        requests = [OutlineRequest()] * len(shards)
        while requests:
            outlines = await _ask_for_outlines(federation, shards, requests)
            if len(outlines) < len(shards):
                return None
            requests = next_outline_requests(requests, outlines)
        proposal = draft_schema(list(zip(names, outlines, strict=True)), self._experiment)

        request = ColumnSumsRequest(list(proposal.numeric_columns))
        query = vector_query(
            "sum", request, INTEGERS_PER_COLUMN * len(request.columns), min_replies=len(shards)
        )
        try:
            total = await federation.sum(query, shards)
        except UnrecoverableSum:
            return None
        if len(total.replies.accepted) < len(shards):
            return None
        schema = proposal.complete(total.totals[VECTOR].tolist())

        events = self._client_manager.events
        text = (
            f"{pluralize(len(shards), 'site')} agreed on the schema. {' '.join(schema.describe())}"
        )
        events.emit("schema", sanitize(text, 4000), shards=shards)
        for line in proposal.warnings[:MAX_WARNINGS]:
            events.emit("warning", f"Warning: {sanitize(line)}", about="schema")
        return schema


async def _ask_for_outlines(
    federation: Federation, shards: Sequence[int], requests: Sequence[OutlineRequest]
) -> list[Outline]:
    """Ask sites about their tables' column names and types, and return the answers in order.

    Each shard gets its own request. Only the answers that arrive are returned.
    """
    request_of = dict(zip(shards, requests, strict=True))
    query = Query(
        noun="outline",
        request=lambda shard: Request(request_of[shard]),
        result_type=Outline,
        check=_check_outline,
    )
    outlines = (await federation.each(query, shards)).results(Outline)
    return [outlines[shard] for shard in shards if shard in outlines]


def _check_outline(shard: int, reply: Reply) -> str | None:
    assert isinstance(reply.result, Outline)
    keys = [normalize_key(column.name) for column in reply.result.columns]
    if not keys or len(set(keys)) < len(keys):
        return "it has no columns, or two of the same name"
    return None
