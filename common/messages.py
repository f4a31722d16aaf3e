"""The messages between a server and its clients, as plain dataclasses.

A simulation passes these objects as they are. For a network, `wire.py` converts each one to the
protobuf message of the same name, so a field's default here must be protobuf's: zero, empty or
None. This module does not import PyTorch, which a client loads only after it has connected.
"""

import hashlib
import hmac
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from .errors import FedloomError
from .settings import CUSTOM, IS_SENDABLE, Experiment

if TYPE_CHECKING:
    from torch import Tensor

MAX_CLAIMS = 256  # The number of earlier shards that a restarted client may claim.
# The groups of settings that a server sends to its clients.
SHARED_GROUPS = (
    *("data", "table", "model", "fit", "training"),
    *("strategy", "privacy", "compression", "attack"),
)
SHARED_SCHEDULE = ("seed", "metric")  # Clients get only these of the settings of the rounds.
# A site that repeats an exact fit on its own rows also needs these.
FIT_SCHEDULE = ("rounds", "patience")
NOT_A_MEMBER = (
    "The server's run has finished, and this site did not take part in it, so it gets no model. To "
    "train with this site, have the server start a new run, with another --out. A site that did "
    "take part needs the same data, code and --state-dir as then."
)
SAME_VERSION_ADVICE = "Install the same version of fedloom on both."
# In the model of a CompareRequest, the run's initial weights have this prefix.
INITIAL_PREFIX = ".initial."
# If a model was fitted on the holdouts too, the weights to score on them come with this prefix.
HOLDOUT_PREFIX = ".holdout."


# Joining and leaving


@dataclass(frozen=True)
class ShardClaim:
    """A restarted client's request to get back the share of the data that it had before."""

    run: str = ""  # The `run_tag` of the run.
    shard: int = 0


@dataclass(frozen=True)
class Welcome:
    """The server's first message to a client, with its share of the data and the run's settings."""

    run: str = ""  # The run's id, which stays the same across restarts.
    shard: int = 0
    name: str = ""  # The server's name for this client. A personal invite decides it.
    settings: str = "{}"  # JSON, from `encode_settings`.
    partition_hash: str = ""  # A fingerprint of the training data and its split.
    shares_data: bool = False  # Whether the server sends a client its shard on request.
    has_task: bool = False  # Whether the run has a task file, of which a client needs a copy.
    # The label of each class in a user's data set, as far as the server's data shows.
    numbering: dict[str, int] = field(default_factory=dict)
    is_over: bool = False  # Whether the run has finished, so that the shard need not be loaded.
    # The task's `TaskSpec`, as JSON. Until the sites have agreed on a table's schema, it has none,
    # and they are then welcomed a second time.
    task_spec: str = ""
    base_sha256: str = ""  # The checksum of a pretrained model's configuration and tokenizer.
    frozen_key: str = ""  # A name for the frozen tensors that is the same in every run.
    # Whether the shard stands for a site, although the server has its data. See `small_counts.py`.
    is_site: bool = False
    # With a final model: whether the server has taken a claim on a shard as proof of taking part.
    trusts_claim: bool = False
    # The planned and the completed rounds, by which a site checks its privacy budget in advance.
    rounds: int = 0
    rounds_done: int = 0
    # What the server will not ask for. A site's privacy statement leaves out those items.
    has_given_schema: bool = False
    has_test_set: bool = False
    skips_comparison: bool = False

    @cached_property
    def experiment(self) -> Experiment:
        """The run's settings, decoded from the JSON that the server has sent.

        The server sends only the settings that clients need, so the others have their defaults.
        """
        return decode_settings(self.settings)


@dataclass(frozen=True)
class Ready:
    """A client's message to the server that it has loaded its data and built its model."""

    # The number of training samples. With private data under central or local DP, it is 1.
    samples: int = 0
    partition_hash: str = ""
    tensors: dict[str, str] = field(default_factory=dict)  # The model's `UpdateLayout.signature`.
    frozen_sha256: str = ""  # The checksum of the frozen tensors that the client has.
    # With private data: a random name for that data, which survives a restart and differs by run.
    site: str = ""
    # The remaining fields describe private data, and are empty under DP or secure aggregation.
    class_counts: list[int] = field(default_factory=list)  # Also empty if one is from 1 to 4.
    numbering: dict[str, int] = field(default_factory=dict)  # The label of each class.
    data_hash: str = ""  # Salted with the run's id.
    tokens: int = 0  # For chats, unless under DP: the number of tokens in their answers.


