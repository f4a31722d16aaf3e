"""Every setting, declared once, in small frozen groups, with a file for each subject.

A field is at once a flag, a FEDLOOM_ variable and a key of a config file, and its docstring is
its help. `Experiment` holds the groups that decide the result: the server owns them, and they are
fixed when a run resumes. The other groups may change on resume and are never sent.
"""

from .aggregation import AggregationSettings
from .attack import AttackSettings
from .client import Belongings, Stay
from .commands import CLIENT, GROUPS, SERVER, SIMULATION
from .compression import CompressionSettings
from .data import DATASET_NAMES, PRIVATE, DataSettings, Files
from .experiment import SAYABLE, Experiment, implied
from .group import OWN, Group
from .limits import Checks, Limits
from .machine import Launch, Machine, Storage, Workers
from .model import MODEL_NAMES, ModelSettings
from .network import Access, Listen, Target
from .output import Board, Output
from .privacy import FEWEST_MASKED, MOST_MASKED, NOISE_RANGE, PrivacySettings, Protection
from .schedule import Mode, Schedule, Seed
from .strategy import StrategySettings
from .table import TableSettings
from .training import TrainingSettings

__all__ = [
    "CLIENT",
    "DATASET_NAMES",
    "FEWEST_MASKED",
    "GROUPS",
    "MODEL_NAMES",
    "MOST_MASKED",
    "NOISE_RANGE",
    "OWN",
    "PRIVATE",
    "SAYABLE",
    "SERVER",
    "SIMULATION",
    "Access",
    "AggregationSettings",
    "AttackSettings",
    "Belongings",
    "Board",
    "Checks",
    "CompressionSettings",
    "DataSettings",
    "Experiment",
    "Files",
    "Group",
    "Launch",
    "Limits",
    "Listen",
    "Machine",
    "Mode",
    "ModelSettings",
    "Output",
    "PrivacySettings",
    "Protection",
    "Schedule",
    "Seed",
    "Stay",
    "Storage",
    "StrategySettings",
    "TableSettings",
    "Target",
    "TrainingSettings",
    "Workers",
    "implied",
]
