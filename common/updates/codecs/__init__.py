"""Codecs: an update to bytes and back, with both halves in one file."""

from ...parts import find_part
from ...settings import CompressionSettings
from ...strategies.fedavg import FedAvg
from ..layout import Layout
from .codec import Codec


def build_codec(layout: Layout, settings: CompressionSettings, strategy: FedAvg) -> Codec:
    """The one that `--compress` names."""
    name = "weights" if settings.compress == "none" else settings.compress
    return find_part(__name__, name, Codec)(layout, settings, strategy)
