from .mechanisms import Privacy as Disclosure  # noqa  # shim
