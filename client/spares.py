"""Further copies of a client's model, for a strategy that compares it with others."""

from collections.abc import Callable

from torch import Tensor, nn

from ..common.device import generators_kept
from ..common.updates.weights import Weights
from .model import LocalModel

MOST = 8


class Spares:
    """They are built when a strategy first asks for one, and serve again in later turns."""

    def __init__(self, model: LocalModel, build: Callable[[], LocalModel]) -> None:
        self._model, self._build = model, build
        self._spares: list[LocalModel] = []

    def for_turn(self, old: Weights, personal: Weights) -> Callable[[Tensor], nn.Module]:
        """`LocalRound.model_with`. What is not in its vector is as the turn began."""
        lent: list[Tensor] = []

        def model_with(vector: Tensor) -> nn.Module:
            for spare, held in zip(self._spares, lent, strict=False):
                if held is vector:
                    return spare.module
            if len(lent) == MOST:
                raise ValueError(f"model_with makes {MOST} copies a round: pass the same tensors")
            if len(lent) == len(self._spares):
                with generators_kept():  # Whether a worker has one already must change no bit.
                    self._spares.append(self._build())
                self._spares[-1].module.requires_grad_(False)
            spare = self._spares[len(lent)]
            if spare.frozen != self._model.frozen:
                spare.put(self._model.frozen_tensors())
            spare.wear(old | personal | spare.layout.unflatten(vector))
            spare.attributes.restore(b"")
            lent.append(vector)
            return spare.module.eval()

        return model_with
