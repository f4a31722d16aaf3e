"""Clipping and Gaussian noise, as in McMahan et al., 2018, "Learning Differentially Private
Recurrent Language Models".

    delta <- delta * min(1, S / |delta|)        no client can move the result by more than S
    result <- result + N(0, (z S)^2)            so noise in proportion to S hides any one client

Both steps matter. The whole update is clipped, and not the weights or each tensor separately. The
noise depends on S alone, because noise that is scaled to the data would reveal the data.
"""

import math
import os
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .. import seeds
from ..settings import PrivacySettings

RandomBytes = Callable[[int], bytes]  # Returns that many random bytes.


def random_source(settings: PrivacySettings, seed: int, purpose: str, *keys: int) -> RandomBytes:
    """Return the operating system's secure randomness, or a seeded generator with `dp_seeded`.

    Anyone who knows a seed can subtract the noise, and every client knows the run's seed.
    """
    return seeds.generator(seed, purpose, *keys).bytes if settings.dp_seeded else os.urandom


def uniform(size: int, source: RandomBytes) -> Tensor:
    """Return uniform random numbers that are strictly between 0 and 1.

    They come directly from the bytes, with no generator in between whose state could be guessed.
    """
    bits = np.frombuffer(source(8 * size), "<u8") >> 12
    return torch.from_numpy((bits + 0.5) / 2**52)


def gaussian(size: int, std: float, source: RandomBytes) -> Tensor:
    """Return Gaussian noise with the mean 0 and the standard deviation `std`."""
    noise: Tensor = torch.special.ndtri(uniform(size, source))
    return noise.mul_(std)


def clip(delta: Tensor, max_norm: float) -> Tensor:
    """Scale a vector down to an L2 norm of at most `max_norm`.

    A vector whose norm is infinite or NaN, because training has diverged, becomes zero.
    """
    norm = torch.linalg.vector_norm(delta).item()
    if not math.isfinite(norm):
        return torch.zeros_like(delta)
    return delta * (max_norm / max(norm, max_norm))
