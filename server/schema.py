"""Before round 1 of a run with private tables: asking the sites what the schema needs.

    1. outlines   each site's column names, their kinds, and the names of its categories
    2. sums       of the columns that are numbers everywhere; under masks, if the run has them

`common/tables/profile.py` is the sites' half, and `common/tables/agreement.py` makes the schema.
"""

from collections.abc import Sequence

import torch

from ..common.errors import FedloomError
from ..common.settings import Experiment
from ..common.tables.agreement import Draft, draft
from ..common.tables.schema import Schema
from ..common.tables.sums import SIZE
from ..common.tables.table import fold
from ..common.text import count, plain
from ..proto import federation_pb2 as pb
from .coordination.driver import Driver
from .privacy.unmasking import Forfeit, Stages, TooFew

TRIES = 3


async def agree_on_schema(driver: Driver, experiment: Experiment) -> Schema:
    """Outlines and sums must be of the same sites, so if one drops out, all are asked again."""
    for _ in range(TRIES):
        shards = await driver.quorum()
        names = {shard: driver.coordinator.ready[shard].name for shard in shards}
        ask = pb.Request(outline=pb.OutlineRequest())
        replies = await driver.gather(0, "outline", dict.fromkeys(shards, ask), _is_no_outline)
        try:
            if len(replies) < len(shards):
                raise TooFew("an outline is missing")
            first = draft([(names[s], reply.outline) for s, reply in replies.items()], experiment)
            total = await _total(driver, experiment, shards, first)
        except (TooFew, Forfeit):
            driver.events.say("retry", "A site has not answered on its columns. Asking again.")
            continue
        schema = first.schema(total)
        text = f"{count(len(shards), 'site')} agreed on the schema. {' '.join(schema.describe())}"
        driver.events.say("schema", plain(text, 4000), shards=shards)
        for line in first.warnings[:20]:
            driver.events.say("warning", f"Warning: {plain(line)}", about="schema")
        return schema
    raise FedloomError(
        f"The sites have not agreed on a schema in {TRIES} tries. Start the server and all clients "
        "again, or give --schema."
    )


async def _total(
    driver: Driver, experiment: Experiment, shards: Sequence[int], first: Draft
) -> list[int]:
    """Raises TooFew unless all have answered, and Forfeit if the masks do not come off."""
    stages, size = Stages(driver, 0, shards, len(shards)), SIZE * len(first.numbers) + 1
    is_masked = experiment.privacy.secure_aggregation
    maskings = await stages.agree_on_masks() if is_masked else dict.fromkeys(shards)
    asks = {
        shard: pb.Request(sums=pb.SumsRequest(columns=first.numbers, masking=masking))
        for shard, masking in maskings.items()
    }
    replies = await driver.gather(0, "sum", asks, lambda reply: len(reply.sums.values) != size)
    if len(replies) < len(shards):
        raise TooFew("some sums are missing")
    total = torch.tensor([list(reply.sums.values) for reply in replies.values()]).sum(0)
    if is_masked:
        await stages.unmask(list(shards), total)
    return total.tolist()


def _is_no_outline(reply: pb.Reply) -> bool:
    keys = [fold(column.name) for column in reply.outline.columns]
    return not keys or len(set(keys)) < len(keys)
