from .differential_privacy import CentralDPServer as CentralBudget  # noqa  # shim
from .differential_privacy import ClientLevelDPServer as PrivacyBudget  # noqa  # shim
from .differential_privacy import LocalDPServer as LocalBudget  # noqa  # shim
