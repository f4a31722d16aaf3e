"""The default encoding of an upload, which sends the trained weights without compression."""

from ...strategies.fedavg import Vectors
from ..checks import UpdateBounds, checked_delta
from ..layout import FlatUpdate, attach_extras, detach_extras
from ..round_inputs import ClientRoundInputs, TrainingResult
from ..weights import Weights, same_bits
from .codec import Codec


class Uncompressed(Codec):
    """Uploads the weights, without tied or derived tensors that the server can reconstruct."""

    def encode(self, trained: TrainingResult, turn: ClientRoundInputs) -> tuple[Weights, Vectors]:
        tensors = attach_extras(trained.new, trained.extras)
        derived = self._derived(tensors, trained.old)
        redundant = {n for n, t in derived.items() if n in tensors and same_bits(t, tensors[n])}
        return self.layout.without_aliases(
            {n: t for n, t in tensors.items() if n not in redundant}
        ), {}

    def decode(self, upload: Weights, old: Weights, bounds: UpdateBounds) -> FlatUpdate:
        tensors = self.layout.with_aliases(upload)
        if self.layout.find_mismatch(tensors):
            tensors = self._derived(tensors, old) | tensors
        return checked_delta(tensors, old, self.layout, bounds)

    def _derived(self, tensors: Weights, old: Weights) -> Weights:
        if not self.strategy.overrides("derived_extras"):
            return {}
        new, extras = detach_extras(tensors)
        try:
            delta = self.layout.flatten(new) - self.layout.flatten(old)
            return attach_extras({}, self.strategy.derived_extras(delta, extras))
        except (KeyError, RuntimeError):  # The upload is malformed, and the checks will say where.
            return {}
