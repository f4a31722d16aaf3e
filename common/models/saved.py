from .initial_weights import load_initial_weights as load_saved  # noqa  # shim
