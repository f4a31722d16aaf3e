"""The Gaussian mechanism on an update (McMahan et al., 2018, "Learning Differentially Private
Recurrent Language Models").

    delta <- delta * min(1, S / |delta|)        no client can move the result by more than S
    result <- result + N(0, (z S)^2)            so noise in proportion to S hides any one of them

Both halves matter. It is the whole update that is clipped, not the weights and not each tensor,
and the noise depends on S alone: noise that is scaled to the data gives the data away.
"""

import os
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .. import seeds
from ..settings import PrivacySettings

Entropy = Callable[[int], bytes]  # that many random bytes


def entropy(privacy: PrivacySettings, seed: int, purpose: str, *where: int) -> Entropy:
    """Whoever knows a seed can subtract the noise, and every client knows the run's."""
    return seeds.generator(seed, purpose, *where).bytes if privacy.dp_seeded else os.urandom


def uniform(size: int, source: Entropy) -> Tensor:
    """Strictly between 0 and 1. No generator stands in between, whose state could be guessed."""
    bits = np.frombuffer(source(8 * size), "<u8") >> 12
    return torch.from_numpy((bits + 0.5) / 2**52)


def gaussian(size: int, deviation: float, source: Entropy) -> Tensor:
    noise: Tensor = torch.special.ndtri(uniform(size, source))
    return noise.mul_(deviation)


def clip(delta: Tensor, bound: float) -> Tensor:
    """An update that has no length, because training blew up, becomes zero."""
    norm = torch.linalg.vector_norm(delta).item()
    return delta * (bound / max(norm, bound)) if norm < float("inf") else torch.zeros_like(delta)
