from .methods import COLLUDING_ATTACKS as COLLUDING  # noqa  # shim
