from .secure_aggregation import MaskedFederation as MaskedFederation  # noqa  # shim
from .secure_aggregation import MaskedMean as MaskedMean  # noqa  # shim
