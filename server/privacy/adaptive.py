from .central_dp import AdaptiveClipMean as AdaptiveMean  # noqa  # shim