@dataclass(frozen=True)
class Finished:
    """The server's last message to a client, when the run has finished."""

    run: str = ""
    result: str = ""  # A sentence with the final scores.
    never_counted: str = ""  # The last reason for refusing this client, if no update was accepted.
    epsilon: float | None = None  # Under DP, the most that any client has spent.
    is_refused: bool = False  # Whether the client gets no result, as it has not taken part.


# Training and scoring


@dataclass(frozen=True, eq=False)
class GlobalModel:
    """The tensors that the server sends with a request. A client must not modify them.

    Frozen tensors are included only for a client that lacks them, and tied tensors only once.
    """

    tensors: dict[str, "Tensor"]
    sha256: str  # The checksum that the client's model must have after loading the tensors.


@dataclass(frozen=True)
class TrainRequest:
    """A request to train the global model on the client's shard, and to upload the update."""

    round: int = 0
    lr: float = 0.0
    noise_multiplier: float = 0.0  # Under local or record DP. A client may use more.
    records: int = 0  # Under record DP, the number of records for which that noise is meant.
    # The server cannot check a masked update, so the client checks it against these limits.
    max_weight: float = 0.0
    max_change: float = 0.0


@dataclass(frozen=True)
class TrainResponse:
    """A client's answer to a TrainRequest. Its encoded weight update is sent after this message."""

    # The update's weight in the mean: the samples or tokens, or 1 under central or local DP.
    samples: int = 0
    # The loss and the metrics are left out under DP and secure aggregation.
    loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    is_stateless: bool = False  # Whether the client has no state to keep for its next round.
    lost_state: bool = False  # Whether it trained without the state that the request named.


@dataclass(frozen=True)
class EvaluateRequest:
    """A request to score the global model on the client's holdout."""

    round: int = 0
    all_rows: bool = False  # Whether to score on all rows, for a model that never saw the site.


@dataclass(frozen=True)
class EvaluateResponse:
    """The scores of the global model on one client's holdout."""

    samples: int = 0
    scores: dict[str, float] = field(default_factory=dict)  # "loss", and the task's metrics.
    undefined: list[str] = field(default_factory=list)  # Metrics with no finite value here.
    # For a table: counts and sums that add up to the scores on all holdouts together.
    tally: list[float] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)  # Metrics that would cover too few rows.
    tokens: int = 0  # For chats: the number of tokens in their answers, which weighs the scores.


@dataclass(frozen=True)
class CompareRequest:
    """A request to compare the global model with one that the client trains on its data alone.

    The client trains its own model for `round` rounds, and scores both.
    """

    round: int = 0
    lr_decay: float = 0.0
    lr_decay_every: int = 0
    lr_horizon: int = 0  # Unless it is 0, the learning rate follows a cosine of this many rounds.


@dataclass(frozen=True)
class ScoreInterval:
    """A score with its 95% confidence interval. An undefined value is NaN."""

    value: float = 0.0
    low: float = 0.0
    high: float = 0.0


@dataclass(frozen=True)
class Comparison:
    """One site's scores with the global model and with a model trained on its data alone.

    Under DP and secure aggregation, the site sends an empty one.
    """

    samples: int = 0
    holdout_samples: int = 0
    together: dict[str, ScoreInterval] = field(default_factory=dict)
    alone: dict[str, ScoreInterval] = field(default_factory=dict)
    judged_by: str = ""  # The metric that decides which model is better, if there is one.
    gain: ScoreInterval = ScoreInterval()  # How much better `together` is at that metric.
    withheld: list[str] = field(default_factory=list)  # Metrics that would cover too few rows.


# A table's schema, and other sums


@dataclass(frozen=True)
class OutlineRequest:
    """A request for the names and kinds of the columns in the client's table.

    The server repeats it with more fields set, to find the categories that sites have in common.
    """

    salt: bytes = b""  # For the hashes of categories. It is random, and the same for all sites.
    hashed_columns: list[str] = field(default_factory=list)  # Those whose hashes are wanted.
    shared_hashes: list[str] = field(default_factory=list)  # Those that another site has sent too.


