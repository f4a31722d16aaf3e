"""Boosted trees as arrays, and as the PyTorch module that a run stores, sends and scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..tables.schema import Schema
from ..updates.layout import TREE_NODES
from ..updates.weights import Weights
from .bins import BinIndices, Binning, Doubles, Floats
from .forest import Forest

TREES_PER_BLOCK = 8  # So few trees stay in the processor's cache while all rows pass them.


@dataclass(frozen=True)
class Ensemble:
    """A model of boosted trees. A row's score is `base` plus the value of its leaf in each tree.

    There is one score for a number or for two classes, where it is the log-odds of the second.
    More classes have a score each, and so a tree each in every round.
    """

    binning: Binning
    base: Floats
    forest: Forest

    @classmethod
    def empty(cls, schema: Schema) -> "Ensemble":
        """Return a model without trees, whose scores are all 0."""
        num_scores = len(schema.classes) if len(schema.classes) > 2 else 1
        forest = Forest.of_leaves(np.zeros(0), num_scores)
        return cls(Binning.without_edges(schema), np.zeros(num_scores, np.float32), forest)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Ensemble":
        """Return the model that `to_arrays` has given these arrays for."""
        forest = Forest(*(arrays[field] for field in Forest._fields))
        return cls(Binning(arrays["categories"], arrays["edges"]), arrays["base"], forest)

    def to_arrays(self) -> dict[str, Any]:
        """Return the model's arrays by name."""
        binning = {"categories": self.binning.categories, "edges": self.binning.edges}
        return {"base": self.base, **binning, **self.forest._asdict()}

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> "Ensemble":
        """Return the model that a `BoostedTrees` with this state_dict holds, without copying it."""
        return cls.from_arrays(
            {name.rpartition(".")[2]: tensor.numpy(force=True) for name, tensor in weights.items()}
        )

    def to_weights(self) -> Weights:
        """Return the model as the state_dict of a `BoostedTrees`, without copying its arrays."""
        return {
            f"{TREE_NODES}.{name}" if name in Forest._fields else name: torch.from_numpy(array)
            for name, array in self.to_arrays().items()
        }

    def has_grown_from(self, earlier: "Ensemble") -> bool:
        """Return whether this model is the earlier one, with the same bins, plus any new trees."""
        return np.array_equal(self.base, earlier.base) and self.forest.starts_with(earlier.forest)

    def add_scores(self, scores: Doubles, bins: BinIndices, first_round: int = 0) -> None:
        """Add the trees' predictions to `scores` in place, starting at the round `first_round`.

        `scores` has the shape (outputs of the model, rows). The rounds are added one at a time, so
        the floating-point result is the same whether they are added in one call or in several.
        """
        step = max(TREES_PER_BLOCK // len(scores), 1)
        for start in range(first_round, len(self.forest.roots), step):
            forest = self.forest.rounds(start, start + step)
            for block, leaves in forest.leaves(bins):
                for of_round in forest.value.take(leaves):
                    scores[:, block] += of_round


class BoostedTrees(nn.Module):
    """Boosted trees with the same inputs and outputs as a table's linear model.

    The tensors under `tree_nodes` grow with each round, and take the size of any that are loaded.
    """

    base: nn.Parameter

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.has_two_classes = len(schema.classes) == 2
        self.add_module(TREE_NODES, nn.Module())
        for name, tensor in Ensemble.empty(schema).to_weights().items():
            owner, _, field = name.rpartition(".")
            if name == "base":
                self.base = nn.Parameter(tensor)
            else:
                self.get_submodule(owner).register_buffer(field, tensor)
        self.get_submodule(TREE_NODES).register_load_state_dict_pre_hook(_resize_buffers)  # type: ignore[no-untyped-call]

    @property
    def ensemble(self) -> Ensemble:
        """The model's tensors as arrays."""
        return Ensemble.from_weights({"base": self.base, **dict(self.named_buffers())})

    def forward(self, features: Tensor) -> Tensor:
        """Return a logit for each class, or the standardized target of a regression."""
        ensemble = self.ensemble
        sums = np.zeros((len(ensemble.base), len(features)))
        ensemble.add_scores(sums, ensemble.binning.assign(features.numpy(force=True)))
        scores = self.base + torch.from_numpy(sums.T).to(self.base.dtype).to(self.base.device)
        return nn.functional.pad(scores, (1, 0)) if self.has_two_classes else scores


def _resize_buffers(module: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Give a module's buffers the shapes of the tensors that are about to be loaded into them."""
    for name, buffer in list(module.named_buffers()):
        if prefix + name in state:
            module.register_buffer(name, buffer.new_empty(state[prefix + name].shape))
