"""The plain codec: the trained weights as they are, and the strategy's extras beside them.

To a server that has the feature, nothing is sent that it can work out, bit for bit, from the rest.
"""

from ...features import SENT_ONCE
from ...strategies.fedavg import Vectors
from ..checks import Bounds, checked_delta
from ..in_place import Encoded
from ..layout import Flat, attach_extras, detach_extras
from ..turn import Trained, Turn
from ..weights import Weights, same_bits
from .codec import Codec, tensors_in


class PlainWeights(Codec):
    def encode(self, trained: Trained, turn: Turn) -> tuple[bytes, Vectors]:
        tensors = attach_extras(trained.new, trained.extras)
        if SENT_ONCE in turn.features:
            derived = self._derived(tensors, trained.old)
            doubles = {n for n, t in derived.items() if n in tensors and same_bits(t, tensors[n])}
            tensors = self.layout.once({n: t for n, t in tensors.items() if n not in doubles})
        return Encoded(tensors)[:], {}

    def decode(self, upload: bytes, old: Weights, bounds: Bounds) -> Flat:
        tensors = self.layout.in_full(tensors_in(upload))
        if self.layout.difference(tensors):
            tensors = self._derived(tensors, old) | tensors
        return checked_delta(tensors, old, self.layout, bounds)

    def _derived(self, tensors: Weights, old: Weights) -> Weights:
        if not self.strategy.overrides("derived_extras"):
            return {}
        new, extras = detach_extras(tensors)
        try:
            delta = self.layout.flatten(new) - self.layout.flatten(old)
            return attach_extras({}, self.strategy.derived_extras(delta, extras))
        except (KeyError, RuntimeError):  # The upload is misshapen, and the checks will say where.
            return {}