@dataclass
class ColumnOutline:
    """The name and kind of one column in a site's table, and what it reveals of its categories."""

    name: str = ""
    kind: str = ""  # One of those that `tables/site_summary.py` lists, such as number or category.
    categories: list[str] = field(default_factory=list)  # The names that may leave the site.
    hashes: list[str] = field(default_factory=list)  # Of the categories with five rows or more.
    withholds_names: bool = False  # Whether it has other categories with five rows or more.
    has_rare_categories: bool = False  # Whether it has any that are too rare to be listed.
    predicts_target: bool = False  # Whether it alone predicts the target almost perfectly.


@dataclass(frozen=True)
class Outline:
    """The names and types of the columns in one site's table, inferred from its training rows."""

    columns: list[ColumnOutline] = field(default_factory=list)
    rows: int = 0  # The number of those rows.


@dataclass(frozen=True)
class ColumnSumsRequest:
    """A request for the count, the sum and the sum of squares of some numeric columns."""

    columns: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StatisticRequest:
    """A request to compute a vector of counts or sums, a `Statistic`, on the client's data."""

    name: str = ""  # The statistic's module in common/statistics and its class, with a dot.
    arguments: str = "{}"  # Its fields, as JSON. Arrays go in the request's `model`.


@dataclass(frozen=True)
class VectorResponse:
    """A client's answer to a request for counts or sums, which follow it as int64 values."""


# Secure aggregation. Every dict is by shard.


@dataclass(frozen=True)
class KeyRequest:
    """A request for fresh public keys, which is the first stage of secure aggregation."""

    round: int = 0


@dataclass(frozen=True)
class PublicKeys:
    """A client's two X25519 public keys for one sum under secure aggregation."""

    mask: bytes = b""  # For agreeing on pairwise masks.
    seal: bytes = b""  # For encrypting secret shares.


@dataclass(frozen=True)
class ShareRequest:
    """A secure aggregation request to send the other clients shares of this client's secrets.

    With enough shares, the server can remove the client's random masks from the sum.
    """

    round: int = 0
    keys: dict[int, PublicKeys] = field(default_factory=dict)


