from .state_encoding import ClientState as Memory  # noqa  # shim
