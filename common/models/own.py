from .user_models import build_user_model as own_model  # noqa  # shim
