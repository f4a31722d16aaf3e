from .user_modules import USER_MODULE_PREFIX as PREFIX  # noqa  # shim
from .user_modules import describe_user_error as cause_in  # noqa  # shim
from .user_modules import import_user_module as import_own  # noqa  # shim
