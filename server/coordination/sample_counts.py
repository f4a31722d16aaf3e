"""How many samples each shard has: known from the split, or told by clients with private data."""

from collections.abc import Mapping, Sequence

from ...common.data.labels import RENUMBER, clash
from ...common.data.partition import held_out
from ...common.tasks.problem import Problem
from ...common.text import plain
from ...proto import federation_pb2 as pb
from .events import Events

MOST_SAMPLES = 10**9


class SampleCounts:
    def __init__(
        self, problem: Problem, holdout: float, saved: Mapping[str, Sequence[int]]
    ) -> None:
        """`saved` are the counts that clients had told before a restart."""
        self._problem = problem
        counts = saved if saved and problem.told else problem.counts
        self.counts = {name: list(row) for name, row in counts.items()}  # by class, then by shard
        sizes = (sum(column) for column in zip(*self.counts.values(), strict=True))
        self.samples = [size - held_out(size, holdout) for size in sizes]  # to train on, by shard
        self.covered = len(self.samples)  # how many shards had a client when that was last said
        self._numbering = dict(problem.numbering)

    def enrol(self, shard: int, ready: pb.Ready) -> str | None:
        """Take a client's word for its shard, or say why not."""
        if not self._problem.told:
            ours = self._problem.partition_hash, self.samples[shard]
            if (ready.partition_hash, ready.samples) == ours:
                return None
            return (
                f"its copy of the data differs: partition_hash {plain(ready.partition_hash, 64)} "
                f"with {ready.samples:,} samples, against the server's {ours[0]} with {ours[1]:,}"
            )
        if not 0 < ready.samples <= MOST_SAMPLES or sum(ready.class_counts) > MOST_SAMPLES:
            return f"a client may have from 1 to {MOST_SAMPLES:,} samples"
        if difference := clash(self._numbering, ready.numbering):
            return f"it numbers its classes otherwise: {plain(difference, 180)}. {RENUMBER[:-1]}"
        self._numbering |= ready.numbering
        self.samples[shard] = ready.samples
        told = list(ready.class_counts) if self._problem.classes else [ready.samples]
        for label, row in enumerate(self.counts.values()):
            row[shard] = told[label] if label < len(told) else 0
        return None

    def mention_coverage(
        self, ready: Sequence[int], connected: int, number: int, events: Events
    ) -> None:
        """Before round `number`, say so if shards are without a client, or no longer are."""
        shards, before, self.covered = len(self.samples), self.covered, len(ready)
        if len(ready) == before:
            return
        if len(ready) == shards:
            events.say("covered", "Every shard now has a client.", clients=shards)
            return
        share = sum(self.samples[shard] for shard in ready) / sum(self.samples)
        text = f"Training on {len(ready)} of {shards} shards, {share:.0%} of the data"
        if self._problem.told:
            text = f"Training with {len(ready)} of {shards} clients. Others may join."
        elif connected == shards:
            text += ", until the other clients have loaded theirs."
        elif number > 1:  # Another number of shards would be another run, from round 0.
            text += ". A client that is started now takes a free shard."
        else:
            text += (
                f". Start more clients, or set FEDLOOM_CLIENTS={connected} for a run that deals "
                "all the data to these."
            )
        events.say("coverage", text, ready=len(ready), clients=shards, share=share)
