"""Codecs, which turn a client's update into the tensors to upload, and back on the server."""

from ...find_class import find_part
from ...settings import CompressionSettings
from ...strategies.fedavg import FedAvg
from ..layout import UpdateLayout
from .codec import Codec


def build_codec(layout: UpdateLayout, settings: CompressionSettings, strategy: FedAvg) -> Codec:
    """Build the codec that `--compress` names."""
    name = "uncompressed" if settings.compress == "none" else settings.compress
    return find_part(__name__, name, Codec)(layout, settings, strategy)