@dataclass(frozen=True)
class SealedShares:
    """A client's secret shares for secure aggregation, each encrypted for its recipient.

    The cipher is AES-GCM.
    """

    sealed: dict[int, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Masking:
    """The part of a request that tells a client to use secure aggregation, and with which peers."""

    round: int = 0
    sealed: dict[int, bytes] = field(default_factory=dict)  # Each peer's shares for this client.


@dataclass(frozen=True)
class UnmaskRequest:
    """A secure aggregation request for the secret shares that are needed to decode the sum."""

    round: int = 0
    survivors: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class RevealedShares:
    """The secret shares that a client reveals so that the server can finish secure aggregation.

    There is one for each peer. For a peer that has uploaded, it is a share of the seed of that
    peer's own random mask. For a peer that has dropped out, it is a share of the key of its
    pairwise masks.
    """

    shares: dict[int, bytes] = field(default_factory=dict)


# Requests and replies


@dataclass(frozen=True)
class Failure:
    """The answer of a client that could not do what was requested."""

    reason: str = ""
    fault: str = ""  # "exploded" (not finite), "oversized" or "raised", if it is one of these.


Work = (
    TrainRequest
    | EvaluateRequest
    | CompareRequest
    | OutlineRequest
    | ColumnSumsRequest
    | StatisticRequest
    | KeyRequest
    | ShareRequest
    | UnmaskRequest
)
Result = (
    Failure
    | TrainResponse
    | EvaluateResponse
    | Comparison
    | Outline
    | VectorResponse
    | PublicKeys
    | SealedShares
    | RevealedShares
)


@dataclass(frozen=True)
class Request:
    """One request from the server to one client."""

    work: Work | None = None
    exchange: str = ""  # An id that is never used twice, across retries and restarts.
    model: GlobalModel | None = None
    # The last exchange in which this shard's update was accepted, and its round. The client
    # discards any state that it has made since. It is empty if the client keeps no state.
    last_counted: str = ""
    last_counted_round: int | None = None
    masking: Masking | None = None

    @property
    def round(self) -> int:
        """The round that this request belongs to, or 0 if it belongs to none."""
        return getattr(self.work, "round", 0)


@dataclass(frozen=True)
class Reply:
    """One client's reply to a request."""

    result: Result | None = None
    exchange: str = ""
    size: int = 0  # The number of bytes in the upload that follows, if there is one.


# Status


@dataclass(frozen=True)
class ClientStatus:
    """One client, as `fedloom status` shows it."""

    name: str = ""
    pid: int = 0
    shard: int | None = None  # None while the client waits for a free shard.
    # One of standby, loading, idle, training, evaluating, queued, uploading, checking and absent.
    state: str = ""
    samples: int = 0  # How many it trains on, or 0 if that is withheld or not yet known.
    done: float = 0.0  # The share of its current step that is done.
    vouched: bool = False  # Whether its name comes from a personal invite.


@dataclass(frozen=True)
class Departure:
    """A client that has left the run and has not joined again, with the cause."""

    client: str = ""
    shard: int = 0
    round: int = 0  # The last round that was complete when it left.
    reason: str = ""  # The `LeaveReason` that the client gave. A killed client gives none.
    cause: str = ""  # That reason in words, or else what the server has observed.

    def describe(self) -> str:
        """Return a sentence such as "north left after round 3: its user stopped it."."""
        when = f"after round {self.round:,}" if self.round else "before round 1 was complete"
        return f"{self.client} left {when}: {self.cause.rstrip('.')}."


@dataclass(frozen=True)
class Snapshot:
    """The progress of a running server and its clients, as `fedloom status` shows it."""

    run: str = ""
    round: int = 0  # The number of completed rounds.
    rounds: int = 0  # 0 for a regression, which takes as many iterations as it needs.
    shards: int = 0
    waiting_for: str = ""
    clients: list[ClientStatus] = field(default_factory=list)
    test_accuracy: float | None = None
    seconds_left: float | None = None
    finished: bool = False
    epsilon: float | None = None
    withheld: bool = False  # Whether the clients and the time left are hidden, under central DP.
    # Whether the caller is not the operator, and so gets only the other clients' shards and states.
    anonymous: bool = False
    # The latest clients that have left, while a shard has no client. Only the operator gets them.
    departures: list[Departure] = field(default_factory=list)
    # For each shard that has no client now, the last one that it had.
    absent: list[ClientStatus] = field(default_factory=list)
    accuracy_source: str = ""  # What `test_accuracy` is on: "test", "holdout" or "validation".


def encode_settings(experiment: Experiment) -> str:
    """Return the settings that the server sends to its clients, as JSON.

    A setting that names a file or code on the server is sent as the word "own" instead.
    """
    names = {*SHARED_SCHEDULE, *(FIT_SCHEDULE if experiment.fit.is_exact else ())}
    values = experiment.schedule.model_dump(include=names, exclude_none=True)
    for group in SHARED_GROUPS:
        values |= getattr(experiment, group).model_dump(exclude_none=True)
    for name, is_shareable in IS_SENDABLE.items():
        if name in values and not is_shareable(values[name]):
            values[name] = CUSTOM
    # A local folder's name can look like that of a model on the Hub.
    if "pretrained" in values and Path(values["pretrained"]).exists():
        values["pretrained"] = CUSTOM
    return json.dumps(values)


def decode_settings(text: str) -> Experiment:
    """Parse the settings from a server, refusing any that could make a client open a file."""
    defaults = Experiment()
    allowed = {*SHARED_SCHEDULE, *FIT_SCHEDULE}
    for group in SHARED_GROUPS:
        allowed |= type(getattr(defaults, group)).model_fields.keys()
    try:
        values = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise FedloomError(f"The server's settings are not valid. {SAME_VERSION_ADVICE}") from error

    unknown = [name for name in values if name not in allowed]
    for name, is_shareable in IS_SENDABLE.items():
        if name in values and not (isinstance(values[name], str) and is_shareable(values[name])):
            unknown.append(f"{name} = {values[name]!r}")
    if not unknown:
        try:
            return Experiment.from_values(values)
        except ValidationError as error:
            unknown = [f"{problem['loc'][0]} = {problem['input']!r}" for problem in error.errors()]
    raise FedloomError(
        f"The server's experiment uses {unknown[0]}, which this client does not accept. "
        f"{SAME_VERSION_ADVICE}"
    )


def ticket_proof(ticket: bytes, certificate: bytes) -> bytes:
    """Return an HMAC that proves that a client has joined a run before, without showing its secret.

    `ticket` is the secret that the run's server gave the client. `certificate` is the fingerprint
    of the server's TLS certificate, or empty without TLS. A client sends its proofs to any server
    that it joins, and the fingerprint keeps that server from reusing them with another one.
    """
    return hmac.digest(ticket, certificate, "sha256")


def run_tag(run: str) -> str:
    """Hash a run's id to 16 hex digits, which are safe in a file name whatever the server sent."""
    return hashlib.sha256(run.encode()).hexdigest()[:16]
