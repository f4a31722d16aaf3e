from typing import Any  # shim

from ..settings import PrivacySettings  # shim
from .mechanisms import RecordDP  # shim


def refuse_coupling(model: Any, has_fit: bool) -> None:  # shim
    RecordDP(PrivacySettings()).check_model(model)  # shim
