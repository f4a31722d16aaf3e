from .user_models import initialize_lazy_layers as give_shapes  # noqa  # shim
