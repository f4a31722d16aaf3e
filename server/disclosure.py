from .privacy.redaction import Redactor as Disclosure  # noqa  # shim
