from .authentication import AuthInterceptor as Gate  # noqa  # shim
