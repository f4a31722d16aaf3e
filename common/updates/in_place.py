from .zero_copy import TYPES, Encoded, views_of  # noqa  # shim
