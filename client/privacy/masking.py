from .secure_aggregation import SecureAggregationClient as Masker  # noqa  # shim
