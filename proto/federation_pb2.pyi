from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ClientMessage(_message.Message):
    __slots__ = ("hello", "progress", "ready", "reply", "chunk", "shard_request", "leave")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    SHARD_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    progress: Progress
    ready: Ready
    reply: Reply
    chunk: Chunk
    shard_request: ShardRequest
    leave: Leave
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., shard_request: _Optional[_Union[ShardRequest, _Mapping]] = ..., leave: _Optional[_Union[Leave, _Mapping]] = ...) -> None: ...

class ServerMessage(_message.Message):
    __slots__ = ("welcome", "notice", "request", "chunk", "proceed", "cancel", "finished", "goodbye", "shard_data", "final_model", "ticket")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    PROCEED_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    SHARD_DATA_FIELD_NUMBER: _ClassVar[int]
    FINAL_MODEL_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    notice: Notice
    request: Request
    chunk: Chunk
    proceed: Proceed
    cancel: Cancel
    finished: Finished
    goodbye: Goodbye
    shard_data: ShardData
    final_model: FinalModel
    ticket: Ticket
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., notice: _Optional[_Union[Notice, _Mapping]] = ..., request: _Optional[_Union[Request, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., proceed: _Optional[_Union[Proceed, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., finished: _Optional[_Union[Finished, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., shard_data: _Optional[_Union[ShardData, _Mapping]] = ..., final_model: _Optional[_Union[FinalModel, _Mapping]] = ..., ticket: _Optional[_Union[Ticket, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version", "version", "lease", "shard", "name", "pid", "claims", "wants_model", "has_model_of", "untimed", "proofs")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    WANTS_MODEL_FIELD_NUMBER: _ClassVar[int]
    HAS_MODEL_OF_FIELD_NUMBER: _ClassVar[int]
    UNTIMED_FIELD_NUMBER: _ClassVar[int]
    PROOFS_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    version: str
    lease: bytes
    shard: int
    name: str
    pid: int
    claims: _containers.RepeatedCompositeFieldContainer[ShardClaim]
    wants_model: bool
    has_model_of: str
    untimed: bool
    proofs: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, protocol_version: _Optional[int] = ..., version: _Optional[str] = ..., lease: _Optional[bytes] = ..., shard: _Optional[int] = ..., name: _Optional[str] = ..., pid: _Optional[int] = ..., claims: _Optional[_Iterable[_Union[ShardClaim, _Mapping]]] = ..., wants_model: bool = ..., has_model_of: _Optional[str] = ..., untimed: bool = ..., proofs: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ShardClaim(_message.Message):
    __slots__ = ("run", "shard")
    RUN_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    run: str
    shard: int
    def __init__(self, run: _Optional[str] = ..., shard: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("run", "shard", "name", "settings", "partition_hash", "shares_data", "task_spec", "has_task", "numbering", "is_over", "base_sha256", "frozen_key", "trusts_claim", "is_site", "rounds", "rounds_done", "has_given_schema", "has_test_set", "skips_comparison")
    class NumberingEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RUN_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    PARTITION_HASH_FIELD_NUMBER: _ClassVar[int]
    SHARES_DATA_FIELD_NUMBER: _ClassVar[int]
    TASK_SPEC_FIELD_NUMBER: _ClassVar[int]
    HAS_TASK_FIELD_NUMBER: _ClassVar[int]
    NUMBERING_FIELD_NUMBER: _ClassVar[int]
    IS_OVER_FIELD_NUMBER: _ClassVar[int]
    BASE_SHA256_FIELD_NUMBER: _ClassVar[int]
    FROZEN_KEY_FIELD_NUMBER: _ClassVar[int]
    TRUSTS_CLAIM_FIELD_NUMBER: _ClassVar[int]
    IS_SITE_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_DONE_FIELD_NUMBER: _ClassVar[int]
    HAS_GIVEN_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    HAS_TEST_SET_FIELD_NUMBER: _ClassVar[int]
    SKIPS_COMPARISON_FIELD_NUMBER: _ClassVar[int]
    run: str
    shard: int
    name: str
    settings: str
    partition_hash: str
    shares_data: bool
    task_spec: str
    has_task: bool
    numbering: _containers.ScalarMap[str, int]
    is_over: bool
    base_sha256: str
    frozen_key: str
    trusts_claim: bool
    is_site: bool
    rounds: int
    rounds_done: int
    has_given_schema: bool
    has_test_set: bool
    skips_comparison: bool
    def __init__(self, run: _Optional[str] = ..., shard: _Optional[int] = ..., name: _Optional[str] = ..., settings: _Optional[str] = ..., partition_hash: _Optional[str] = ..., shares_data: bool = ..., task_spec: _Optional[str] = ..., has_task: bool = ..., numbering: _Optional[_Mapping[str, int]] = ..., is_over: bool = ..., base_sha256: _Optional[str] = ..., frozen_key: _Optional[str] = ..., trusts_claim: bool = ..., is_site: bool = ..., rounds: _Optional[int] = ..., rounds_done: _Optional[int] = ..., has_given_schema: bool = ..., has_test_set: bool = ..., skips_comparison: bool = ...) -> None: ...

class ShardRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ShardData(_message.Message):
    __slots__ = ("size",)
    SIZE_FIELD_NUMBER: _ClassVar[int]
    size: int
    def __init__(self, size: _Optional[int] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("samples", "partition_hash", "tensors", "class_counts", "frozen_sha256", "site", "numbering", "data_hash", "tokens")
    class TensorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class NumberingEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    PARTITION_HASH_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    CLASS_COUNTS_FIELD_NUMBER: _ClassVar[int]
    FROZEN_SHA256_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    NUMBERING_FIELD_NUMBER: _ClassVar[int]
    DATA_HASH_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    samples: int
    partition_hash: str
    tensors: _containers.ScalarMap[str, str]
    class_counts: _containers.RepeatedScalarFieldContainer[int]
    frozen_sha256: str
    site: str
    numbering: _containers.ScalarMap[str, int]
    data_hash: str
    tokens: int
    def __init__(self, samples: _Optional[int] = ..., partition_hash: _Optional[str] = ..., tensors: _Optional[_Mapping[str, str]] = ..., class_counts: _Optional[_Iterable[int]] = ..., frozen_sha256: _Optional[str] = ..., site: _Optional[str] = ..., numbering: _Optional[_Mapping[str, int]] = ..., data_hash: _Optional[str] = ..., tokens: _Optional[int] = ...) -> None: ...

class Ticket(_message.Message):
    __slots__ = ("secret",)
    SECRET_FIELD_NUMBER: _ClassVar[int]
    secret: bytes
    def __init__(self, secret: _Optional[bytes] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("done",)
    DONE_FIELD_NUMBER: _ClassVar[int]
    done: float
    def __init__(self, done: _Optional[float] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("text", "run")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    text: str
    run: str
    def __init__(self, text: _Optional[str] = ..., run: _Optional[str] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("exchange", "size", "model_sha256", "last_counted", "last_counted_round", "masking", "train", "evaluate", "compare", "outline", "sums", "statistic", "keys", "shares", "unmask")
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MODEL_SHA256_FIELD_NUMBER: _ClassVar[int]
    LAST_COUNTED_FIELD_NUMBER: _ClassVar[int]
    LAST_COUNTED_ROUND_FIELD_NUMBER: _ClassVar[int]
    MASKING_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    COMPARE_FIELD_NUMBER: _ClassVar[int]
    OUTLINE_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    STATISTIC_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    UNMASK_FIELD_NUMBER: _ClassVar[int]
    exchange: str
    size: int
    model_sha256: str
    last_counted: str
    last_counted_round: int
    masking: Masking
    train: TrainRequest
    evaluate: EvaluateRequest
    compare: CompareRequest
    outline: OutlineRequest
    sums: ColumnSumsRequest
    statistic: StatisticRequest
    keys: KeyRequest
    shares: ShareRequest
    unmask: UnmaskRequest
    def __init__(self, exchange: _Optional[str] = ..., size: _Optional[int] = ..., model_sha256: _Optional[str] = ..., last_counted: _Optional[str] = ..., last_counted_round: _Optional[int] = ..., masking: _Optional[_Union[Masking, _Mapping]] = ..., train: _Optional[_Union[TrainRequest, _Mapping]] = ..., evaluate: _Optional[_Union[EvaluateRequest, _Mapping]] = ..., compare: _Optional[_Union[CompareRequest, _Mapping]] = ..., outline: _Optional[_Union[OutlineRequest, _Mapping]] = ..., sums: _Optional[_Union[ColumnSumsRequest, _Mapping]] = ..., statistic: _Optional[_Union[StatisticRequest, _Mapping]] = ..., keys: _Optional[_Union[KeyRequest, _Mapping]] = ..., shares: _Optional[_Union[ShareRequest, _Mapping]] = ..., unmask: _Optional[_Union[UnmaskRequest, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("exchange", "size", "failure", "train", "evaluate", "comparison", "outline", "vector", "keys", "shares", "revealed")
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    OUTLINE_FIELD_NUMBER: _ClassVar[int]
    VECTOR_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    REVEALED_FIELD_NUMBER: _ClassVar[int]
    exchange: str
    size: int
    failure: Failure
    train: TrainResponse
    evaluate: EvaluateResponse
    comparison: Comparison
    outline: Outline
    vector: VectorResponse
    keys: PublicKeys
    shares: SealedShares
    revealed: RevealedShares
    def __init__(self, exchange: _Optional[str] = ..., size: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., train: _Optional[_Union[TrainResponse, _Mapping]] = ..., evaluate: _Optional[_Union[EvaluateResponse, _Mapping]] = ..., comparison: _Optional[_Union[Comparison, _Mapping]] = ..., outline: _Optional[_Union[Outline, _Mapping]] = ..., vector: _Optional[_Union[VectorResponse, _Mapping]] = ..., keys: _Optional[_Union[PublicKeys, _Mapping]] = ..., shares: _Optional[_Union[SealedShares, _Mapping]] = ..., revealed: _Optional[_Union[RevealedShares, _Mapping]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("reason", "fault")
    REASON_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    reason: str
    fault: str
    def __init__(self, reason: _Optional[str] = ..., fault: _Optional[str] = ...) -> None: ...

class Proceed(_message.Message):
    __slots__ = ("exchange",)
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    exchange: str
    def __init__(self, exchange: _Optional[str] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("exchange", "reason")
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    exchange: str
    reason: str
    def __init__(self, exchange: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class TrainRequest(_message.Message):
    __slots__ = ("round", "lr", "noise_multiplier", "records", "max_weight", "max_change")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    MAX_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    MAX_CHANGE_FIELD_NUMBER: _ClassVar[int]
    round: int
    lr: float
    noise_multiplier: float
    records: int
    max_weight: float
    max_change: float
    def __init__(self, round: _Optional[int] = ..., lr: _Optional[float] = ..., noise_multiplier: _Optional[float] = ..., records: _Optional[int] = ..., max_weight: _Optional[float] = ..., max_change: _Optional[float] = ...) -> None: ...

class TrainResponse(_message.Message):
    __slots__ = ("samples", "loss", "metrics", "is_stateless", "lost_state")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    IS_STATELESS_FIELD_NUMBER: _ClassVar[int]
    LOST_STATE_FIELD_NUMBER: _ClassVar[int]
    samples: int
    loss: float
    metrics: _containers.ScalarMap[str, float]
    is_stateless: bool
    lost_state: bool
    def __init__(self, samples: _Optional[int] = ..., loss: _Optional[float] = ..., metrics: _Optional[_Mapping[str, float]] = ..., is_stateless: bool = ..., lost_state: bool = ...) -> None: ...

class EvaluateRequest(_message.Message):
    __slots__ = ("round", "all_rows")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ALL_ROWS_FIELD_NUMBER: _ClassVar[int]
    round: int
    all_rows: bool
    def __init__(self, round: _Optional[int] = ..., all_rows: bool = ...) -> None: ...

class EvaluateResponse(_message.Message):
    __slots__ = ("samples", "scores", "undefined", "tally", "withheld", "tokens")
    class ScoresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    UNDEFINED_FIELD_NUMBER: _ClassVar[int]
    TALLY_FIELD_NUMBER: _ClassVar[int]
    WITHHELD_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    samples: int
    scores: _containers.ScalarMap[str, float]
    undefined: _containers.RepeatedScalarFieldContainer[str]
    tally: _containers.RepeatedScalarFieldContainer[float]
    withheld: _containers.RepeatedScalarFieldContainer[str]
    tokens: int
    def __init__(self, samples: _Optional[int] = ..., scores: _Optional[_Mapping[str, float]] = ..., undefined: _Optional[_Iterable[str]] = ..., tally: _Optional[_Iterable[float]] = ..., withheld: _Optional[_Iterable[str]] = ..., tokens: _Optional[int] = ...) -> None: ...

class CompareRequest(_message.Message):
    __slots__ = ("round", "lr_decay", "lr_decay_every", "lr_horizon")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    LR_DECAY_FIELD_NUMBER: _ClassVar[int]
    LR_DECAY_EVERY_FIELD_NUMBER: _ClassVar[int]
    LR_HORIZON_FIELD_NUMBER: _ClassVar[int]
    round: int
    lr_decay: float
    lr_decay_every: int
    lr_horizon: int
    def __init__(self, round: _Optional[int] = ..., lr_decay: _Optional[float] = ..., lr_decay_every: _Optional[int] = ..., lr_horizon: _Optional[int] = ...) -> None: ...

class ScoreInterval(_message.Message):
    __slots__ = ("value", "low", "high")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    value: float
    low: float
    high: float
    def __init__(self, value: _Optional[float] = ..., low: _Optional[float] = ..., high: _Optional[float] = ...) -> None: ...

class Comparison(_message.Message):
    __slots__ = ("samples", "holdout_samples", "together", "alone", "judged_by", "gain", "withheld")
    class TogetherEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: ScoreInterval
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ScoreInterval, _Mapping]] = ...) -> None: ...
    class AloneEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: ScoreInterval
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ScoreInterval, _Mapping]] = ...) -> None: ...
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    TOGETHER_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    JUDGED_BY_FIELD_NUMBER: _ClassVar[int]
    GAIN_FIELD_NUMBER: _ClassVar[int]
    WITHHELD_FIELD_NUMBER: _ClassVar[int]
    samples: int
    holdout_samples: int
    together: _containers.MessageMap[str, ScoreInterval]
    alone: _containers.MessageMap[str, ScoreInterval]
    judged_by: str
    gain: ScoreInterval
    withheld: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, samples: _Optional[int] = ..., holdout_samples: _Optional[int] = ..., together: _Optional[_Mapping[str, ScoreInterval]] = ..., alone: _Optional[_Mapping[str, ScoreInterval]] = ..., judged_by: _Optional[str] = ..., gain: _Optional[_Union[ScoreInterval, _Mapping]] = ..., withheld: _Optional[_Iterable[str]] = ...) -> None: ...

class OutlineRequest(_message.Message):
    __slots__ = ("salt", "hashed_columns", "shared_hashes")
    SALT_FIELD_NUMBER: _ClassVar[int]
    HASHED_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    SHARED_HASHES_FIELD_NUMBER: _ClassVar[int]
    salt: bytes
    hashed_columns: _containers.RepeatedScalarFieldContainer[str]
    shared_hashes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, salt: _Optional[bytes] = ..., hashed_columns: _Optional[_Iterable[str]] = ..., shared_hashes: _Optional[_Iterable[str]] = ...) -> None: ...

class ColumnOutline(_message.Message):
    __slots__ = ("name", "kind", "categories", "hashes", "withholds_names", "has_rare_categories", "predicts_target")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    CATEGORIES_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    WITHHOLDS_NAMES_FIELD_NUMBER: _ClassVar[int]
    HAS_RARE_CATEGORIES_FIELD_NUMBER: _ClassVar[int]
    PREDICTS_TARGET_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    categories: _containers.RepeatedScalarFieldContainer[str]
    hashes: _containers.RepeatedScalarFieldContainer[str]
    withholds_names: bool
    has_rare_categories: bool
    predicts_target: bool
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., categories: _Optional[_Iterable[str]] = ..., hashes: _Optional[_Iterable[str]] = ..., withholds_names: bool = ..., has_rare_categories: bool = ..., predicts_target: bool = ...) -> None: ...

class Outline(_message.Message):
    __slots__ = ("columns", "rows")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[ColumnOutline]
    rows: int
    def __init__(self, columns: _Optional[_Iterable[_Union[ColumnOutline, _Mapping]]] = ..., rows: _Optional[int] = ...) -> None: ...

class ColumnSumsRequest(_message.Message):
    __slots__ = ("columns",)
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, columns: _Optional[_Iterable[str]] = ...) -> None: ...

class StatisticRequest(_message.Message):
    __slots__ = ("name", "arguments")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    arguments: str
    def __init__(self, name: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...

class VectorResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class KeyRequest(_message.Message):
    __slots__ = ("round",)
    ROUND_FIELD_NUMBER: _ClassVar[int]
    round: int
    def __init__(self, round: _Optional[int] = ...) -> None: ...

class PublicKeys(_message.Message):
    __slots__ = ("mask", "seal")
    MASK_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    mask: bytes
    seal: bytes
    def __init__(self, mask: _Optional[bytes] = ..., seal: _Optional[bytes] = ...) -> None: ...

class ShareRequest(_message.Message):
    __slots__ = ("round", "keys")
    class KeysEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: PublicKeys
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[PublicKeys, _Mapping]] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    round: int
    keys: _containers.MessageMap[int, PublicKeys]
    def __init__(self, round: _Optional[int] = ..., keys: _Optional[_Mapping[int, PublicKeys]] = ...) -> None: ...

class SealedShares(_message.Message):
    __slots__ = ("sealed",)
    class SealedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    SEALED_FIELD_NUMBER: _ClassVar[int]
    sealed: _containers.ScalarMap[int, bytes]
    def __init__(self, sealed: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class Masking(_message.Message):
    __slots__ = ("round", "sealed")
    class SealedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SEALED_FIELD_NUMBER: _ClassVar[int]
    round: int
    sealed: _containers.ScalarMap[int, bytes]
    def __init__(self, round: _Optional[int] = ..., sealed: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class UnmaskRequest(_message.Message):
    __slots__ = ("round", "survivors")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SURVIVORS_FIELD_NUMBER: _ClassVar[int]
    round: int
    survivors: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, round: _Optional[int] = ..., survivors: _Optional[_Iterable[int]] = ...) -> None: ...

class RevealedShares(_message.Message):
    __slots__ = ("shares",)
    class SharesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    SHARES_FIELD_NUMBER: _ClassVar[int]
    shares: _containers.ScalarMap[int, bytes]
    def __init__(self, shares: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class Leave(_message.Message):
    __slots__ = ("reason",)
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OTHER: _ClassVar[Leave.Reason]
        WITHHELD: _ClassVar[Leave.Reason]
        STOPPED: _ClassVar[Leave.Reason]
        OTHER_RUN: _ClassVar[Leave.Reason]
        UNMET_TERMS: _ClassVar[Leave.Reason]
        BUDGET_SPENT: _ClassVar[Leave.Reason]
        WRONG_FILES: _ClassVar[Leave.Reason]
        MISSING_FILE: _ClassVar[Leave.Reason]
        MISSING_PACKAGE: _ClassVar[Leave.Reason]
        MISSING_COLUMN: _ClassVar[Leave.Reason]
        UNUSABLE_DATA: _ClassVar[Leave.Reason]
        TOO_FEW_ROWS: _ClassVar[Leave.Reason]
        OTHER_CLASSES: _ClassVar[Leave.Reason]
        DATA_CHANGED: _ClassVar[Leave.Reason]
        CODE_CHANGED: _ClassVar[Leave.Reason]
        CODE_FAILED: _ClassVar[Leave.Reason]
        OUT_OF_MEMORY: _ClassVar[Leave.Reason]
        PREFLIGHT: _ClassVar[Leave.Reason]
        BAD_ROW: _ClassVar[Leave.Reason]
        NAN_IN_DATA: _ClassVar[Leave.Reason]
    OTHER: Leave.Reason
    WITHHELD: Leave.Reason
    STOPPED: Leave.Reason
    OTHER_RUN: Leave.Reason
    UNMET_TERMS: Leave.Reason
    BUDGET_SPENT: Leave.Reason
    WRONG_FILES: Leave.Reason
    MISSING_FILE: Leave.Reason
    MISSING_PACKAGE: Leave.Reason
    MISSING_COLUMN: Leave.Reason
    UNUSABLE_DATA: Leave.Reason
    TOO_FEW_ROWS: Leave.Reason
    OTHER_CLASSES: Leave.Reason
    DATA_CHANGED: Leave.Reason
    CODE_CHANGED: Leave.Reason
    CODE_FAILED: Leave.Reason
    OUT_OF_MEMORY: Leave.Reason
    PREFLIGHT: Leave.Reason
    BAD_ROW: Leave.Reason
    NAN_IN_DATA: Leave.Reason
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: Leave.Reason
    def __init__(self, reason: _Optional[_Union[Leave.Reason, str]] = ...) -> None: ...

class FinalModel(_message.Message):
    __slots__ = ("round", "size", "model_sha256", "welcome", "base_size", "last_counted")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MODEL_SHA256_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    BASE_SIZE_FIELD_NUMBER: _ClassVar[int]
    LAST_COUNTED_FIELD_NUMBER: _ClassVar[int]
    round: int
    size: int
    model_sha256: str
    welcome: Welcome
    base_size: int
    last_counted: str
    def __init__(self, round: _Optional[int] = ..., size: _Optional[int] = ..., model_sha256: _Optional[str] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., base_size: _Optional[int] = ..., last_counted: _Optional[str] = ...) -> None: ...

class Finished(_message.Message):
    __slots__ = ("run", "result", "never_counted", "epsilon", "is_refused")
    RUN_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    NEVER_COUNTED_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    IS_REFUSED_FIELD_NUMBER: _ClassVar[int]
    run: str
    result: str
    never_counted: str
    epsilon: float
    is_refused: bool
    def __init__(self, run: _Optional[str] = ..., result: _Optional[str] = ..., never_counted: _Optional[str] = ..., epsilon: _Optional[float] = ..., is_refused: bool = ...) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ("cause", "reason", "protocol_version", "version")
    class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        TEMPORARY: _ClassVar[Goodbye.Cause]
        PROTOCOL: _ClassVar[Goodbye.Cause]
        DATA: _ClassVar[Goodbye.Cause]
        MODEL: _ClassVar[Goodbye.Cause]
        BUG: _ClassVar[Goodbye.Cause]
        INVITE: _ClassVar[Goodbye.Cause]
    TEMPORARY: Goodbye.Cause
    PROTOCOL: Goodbye.Cause
    DATA: Goodbye.Cause
    MODEL: Goodbye.Cause
    BUG: Goodbye.Cause
    INVITE: Goodbye.Cause
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    cause: Goodbye.Cause
    reason: str
    protocol_version: int
    version: str
    def __init__(self, cause: _Optional[_Union[Goodbye.Cause, str]] = ..., reason: _Optional[str] = ..., protocol_version: _Optional[int] = ..., version: _Optional[str] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ClientStatus(_message.Message):
    __slots__ = ("name", "pid", "shard", "state", "samples", "done", "vouched")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    VOUCHED_FIELD_NUMBER: _ClassVar[int]
    name: str
    pid: int
    shard: int
    state: str
    samples: int
    done: float
    vouched: bool
    def __init__(self, name: _Optional[str] = ..., pid: _Optional[int] = ..., shard: _Optional[int] = ..., state: _Optional[str] = ..., samples: _Optional[int] = ..., done: _Optional[float] = ..., vouched: bool = ...) -> None: ...

class Departure(_message.Message):
    __slots__ = ("client", "shard", "round", "reason", "cause")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    client: str
    shard: int
    round: int
    reason: str
    cause: str
    def __init__(self, client: _Optional[str] = ..., shard: _Optional[int] = ..., round: _Optional[int] = ..., reason: _Optional[str] = ..., cause: _Optional[str] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("run", "round", "rounds", "shards", "waiting_for", "clients", "test_accuracy", "seconds_left", "finished", "epsilon", "withheld", "anonymous", "departures", "absent", "accuracy_source")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    TEST_ACCURACY_FIELD_NUMBER: _ClassVar[int]
    SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    WITHHELD_FIELD_NUMBER: _ClassVar[int]
    ANONYMOUS_FIELD_NUMBER: _ClassVar[int]
    DEPARTURES_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    run: str
    round: int
    rounds: int
    shards: int
    waiting_for: str
    clients: _containers.RepeatedCompositeFieldContainer[ClientStatus]
    test_accuracy: float
    seconds_left: float
    finished: bool
    epsilon: float
    withheld: bool
    anonymous: bool
    departures: _containers.RepeatedCompositeFieldContainer[Departure]
    absent: _containers.RepeatedCompositeFieldContainer[ClientStatus]
    accuracy_source: str
    def __init__(self, run: _Optional[str] = ..., round: _Optional[int] = ..., rounds: _Optional[int] = ..., shards: _Optional[int] = ..., waiting_for: _Optional[str] = ..., clients: _Optional[_Iterable[_Union[ClientStatus, _Mapping]]] = ..., test_accuracy: _Optional[float] = ..., seconds_left: _Optional[float] = ..., finished: bool = ..., epsilon: _Optional[float] = ..., withheld: bool = ..., anonymous: bool = ..., departures: _Optional[_Iterable[_Union[Departure, _Mapping]]] = ..., absent: _Optional[_Iterable[_Union[ClientStatus, _Mapping]]] = ..., accuracy_source: _Optional[str] = ...) -> None: ...
