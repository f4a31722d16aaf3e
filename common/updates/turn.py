from .client_round import Trained, Turn  # noqa  # shim
