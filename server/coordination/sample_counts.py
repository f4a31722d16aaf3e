"""The number of samples in each shard, known from the split or reported by the clients."""

from collections.abc import Iterable, Mapping, Sequence

from ...common.data.holdout import training_size, training_sizes
from ...common.data.item_stats import RENUMBER_ADVICE, numbering_conflict
from ...common.data.source import make_client_shards
from ...common.events import EventBus
from ...common.messages import Ready
from ...common.privacy.mechanisms import Privacy, hides_site_classes, privacy_of
from ...common.privacy.small_counts import WITHHELD_CLASS, shareable_counts
from ...common.settings import Experiment
from ...common.tasks.data import ServerData
from ...common.tasks.task import Task
from ...common.text import sanitize

MAX_SAMPLES = 10**9


def may_show_counts(privacy: Privacy, has_classes: bool) -> bool:
    """Return whether the privacy settings let a site report how many samples it has.

    With `has_classes`, the question is about its number of samples in each class.
    """
    return privacy.sends_metrics if has_classes else privacy.sends_size


class SampleCounts:
    """Each shard's number of samples, in all and by class.

    For a simulated site, `counts` holds no more than a real site would have sent.
    """

    def __init__(
        self,
        task: Task,
        data: ServerData,
        saved: Mapping[str, Sequence[int]],
        reported: Iterable[tuple[int, str, int]] = (),
    ) -> None:
        """Start from the sample counts that the server knows from its own split of the data.

        `saved` are the counts that clients with private data reported before a restart.
        `reported` has each such client's shard, name and number of training samples.
        """
        self.reported = {shard: (name, samples) for shard, name, samples in reported}
        self._data = data
        counts = saved if saved and data.clients_report_counts else data.counts
        self.counts = {name: list(row) for name, row in counts.items()}  # By class, then by shard.
        # The number of records to train on, which leaves out the holdout.
        if data.train is not None and data.partition:
            self.samples = training_sizes(data.train, data.partition, task.experiment)
        else:  # These are estimates, until each client has reported its own number.
            sizes = (sum(column) for column in zip(*self.counts.values(), strict=True))
            self.samples = [training_size(size, task.experiment) for size in sizes]
        self._privacy = privacy_of(task.experiment)
        self._counts_tokens = task.weighs_by_tokens and self._privacy.sends_sums
        self._tokens: dict[int, int] = {}  # By shard, if they weigh the updates.
        if self._counts_tokens and data.train is not None and data.partition:
            for shard in range(len(self.samples)):
                training, *_ = make_client_shards(
                    data.train, data.partition.rows(shard), task.experiment
                )
                self._tokens[shard] = training.num_tokens
        if data.site_names:
            self._withhold_as_sites_would(task.experiment)
        self.covered = len(self.samples)  # How many shards had a client at the last report.
        self._numbering = dict(task.numbering)

    def weight(self, shard: int) -> int:
        """Return how much a client's update counts in the weighted mean of a round.

        That is the shard's number of training tokens if it has tokens, or else its number of
        samples.
        """
        samples = self.samples[shard]
        return self._tokens.get(shard, samples) if samples else 0

    def samples_of(self, shard: int, name: str) -> int:
        """Return how many samples the client `name` trains on in a shard, or 0 if that is unknown.

        A site that takes over a shard brings other data, so the last site's number is not its own.
        """
        if not self._data.clients_report_counts:
            return self.samples[shard]
        reporter, samples = self.reported.get(shard, ("", 0))
        return samples if reporter == name else 0

    def register(self, shard: int, ready: Ready, name: str = "") -> str | None:
        """Record what a client reports about its data, or return the reason to turn it away."""
        data = self._data
        if not data.clients_report_counts:
            if (ready.partition_hash, ready.samples) == (
                data.partition_hash,
                self.samples[shard],
            ):
                return None
            return (
                "its copy of the data differs: partition_hash "
                f"{sanitize(ready.partition_hash, 64)} "
                f"with {ready.samples:,} samples, against the server's {data.partition_hash} "
                f"with {self.samples[shard]:,}"
            )
        if not 0 < ready.samples <= MAX_SAMPLES or sum(ready.class_counts) > MAX_SAMPLES:
            return f"a client may have from 1 to {MAX_SAMPLES:,} samples"
        if self._counts_tokens and not 0 < ready.tokens <= MAX_SAMPLES:
            return f"a client may have from 1 to {MAX_SAMPLES:,} tokens"
        if difference := numbering_conflict(self._numbering, ready.numbering):
            advice = RENUMBER_ADVICE.rstrip(".")
            return f"it numbers its classes otherwise: {sanitize(difference, 180)}. {advice}"
        self._numbering |= ready.numbering
        self.samples[shard] = ready.samples
        if self._privacy.sends_size:  # Otherwise the number is a placeholder.
            self.reported[shard] = name, ready.samples
        if self._counts_tokens:
            self._tokens[shard] = ready.tokens
        self._record(shard, ready.class_counts if data.classes else [ready.samples])
        return None

    def _record(self, shard: int, reported: Sequence[int]) -> None:
        """Store the number of samples in each class that the site of `shard` has reported.

        A site may keep these numbers private, and `reported` is then empty. All of its samples are
        then counted under the placeholder class WITHHELD_CLASS.
        """
        classes = (row for name, row in self.counts.items() if name != WITHHELD_CLASS)
        for label, row in enumerate(classes):
            row[shard] = reported[label] if label < len(reported) else 0
        is_withheld = self._privacy.sends_metrics and not reported
        if is_withheld or WITHHELD_CLASS in self.counts:
            row = self.counts.setdefault(WITHHELD_CLASS, [0] * len(self.samples))
            row[shard] = self.samples[shard] if is_withheld else 0

    def _withhold_as_sites_would(self, experiment: Experiment) -> None:
        """Hide those sample counts of simulated sites that real sites would keep private."""
        true_counts = list(zip(*self.counts.values(), strict=True))
        may_show = may_show_counts(self._privacy, has_classes=len(self.counts) > 1)
        for shard, counts in enumerate(true_counts):
            if not may_show:
                self._record(shard, [0])
            elif self._data.simulates_sites(experiment):
                is_hidden = hides_site_classes(experiment) and len(counts) > 1
                self._record(shard, [] if is_hidden else shareable_counts(counts))

    def report_coverage(
        self, ready: Sequence[int], connected: int, number: int, events: EventBus
    ) -> None:
        """Tell the user before round `number` if parts of the data have no client.

        The user is also told when every part has a client again.
        """
        if len(ready) == self.covered:
            return
        self.covered = len(ready)
        shards = len(self.samples)
        if len(ready) == shards:
            events.emit("covered", "Every shard now has a client.", clients=shards)
            return
        share = sum(self.samples[shard] for shard in ready) / sum(self.samples)
        text = f"Training on {len(ready)} of {shards} shards, {share:.0%} of the data"
        if self._data.clients_report_counts:
            text = f"Training with {len(ready)} of {shards} clients. Others may join."
        elif connected == shards:
            text += ", until the other clients have loaded theirs."
        elif number > 1:  # Changing the number of shards now would start another run.
            text += ". A client that is started now takes a free shard."
        else:
            text += (
                f". Start more clients, or set --clients {connected} for a new run that splits "
                "all the data among these."
            )
        events.emit("coverage", text, ready=len(ready), clients=shards, share=share)
