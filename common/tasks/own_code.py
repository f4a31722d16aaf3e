from .user_code import UserCode as OwnCode  # noqa  # shim
