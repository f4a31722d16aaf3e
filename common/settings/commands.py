"""Which groups of settings each role takes."""

from .client import Belongings, Stay
from .experiment import Experiment
from .group import Group
from .limits import Checks, Limits
from .machine import Machine, Workers
from .network import Access, Listen, Target
from .output import Board, Output
from .privacy import Protection
from .schedule import Mode

SERVER: list[type[Group]] = [*Experiment.groups(), Output, Board, Limits, Listen, Access, Machine]
CLIENT: list[type[Group]] = [Target, Access, Stay, Belongings, Protection, Machine]
SIMULATION: list[type[Group]] = [*Experiment.groups(), Mode, Output, Checks, Workers, Machine]
# Where two groups have a setting of one name, the later one's default holds.
GROUPS: list[type[Group]] = [
    Belongings,
    *Experiment.groups(),
    *(Mode, Limits, Output, Board, Listen, Access, Target, Stay, Protection, Machine, Workers),
]
