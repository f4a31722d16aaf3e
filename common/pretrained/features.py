from .feature_cache import feature_shard as FeatureShard  # noqa  # shim
