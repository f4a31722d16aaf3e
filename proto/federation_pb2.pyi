from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ClientMessage(_message.Message):
    __slots__ = ("hello", "progress", "ready", "reply", "chunk", "shard_request")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    SHARD_REQUEST_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    progress: Progress
    ready: Ready
    reply: Reply
    chunk: Chunk
    shard_request: ShardRequest
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., shard_request: _Optional[_Union[ShardRequest, _Mapping]] = ...) -> None: ...

class ServerMessage(_message.Message):
    __slots__ = ("welcome", "notice", "request", "chunk", "proceed", "cancel", "finished", "goodbye", "shard_data", "final_model")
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
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., notice: _Optional[_Union[Notice, _Mapping]] = ..., request: _Optional[_Union[Request, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., proceed: _Optional[_Union[Proceed, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., finished: _Optional[_Union[Finished, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., shard_data: _Optional[_Union[ShardData, _Mapping]] = ..., final_model: _Optional[_Union[FinalModel, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version", "lease", "shard", "name", "pid", "features", "claims", "wants_model", "has_model_of", "untimed")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    WANTS_MODEL_FIELD_NUMBER: _ClassVar[int]
    HAS_MODEL_OF_FIELD_NUMBER: _ClassVar[int]
    UNTIMED_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    lease: bytes
    shard: int
    name: str
    pid: int
    features: _containers.RepeatedScalarFieldContainer[str]
    claims: _containers.RepeatedCompositeFieldContainer[Claim]
    wants_model: bool
    has_model_of: str
    untimed: bool
    def __init__(self, protocol_version: _Optional[int] = ..., lease: _Optional[bytes] = ..., shard: _Optional[int] = ..., name: _Optional[str] = ..., pid: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., claims: _Optional[_Iterable[_Union[Claim, _Mapping]]] = ..., wants_model: bool = ..., has_model_of: _Optional[str] = ..., untimed: bool = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("run", "shard")
    RUN_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    run: str
    shard: int
    def __init__(self, run: _Optional[str] = ..., shard: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("run", "shard", "seed", "data", "model", "training", "strategy", "changed_settings", "partition_hash", "shares_data", "classes", "privacy", "compression", "features", "has_task", "numbering", "is_over", "table", "schema", "base_sha256", "frozen_key", "attack", "name")
    class NumberingEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RUN_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    CHANGED_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    PARTITION_HASH_FIELD_NUMBER: _ClassVar[int]
    SHARES_DATA_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    PRIVACY_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    HAS_TASK_FIELD_NUMBER: _ClassVar[int]
    NUMBERING_FIELD_NUMBER: _ClassVar[int]
    IS_OVER_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    BASE_SHA256_FIELD_NUMBER: _ClassVar[int]
    FROZEN_KEY_FIELD_NUMBER: _ClassVar[int]
    ATTACK_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    run: str
    shard: int
    seed: int
    data: DataSettings
    model: ModelSettings
    training: TrainingSettings
    strategy: StrategySettings
    changed_settings: _containers.RepeatedScalarFieldContainer[str]
    partition_hash: str
    shares_data: bool
    classes: _containers.RepeatedScalarFieldContainer[str]
    privacy: PrivacySettings
    compression: CompressionSettings
    features: _containers.RepeatedScalarFieldContainer[str]
    has_task: bool
    numbering: _containers.ScalarMap[str, int]
    is_over: bool
    table: TableSettings
    schema: str
    base_sha256: str
    frozen_key: str
    attack: AttackSettings
    name: str
    def __init__(self, run: _Optional[str] = ..., shard: _Optional[int] = ..., seed: _Optional[int] = ..., data: _Optional[_Union[DataSettings, _Mapping]] = ..., model: _Optional[_Union[ModelSettings, _Mapping]] = ..., training: _Optional[_Union[TrainingSettings, _Mapping]] = ..., strategy: _Optional[_Union[StrategySettings, _Mapping]] = ..., changed_settings: _Optional[_Iterable[str]] = ..., partition_hash: _Optional[str] = ..., shares_data: bool = ..., classes: _Optional[_Iterable[str]] = ..., privacy: _Optional[_Union[PrivacySettings, _Mapping]] = ..., compression: _Optional[_Union[CompressionSettings, _Mapping]] = ..., features: _Optional[_Iterable[str]] = ..., has_task: bool = ..., numbering: _Optional[_Mapping[str, int]] = ..., is_over: bool = ..., table: _Optional[_Union[TableSettings, _Mapping]] = ..., schema: _Optional[str] = ..., base_sha256: _Optional[str] = ..., frozen_key: _Optional[str] = ..., attack: _Optional[_Union[AttackSettings, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...

class DataSettings(_message.Message):
    __slots__ = ("dataset", "clients", "partition", "alpha", "min_classes", "min_samples", "slices_per_client", "noniid_ratio", "recalibration_samples", "holdout", "image_size", "grey")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    MIN_CLASSES_FIELD_NUMBER: _ClassVar[int]
    MIN_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SLICES_PER_CLIENT_FIELD_NUMBER: _ClassVar[int]
    NONIID_RATIO_FIELD_NUMBER: _ClassVar[int]
    RECALIBRATION_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_FIELD_NUMBER: _ClassVar[int]
    IMAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    GREY_FIELD_NUMBER: _ClassVar[int]
    dataset: str
    clients: int
    partition: str
    alpha: float
    min_classes: int
    min_samples: int
    slices_per_client: int
    noniid_ratio: float
    recalibration_samples: int
    holdout: float
    image_size: int
    grey: bool
    def __init__(self, dataset: _Optional[str] = ..., clients: _Optional[int] = ..., partition: _Optional[str] = ..., alpha: _Optional[float] = ..., min_classes: _Optional[int] = ..., min_samples: _Optional[int] = ..., slices_per_client: _Optional[int] = ..., noniid_ratio: _Optional[float] = ..., recalibration_samples: _Optional[int] = ..., holdout: _Optional[float] = ..., image_size: _Optional[int] = ..., grey: bool = ...) -> None: ...

class TableSettings(_message.Message):
    __slots__ = ("target", "site_column", "ignore", "categorical", "columns", "text")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    SITE_COLUMN_FIELD_NUMBER: _ClassVar[int]
    IGNORE_FIELD_NUMBER: _ClassVar[int]
    CATEGORICAL_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    target: str
    site_column: str
    ignore: str
    categorical: str
    columns: str
    text: str
    def __init__(self, target: _Optional[str] = ..., site_column: _Optional[str] = ..., ignore: _Optional[str] = ..., categorical: _Optional[str] = ..., columns: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class ModelSettings(_message.Message):
    __slots__ = ("model", "activation", "norm_layer", "pretrained", "tune", "lora_rank", "lora_freeze_a")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    NORM_LAYER_FIELD_NUMBER: _ClassVar[int]
    PRETRAINED_FIELD_NUMBER: _ClassVar[int]
    TUNE_FIELD_NUMBER: _ClassVar[int]
    LORA_RANK_FIELD_NUMBER: _ClassVar[int]
    LORA_FREEZE_A_FIELD_NUMBER: _ClassVar[int]
    model: str
    activation: str
    norm_layer: str
    pretrained: str
    tune: str
    lora_rank: int
    lora_freeze_a: bool
    def __init__(self, model: _Optional[str] = ..., activation: _Optional[str] = ..., norm_layer: _Optional[str] = ..., pretrained: _Optional[str] = ..., tune: _Optional[str] = ..., lora_rank: _Optional[int] = ..., lora_freeze_a: bool = ...) -> None: ...

class TrainingSettings(_message.Message):
    __slots__ = ("local_epochs", "batch_size", "lr", "momentum", "weight_decay", "grad_clip", "augment", "normalize", "shuffle", "optimizer", "flip", "shift", "even_batches", "adjust_logits", "precision")
    LOCAL_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    GRAD_CLIP_FIELD_NUMBER: _ClassVar[int]
    AUGMENT_FIELD_NUMBER: _ClassVar[int]
    NORMALIZE_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    FLIP_FIELD_NUMBER: _ClassVar[int]
    SHIFT_FIELD_NUMBER: _ClassVar[int]
    EVEN_BATCHES_FIELD_NUMBER: _ClassVar[int]
    ADJUST_LOGITS_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    local_epochs: int
    batch_size: int
    lr: float
    momentum: float
    weight_decay: float
    grad_clip: float
    augment: bool
    normalize: bool
    shuffle: bool
    optimizer: str
    flip: bool
    shift: int
    even_batches: bool
    adjust_logits: bool
    precision: str
    def __init__(self, local_epochs: _Optional[int] = ..., batch_size: _Optional[int] = ..., lr: _Optional[float] = ..., momentum: _Optional[float] = ..., weight_decay: _Optional[float] = ..., grad_clip: _Optional[float] = ..., augment: bool = ..., normalize: bool = ..., shuffle: bool = ..., optimizer: _Optional[str] = ..., flip: bool = ..., shift: _Optional[int] = ..., even_batches: bool = ..., adjust_logits: bool = ..., precision: _Optional[str] = ...) -> None: ...

class StrategySettings(_message.Message):
    __slots__ = ("strategy", "mu", "server_lr", "server_momentum", "server_beta2", "server_tau", "personal")
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    MU_FIELD_NUMBER: _ClassVar[int]
    SERVER_LR_FIELD_NUMBER: _ClassVar[int]
    SERVER_MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    SERVER_BETA2_FIELD_NUMBER: _ClassVar[int]
    SERVER_TAU_FIELD_NUMBER: _ClassVar[int]
    PERSONAL_FIELD_NUMBER: _ClassVar[int]
    strategy: str
    mu: float
    server_lr: float
    server_momentum: float
    server_beta2: float
    server_tau: float
    personal: str
    def __init__(self, strategy: _Optional[str] = ..., mu: _Optional[float] = ..., server_lr: _Optional[float] = ..., server_momentum: _Optional[float] = ..., server_beta2: _Optional[float] = ..., server_tau: _Optional[float] = ..., personal: _Optional[str] = ...) -> None: ...

class AttackSettings(_message.Message):
    __slots__ = ("attack", "attackers", "attack_scale")
    ATTACK_FIELD_NUMBER: _ClassVar[int]
    ATTACKERS_FIELD_NUMBER: _ClassVar[int]
    ATTACK_SCALE_FIELD_NUMBER: _ClassVar[int]
    attack: str
    attackers: int
    attack_scale: float
    def __init__(self, attack: _Optional[str] = ..., attackers: _Optional[int] = ..., attack_scale: _Optional[float] = ...) -> None: ...

class PrivacySettings(_message.Message):
    __slots__ = ("dp", "dp_clip", "dp_noise_multiplier", "dp_epsilon", "dp_delta", "dp_seeded", "secure_aggregation", "dp_clip_quantile")
    DP_FIELD_NUMBER: _ClassVar[int]
    DP_CLIP_FIELD_NUMBER: _ClassVar[int]
    DP_NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
    DP_EPSILON_FIELD_NUMBER: _ClassVar[int]
    DP_DELTA_FIELD_NUMBER: _ClassVar[int]
    DP_SEEDED_FIELD_NUMBER: _ClassVar[int]
    SECURE_AGGREGATION_FIELD_NUMBER: _ClassVar[int]
    DP_CLIP_QUANTILE_FIELD_NUMBER: _ClassVar[int]
    dp: str
    dp_clip: float
    dp_noise_multiplier: float
    dp_epsilon: float
    dp_delta: float
    dp_seeded: bool
    secure_aggregation: bool
    dp_clip_quantile: float
    def __init__(self, dp: _Optional[str] = ..., dp_clip: _Optional[float] = ..., dp_noise_multiplier: _Optional[float] = ..., dp_epsilon: _Optional[float] = ..., dp_delta: _Optional[float] = ..., dp_seeded: bool = ..., secure_aggregation: bool = ..., dp_clip_quantile: _Optional[float] = ...) -> None: ...

class CompressionSettings(_message.Message):
    __slots__ = ("compress", "topk_ratio")
    COMPRESS_FIELD_NUMBER: _ClassVar[int]
    TOPK_RATIO_FIELD_NUMBER: _ClassVar[int]
    compress: str
    topk_ratio: float
    def __init__(self, compress: _Optional[str] = ..., topk_ratio: _Optional[float] = ...) -> None: ...

class ShardRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ShardData(_message.Message):
    __slots__ = ("size",)
    SIZE_FIELD_NUMBER: _ClassVar[int]
    size: int
    def __init__(self, size: _Optional[int] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("samples", "partition_hash", "tensors", "class_counts", "frozen_sha256", "site", "numbering", "failure", "data_hash")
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
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    DATA_HASH_FIELD_NUMBER: _ClassVar[int]
    samples: int
    partition_hash: str
    tensors: _containers.ScalarMap[str, str]
    class_counts: _containers.RepeatedScalarFieldContainer[int]
    frozen_sha256: str
    site: str
    numbering: _containers.ScalarMap[str, int]
    failure: str
    data_hash: str
    def __init__(self, samples: _Optional[int] = ..., partition_hash: _Optional[str] = ..., tensors: _Optional[_Mapping[str, str]] = ..., class_counts: _Optional[_Iterable[int]] = ..., frozen_sha256: _Optional[str] = ..., site: _Optional[str] = ..., numbering: _Optional[_Mapping[str, int]] = ..., failure: _Optional[str] = ..., data_hash: _Optional[str] = ...) -> None: ...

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
    __slots__ = ("exchange", "size", "last_counted", "last_counted_round", "train", "evaluate", "keys", "shares", "unmask", "outline", "sums", "compare")
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    LAST_COUNTED_FIELD_NUMBER: _ClassVar[int]
    LAST_COUNTED_ROUND_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    UNMASK_FIELD_NUMBER: _ClassVar[int]
    OUTLINE_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    COMPARE_FIELD_NUMBER: _ClassVar[int]
    exchange: str
    size: int
    last_counted: str
    last_counted_round: int
    train: TrainRequest
    evaluate: EvaluateRequest
    keys: KeyRequest
    shares: ShareRequest
    unmask: UnmaskRequest
    outline: OutlineRequest
    sums: SumsRequest
    compare: CompareRequest
    def __init__(self, exchange: _Optional[str] = ..., size: _Optional[int] = ..., last_counted: _Optional[str] = ..., last_counted_round: _Optional[int] = ..., train: _Optional[_Union[TrainRequest, _Mapping]] = ..., evaluate: _Optional[_Union[EvaluateRequest, _Mapping]] = ..., keys: _Optional[_Union[KeyRequest, _Mapping]] = ..., shares: _Optional[_Union[ShareRequest, _Mapping]] = ..., unmask: _Optional[_Union[UnmaskRequest, _Mapping]] = ..., outline: _Optional[_Union[OutlineRequest, _Mapping]] = ..., sums: _Optional[_Union[SumsRequest, _Mapping]] = ..., compare: _Optional[_Union[CompareRequest, _Mapping]] = ...) -> None: ...

class TrainRequest(_message.Message):
    __slots__ = ("round", "lr", "model_sha256", "noise_multiplier", "masking", "records")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    MODEL_SHA256_FIELD_NUMBER: _ClassVar[int]
    NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
    MASKING_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    round: int
    lr: float
    model_sha256: str
    noise_multiplier: float
    masking: Masking
    records: int
    def __init__(self, round: _Optional[int] = ..., lr: _Optional[float] = ..., model_sha256: _Optional[str] = ..., noise_multiplier: _Optional[float] = ..., masking: _Optional[_Union[Masking, _Mapping]] = ..., records: _Optional[int] = ...) -> None: ...

class EvaluateRequest(_message.Message):
    __slots__ = ("round", "model_sha256")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    MODEL_SHA256_FIELD_NUMBER: _ClassVar[int]
    round: int
    model_sha256: str
    def __init__(self, round: _Optional[int] = ..., model_sha256: _Optional[str] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("exchange", "size", "failure", "train", "evaluate", "keys", "shares", "revealed", "outline", "sums", "comparison", "fault")
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    REVEALED_FIELD_NUMBER: _ClassVar[int]
    OUTLINE_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    exchange: str
    size: int
    failure: str
    train: TrainResponse
    evaluate: EvaluateResponse
    keys: PublicKeys
    shares: SealedShares
    revealed: RevealedShares
    outline: Outline
    sums: Sums
    comparison: Comparison
    fault: str
    def __init__(self, exchange: _Optional[str] = ..., size: _Optional[int] = ..., failure: _Optional[str] = ..., train: _Optional[_Union[TrainResponse, _Mapping]] = ..., evaluate: _Optional[_Union[EvaluateResponse, _Mapping]] = ..., keys: _Optional[_Union[PublicKeys, _Mapping]] = ..., shares: _Optional[_Union[SealedShares, _Mapping]] = ..., revealed: _Optional[_Union[RevealedShares, _Mapping]] = ..., outline: _Optional[_Union[Outline, _Mapping]] = ..., sums: _Optional[_Union[Sums, _Mapping]] = ..., comparison: _Optional[_Union[Comparison, _Mapping]] = ..., fault: _Optional[str] = ...) -> None: ...

class TrainResponse(_message.Message):
    __slots__ = ("samples", "loss", "keeps_nothing", "lost_state", "figures")
    class FiguresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    KEEPS_NOTHING_FIELD_NUMBER: _ClassVar[int]
    LOST_STATE_FIELD_NUMBER: _ClassVar[int]
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    samples: int
    loss: float
    keeps_nothing: bool
    lost_state: bool
    figures: _containers.ScalarMap[str, float]
    def __init__(self, samples: _Optional[int] = ..., loss: _Optional[float] = ..., keeps_nothing: bool = ..., lost_state: bool = ..., figures: _Optional[_Mapping[str, float]] = ...) -> None: ...

class EvaluateResponse(_message.Message):
    __slots__ = ("samples", "scores", "undefined", "tally")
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
    samples: int
    scores: _containers.ScalarMap[str, float]
    undefined: _containers.RepeatedScalarFieldContainer[str]
    tally: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, samples: _Optional[int] = ..., scores: _Optional[_Mapping[str, float]] = ..., undefined: _Optional[_Iterable[str]] = ..., tally: _Optional[_Iterable[float]] = ...) -> None: ...

class CompareRequest(_message.Message):
    __slots__ = ("round", "model_sha256", "start_size", "lr_decay", "lr_decay_every", "lr_horizon")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    MODEL_SHA256_FIELD_NUMBER: _ClassVar[int]
    START_SIZE_FIELD_NUMBER: _ClassVar[int]
    LR_DECAY_FIELD_NUMBER: _ClassVar[int]
    LR_DECAY_EVERY_FIELD_NUMBER: _ClassVar[int]
    LR_HORIZON_FIELD_NUMBER: _ClassVar[int]
    round: int
    model_sha256: str
    start_size: int
    lr_decay: float
    lr_decay_every: int
    lr_horizon: int
    def __init__(self, round: _Optional[int] = ..., model_sha256: _Optional[str] = ..., start_size: _Optional[int] = ..., lr_decay: _Optional[float] = ..., lr_decay_every: _Optional[int] = ..., lr_horizon: _Optional[int] = ...) -> None: ...

class Comparison(_message.Message):
    __slots__ = ("samples", "holdout_samples", "together", "alone", "judged_by", "gain")
    class Score(_message.Message):
        __slots__ = ("value", "low", "high")
        VALUE_FIELD_NUMBER: _ClassVar[int]
        LOW_FIELD_NUMBER: _ClassVar[int]
        HIGH_FIELD_NUMBER: _ClassVar[int]
        value: float
        low: float
        high: float
        def __init__(self, value: _Optional[float] = ..., low: _Optional[float] = ..., high: _Optional[float] = ...) -> None: ...
    class TogetherEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Comparison.Score
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Comparison.Score, _Mapping]] = ...) -> None: ...
    class AloneEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Comparison.Score
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Comparison.Score, _Mapping]] = ...) -> None: ...
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    TOGETHER_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    JUDGED_BY_FIELD_NUMBER: _ClassVar[int]
    GAIN_FIELD_NUMBER: _ClassVar[int]
    samples: int
    holdout_samples: int
    together: _containers.MessageMap[str, Comparison.Score]
    alone: _containers.MessageMap[str, Comparison.Score]
    judged_by: str
    gain: Comparison.Score
    def __init__(self, samples: _Optional[int] = ..., holdout_samples: _Optional[int] = ..., together: _Optional[_Mapping[str, Comparison.Score]] = ..., alone: _Optional[_Mapping[str, Comparison.Score]] = ..., judged_by: _Optional[str] = ..., gain: _Optional[_Union[Comparison.Score, _Mapping]] = ...) -> None: ...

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

class OutlineRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Outline(_message.Message):
    __slots__ = ("columns",)
    class Column(_message.Message):
        __slots__ = ("name", "kind", "categories")
        NAME_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        CATEGORIES_FIELD_NUMBER: _ClassVar[int]
        name: str
        kind: str
        categories: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., categories: _Optional[_Iterable[str]] = ...) -> None: ...
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Outline.Column]
    def __init__(self, columns: _Optional[_Iterable[_Union[Outline.Column, _Mapping]]] = ...) -> None: ...

class SumsRequest(_message.Message):
    __slots__ = ("columns", "masking")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    MASKING_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedScalarFieldContainer[str]
    masking: Masking
    def __init__(self, columns: _Optional[_Iterable[str]] = ..., masking: _Optional[_Union[Masking, _Mapping]] = ...) -> None: ...

class Sums(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, values: _Optional[_Iterable[int]] = ...) -> None: ...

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
    __slots__ = ("sealed", "max_weight", "max_change")
    class SealedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    SEALED_FIELD_NUMBER: _ClassVar[int]
    MAX_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    MAX_CHANGE_FIELD_NUMBER: _ClassVar[int]
    sealed: _containers.ScalarMap[int, bytes]
    max_weight: float
    max_change: float
    def __init__(self, sealed: _Optional[_Mapping[int, bytes]] = ..., max_weight: _Optional[float] = ..., max_change: _Optional[float] = ...) -> None: ...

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
    __slots__ = ("run", "result", "never_counted", "epsilon")
    RUN_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    NEVER_COUNTED_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    run: str
    result: str
    never_counted: str
    epsilon: float
    def __init__(self, run: _Optional[str] = ..., result: _Optional[str] = ..., never_counted: _Optional[str] = ..., epsilon: _Optional[float] = ...) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ("cause", "reason")
    class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        TEMPORARY: _ClassVar[Goodbye.Cause]
        PROTOCOL: _ClassVar[Goodbye.Cause]
        DATA: _ClassVar[Goodbye.Cause]
        MODEL: _ClassVar[Goodbye.Cause]
        BUG: _ClassVar[Goodbye.Cause]
        TRIAL: _ClassVar[Goodbye.Cause]
        INVITE: _ClassVar[Goodbye.Cause]
    TEMPORARY: Goodbye.Cause
    PROTOCOL: Goodbye.Cause
    DATA: Goodbye.Cause
    MODEL: Goodbye.Cause
    BUG: Goodbye.Cause
    TRIAL: Goodbye.Cause
    INVITE: Goodbye.Cause
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    cause: Goodbye.Cause
    reason: str
    def __init__(self, cause: _Optional[_Union[Goodbye.Cause, str]] = ..., reason: _Optional[str] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("run", "round", "rounds", "shards", "waiting_for", "clients", "test_accuracy", "seconds_left", "finished", "epsilon", "withheld")
    class Client(_message.Message):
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
    run: str
    round: int
    rounds: int
    shards: int
    waiting_for: str
    clients: _containers.RepeatedCompositeFieldContainer[Snapshot.Client]
    test_accuracy: float
    seconds_left: float
    finished: bool
    epsilon: float
    withheld: bool
    def __init__(self, run: _Optional[str] = ..., round: _Optional[int] = ..., rounds: _Optional[int] = ..., shards: _Optional[int] = ..., waiting_for: _Optional[str] = ..., clients: _Optional[_Iterable[_Union[Snapshot.Client, _Mapping]]] = ..., test_accuracy: _Optional[float] = ..., seconds_left: _Optional[float] = ..., finished: bool = ..., epsilon: _Optional[float] = ..., withheld: bool = ...) -> None: ...
