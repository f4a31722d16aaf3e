"""Every setting, declared once, in small immutable groups.

A field of a group is at once a flag, a FEDLOOM_ variable, a key of a config file and a Python
argument, and its docstring is its help. `Experiment` holds the groups that decide the result: the
server owns them, and they are fixed when a run resumes. The groups in `runtime.py` may change on
resume, and are never sent.
"""

from .config import ALL_GROUPS, CLIENT_GROUPS, SERVER_GROUPS, SIMULATION_GROUPS
from .data import DATASET_NAMES, PRIVATE, DataSettings, ServerFiles, TableSettings
from .defaults import implied_defaults
from .experiment import IS_SENDABLE, Experiment
from .fit import FitSettings
from .group import CUSTOM, SettingsGroup, setting_names
from .methods import (
    AggregationSettings,
    AttackSettings,
    BaselineSettings,
    CompressionSettings,
    StrategySettings,
)
from .model import MODEL_NAMES, ModelSettings
from .privacy import (
    MAX_MASKED_CLIENTS,
    MIN_MASKED_CLIENTS,
    NOISE_RANGE,
    PrivacySettings,
    PrivacyTerms,
)
from .runtime import (
    AccessSettings,
    AdvertiseSettings,
    CacheSettings,
    ClientFiles,
    ConnectionSettings,
    DashboardSettings,
    ListenSettings,
    MachineSettings,
    OutputSettings,
    ServerAddressSettings,
    ServerLimits,
    StartMethodSettings,
    UpdateLimits,
    WorkerSettings,
)
from .training import RoundSettings, SeedSettings, TrainingSettings

__all__ = [
    "ALL_GROUPS",
    "CLIENT_GROUPS",
    "CUSTOM",
    "DATASET_NAMES",
    "IS_SENDABLE",
    "MAX_MASKED_CLIENTS",
    "MIN_MASKED_CLIENTS",
    "MODEL_NAMES",
    "NOISE_RANGE",
    "PRIVATE",
    "SERVER_GROUPS",
    "SIMULATION_GROUPS",
    "AccessSettings",
    "AdvertiseSettings",
    "AggregationSettings",
    "AttackSettings",
    "BaselineSettings",
    "CacheSettings",
    "ClientFiles",
    "CompressionSettings",
    "ConnectionSettings",
    "DashboardSettings",
    "DataSettings",
    "Experiment",
    "FitSettings",
    "ListenSettings",
    "MachineSettings",
    "ModelSettings",
    "OutputSettings",
    "PrivacySettings",
    "PrivacyTerms",
    "RoundSettings",
    "SeedSettings",
    "ServerAddressSettings",
    "ServerFiles",
    "ServerLimits",
    "SettingsGroup",
    "StartMethodSettings",
    "StrategySettings",
    "TableSettings",
    "TrainingSettings",
    "UpdateLimits",
    "WorkerSettings",
    "implied_defaults",
    "setting_names",
]
