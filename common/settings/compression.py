"""Settings of compression."""

from typing import Annotated, Literal

from pydantic import Field

from .group import Group


class CompressionSettings(Group):
    """Compression"""

    compress: Literal["none", "fp16", "int8", "topk"] = "none"
    """Shrink the uploads: to a half, to a quarter, or to less than a tenth."""
    topk_ratio: Annotated[float, Field(gt=0, le=1)] = 0.3
    """With topk: the share of an update's values that is sent."""
