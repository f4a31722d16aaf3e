"""How a client answers the server while the sites are agreeing on a table's schema."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from ..common.data.shard import OnStep
from ..common.errors import BadReplyError, InputError
from ..common.messages import (
    ColumnSumsRequest,
    Failure,
    OutlineRequest,
    Ready,
    Reply,
    Request,
    VectorResponse,
    Welcome,
)
from ..common.privacy.mechanisms import masks_fit, privacy_of
from ..common.privacy.small_counts import too_small_error
from ..common.settings import PRIVATE, ClientFiles, Experiment
from ..common.tables.category_matching import answer_outline_request, unmatched_name_limit
from ..common.tables.site_summary import SiteSummary
from ..common.tasks.table import read_private_table
from ..common.text import format_list, pluralize, sanitize
from ..common.updates.checks import VECTOR
from .handler import HandlerOutput
from .privacy.secure_aggregation import SecureAggregationClient


@dataclass(frozen=True)
class SchemaHandler:
    """Answers the server's questions about a private table's columns, before there is a model.

    Attributes:
        summary: The summary of the table's training rows, from which the answers are taken.
        shard: The number of the client's shard.
        samples: The number of rows that the client will train on.
        num_sites: The number of sites that the run is for.
        is_masked: Whether the column sums are sent under secure aggregation.
        finding: A line that describes the table's file, for this client's terminal.
        say: Prints a line. The client tells its user about everything that it sends.
        masker: Holds the client's keys for secure aggregation.
    """

    summary: SiteSummary
    shard: int
    samples: int
    num_sites: int
    is_masked: bool
    description: str
    log: Callable[[str], None] = lambda line: None
    masker: SecureAggregationClient = field(default_factory=SecureAggregationClient)

    def ready(self, welcome: Welcome) -> Ready:
        """Return the message that tells the server that this client has loaded its tabular data."""
        return Ready(samples=self.samples)

    def answer(self, request: Request, on_step: OnStep) -> HandlerOutput:
        """Answer a request for a table's column names and kinds, or for its column sums.

        The steps of secure aggregation are answered here too.
        """
        work = request.work
        try:
            if isinstance(work, OutlineRequest):
                answer = self._outline(work)
            elif isinstance(work, ColumnSumsRequest):
                answer = self._column_sums(request, work)
            else:
                answer = HandlerOutput(Reply(self.masker.answer(work, self.shard)))
        except BadReplyError as refusal:
            answer = HandlerOutput(Reply(Failure(str(refusal))))
        return replace(answer, reply=replace(answer.reply, exchange=request.exchange))

    def _outline(self, work: OutlineRequest) -> HandlerOutput:
        """Tell the server the names and types of the table's columns.

        Of a column's categories, the answer has only what the site may reveal.
        """
        outline = answer_outline_request(self.summary, work, unmatched_name_limit(self.num_sites))
        named = [column for column in outline.columns if column.categories]
        if work.salt:  # The answer repeats what the earlier ones have sent.
            named = [column for column in named if column.hashes]
        num_names = pluralize(sum(len(column.categories) for column in named), "name")
        if not work.salt:
            columns = pluralize(len(outline.columns), "column")
            self.log(f"Sending the names of {columns}, and {num_names} of classes or categories.")
        elif named:
            self.log(f"Sending {num_names} of categories that another site has too.")
        else:
            hashed = format_list(column.name for column in outline.columns if column.hashes)
            self.log(sanitize(f"Sending salted hashes of the categories in: {hashed or 'none'}."))
        for column in named:
            self.log(sanitize(f"  {column.name}: {format_list(column.categories)}"))
        return HandlerOutput(Reply(outline))

    def _column_sums(self, request: Request, work: ColumnSumsRequest) -> HandlerOutput:
        """Answer with the counts and sums of the numeric columns that the server names."""
        sums = torch.tensor(self.summary.sums(work.columns))
        protection = ""
        if self.is_masked:
            self.masker.mask(request.masking, sums, "schema")
            protection = ", under masks"
        columns = pluralize(len(work.columns), "column")
        self.log(f"Sending the counts and sums of {columns}{protection}.")
        return HandlerOutput(Reply(VectorResponse()), {VECTOR: sums})


def build_schema_handler(
    welcome: Welcome, experiment: Experiment, files: ClientFiles
) -> SchemaHandler:
    """Read a client's private table, and build the object that tells the server its columns."""
    # Under differential privacy the schema must be public, since these answers carry no noise.
    if privacy_of(experiment).adds_noise or experiment.data.dataset != PRIVATE:
        raise InputError("The server asks about this client's columns, where it should not.")
    table = read_private_table(experiment, files)
    samples = len(table.training_rows(experiment))
    if error := too_small_error(samples):
        raise error
    return SchemaHandler(
        summary=table.summarize(experiment),
        shard=welcome.shard,
        samples=samples,
        num_sites=experiment.data.clients,
        is_masked=privacy_of(experiment).masks_uploads or masks_fit(experiment),
        description=table.describe(),
    )
