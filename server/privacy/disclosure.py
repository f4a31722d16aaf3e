from functools import partial  # shim

from ...common.privacy.mechanisms import CentralDP, LocalDP  # shim
from ...common.settings import PrivacySettings  # shim
from .redaction import Redactor  # shim

CentralDisclosure = partial(Redactor, CentralDP(PrivacySettings()))  # shim
LocalDisclosure = partial(Redactor, LocalDP(PrivacySettings()))  # shim
