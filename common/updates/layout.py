"""The layout of a client's update as one flat float64 vector.

The parameters come first, then the buffers, and then any extra vectors that the strategy uploads.
"""

import json
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..settings.group import split_names
from ..text import format_list
from ..train_modes import constant_buffers
from .weights import Weights, same_bits, views_of

# A strategy's vectors travel beside the state_dict, whose names never begin with a dot.
EXTRA = ".extra."
SITE_BIASES = "site_biases"  # The extra tensor with each shard's bias, under `--site-effect`.
# The module in which boosted trees keep their nodes. Its tensors get longer with each round.
TREE_NODES = "tree_nodes"
BLOCK = 1 << 18  # Values are processed this many at a time, to keep temporary tensors small.


@dataclass(frozen=True)
class LayoutEntry:
    """The name, the type and the position of one tensor in the flat vector of an update."""

    name: str
    kind: Literal["parameter", "buffer", "extra"]
    shape: tuple[int, ...]
    dtype: torch.dtype
    span: slice  # Its position in the flat vector, where a complex number takes two places.


@dataclass(frozen=True)
class UpdateLayout:
    """The position of each of a model's tensors in the flat vector of an update."""

    entries: tuple[LayoutEntry, ...] = ()
    frozen: frozenset[str] = frozenset()  # Tensors that never change, and are in no update.
    tied: tuple[tuple[str, str], ...] = ()  # Pairs of a parameter's alias and its first name.
    # Tensors that each client trains for itself. The server treats them as frozen.
    personal: frozenset[str] = frozenset()

    @classmethod
    def of(cls, model: nn.Module, patterns: str | None = None) -> "UpdateLayout":
        """Assign each of a model's tensors its position in one flat vector.

        `patterns` name the tensors that each client keeps to itself.
        """
        named = dict(model.named_parameters(remove_duplicate=False))
        trainable = {name for name, parameter in named.items() if parameter.requires_grad}
        weights = views_of(model)
        constant = constant_buffers(model)
        frozen = frozenset(weights.keys() & (named.keys() - trainable | constant))
        personal = _matching(patterns, [name for name in weights if name not in frozen])
        shared = {id(named[name]) for name in personal & named.keys()}
        personal |= {name for name in weights.keys() & named.keys() if id(named[name]) in shared}
        frozen |= personal
        layout: list[LayoutEntry] = []
        start = 0
        for name, tensor in sorted(weights.items(), key=lambda x: x[0] not in trainable):
            if name in frozen:
                continue
            span = slice(start, start := start + _numbers(tensor).numel())
            kind: Literal["parameter", "buffer"] = "parameter" if name in trainable else "buffer"
            layout.append(LayoutEntry(name, kind, tuple(tensor.shape), tensor.dtype, span))
        first = {id(parameter): name for name, parameter in model.named_parameters()}
        names = ((name, first[id(named[name])]) for name in weights if name in named)
        return cls(tuple(layout), frozen, tuple(p for p in names if p[0] != p[1]), personal)

    def with_extras(self, sizes: Mapping[str, int]) -> "UpdateLayout":
        """Return the update's layout, extended by a strategy's extra vectors of these sizes."""
        layout = list(self.entries)
        start = self.size
        for name, size in sizes.items():
            span = slice(start, start := start + size)
            layout.append(LayoutEntry(EXTRA + name, "extra", (size,), torch.float32, span))
        return replace(self, entries=tuple(layout))

    def non_frozen(self, weights: Weights) -> Weights:
        """Return the tensors in `weights` that are not frozen."""
        return {name: tensor for name, tensor in weights.items() if name not in self.frozen}

    def trainable(self, weights: Weights) -> Weights:
        """Return the trainable parameters in `weights`."""
        return {entry.name: weights[entry.name] for entry in self.entries_of_kind("parameter")}

    def without_aliases(self, tensors: Weights) -> Weights:
        """Return the weights with each tied (shared) tensor under one name, to send it once."""
        pairs = ((alias, name) for alias, name in self.tied if {alias, name} <= tensors.keys())
        aliases = {alias for alias, name in pairs if same_bits(tensors[alias], tensors[name])}
        return {name: tensor for name, tensor in tensors.items() if name not in aliases}

    def with_aliases(self, tensors: Weights) -> Weights:
        """Return the weights with each tied (shared) tensor under all of its names again."""
        return {alias: tensors[name] for alias, name in self.tied if name in tensors} | tensors

    def signature(self, weights: Weights) -> dict[str, str]:
        """Describe each tensor's type, shape and frozen state, so that models can be compared."""
        signature = {}
        for name, tensor in weights.items():
            text = f"{str(tensor.dtype).removeprefix('torch.')} {_shape(name, tensor.shape)}"
            signature[name] = f"{text} frozen" if name in self.frozen else text
        return signature

    def entries_of_kind(self, *kinds: str) -> Iterator[LayoutEntry]:
        """Iterate over an update's tensors of the given kinds, such as parameters or buffers."""
        return (entry for entry in self.entries if entry.kind in kinds)

    @property
    def size(self) -> int:
        """The number of values in an update when it is flattened to one vector."""
        return self.entries[-1].span.stop if self.entries else 0

    @property
    def parameter_count(self) -> int:
        """The number of trainable values, which come first in the flat vector."""
        return max((entry.span.stop for entry in self.entries_of_kind("parameter")), default=0)

    @cached_property
    def max_bytes(self) -> int:
        """An upper bound on the size of a serialized update, with its header."""
        return 64 + sum(
            math.prod(e.shape) * e.dtype.itemsize + len(json.dumps([e.name, e.shape])) + 100
            for e in self.entries
        )

    def find_mismatch(self, tensors: Mapping[str, Tensor]) -> str | None:
        """Describe the first tensor that is missing, unknown, or of the wrong type or shape."""
        for entry in self.entries:
            if (tensor := tensors.get(entry.name)) is None:
                return f"tensor {entry.name} is missing"
            shape, expected = _shape(entry.name, tensor.shape), _shape(entry.name, entry.shape)
            if (tensor.dtype, shape) != (entry.dtype, expected):
                return (
                    f"tensor {entry.name} is {tensor.dtype} {shape}, not {entry.dtype} {expected}"
                )
        unknown = tensors.keys() - {entry.name for entry in self.entries}
        return f"tensor {min(unknown)} is not in the model" if unknown else None

    def delta(self, new: Mapping[str, Tensor], old: Weights) -> Tensor:
        """Return `new` - `old` as a flat float64 vector."""
        return LazyDelta(self, new, old)[:]

    def add(self, old: Weights, step: Tensor) -> Weights:
        """Add a flat vector to the weights. Integer and boolean tensors are rounded."""
        new = dict(old)
        for entry in self.entries_of_kind("parameter", "buffer"):
            new[entry.name] = torch.empty(entry.shape, dtype=entry.dtype)
            for block in blocks(0, entry.span.stop - entry.span.start):
                part, before = step[entry.span][block], _numbers(old[entry.name])[block]
                if not before.is_floating_point():
                    after = before.long() + part.round().long()
                elif entry.kind == "parameter":
                    after = part + before.double()
                else:
                    after = torch.where(part == 0, before.double(), _finite(before.double()) + part)
                _numbers(new[entry.name])[block].copy_(after)
        # Noise and compression treat a tied tensor's names separately, but they must stay equal.
        return new | {a: new[name].clone() for a, name in self.tied if name not in self.frozen}

    def flatten(self, weights: Weights) -> Tensor:
        """Return the parameters as one float32 vector, which is how a strategy sees them."""
        return torch.cat(
            [_numbers(weights[e.name]).float() for e in self.entries_of_kind("parameter")]
        )

    def unflatten(self, vector: Tensor) -> Weights:
        """Split a vector of parameters into tensors of the model's own shapes and types."""
        parts = {}
        for entry in self.entries_of_kind("parameter"):
            parts[entry.name] = torch.empty(entry.shape, dtype=entry.dtype)
            _numbers(parts[entry.name]).copy_(vector[entry.span])
        return parts

    def extras(self, vector: Tensor) -> Weights:
        """Return the strategy's extra vectors, as views of the flat vector."""
        return {
            entry.name.removeprefix(EXTRA): vector[entry.span]
            for entry in self.entries_of_kind("extra")
        }


class FlatUpdate(Protocol):
    """The flat vector of an update, or an object that computes each slice of it on request."""

    def __getitem__(self, span: slice, /) -> Tensor: ...


@dataclass(frozen=True)
class LazyDelta:
    """An update as a flat vector, computed one slice at a time from the old and the new weights.

    It is `new` - `old`, followed by a strategy's extra vectors in `new`. In float64, the whole
    vector would take as much memory as two models.
    """

    layout: UpdateLayout
    new: Mapping[str, Tensor]
    old: Weights

    def __getitem__(self, span: slice) -> Tensor:
        entries = self.layout.entries
        start, stop, _ = span.indices(self.layout.size)
        vector = torch.empty(stop - start, dtype=torch.float64)
        for entry in entries[bisect_right(entries, start, key=lambda entry: entry.span.stop) :]:
            if (at := entry.span.start) >= stop:
                break
            own = slice(max(start - at, 0), stop - at)
            after = _numbers(self.new[entry.name])[own]
            part = vector.narrow(0, max(at - start, 0), len(after))
            if entry.kind == "extra":
                part.copy_(after)
                continue
            before = _numbers(self.old[entry.name])[own]
            if not after.is_floating_point():  # float64 would round a large counter.
                part.copy_(after.long() - before.long())
            elif entry.kind == "parameter":
                part.copy_(after).sub_(before.double())
            else:  # A buffer may hold infinities, as an attention mask does: unchanged is zero.
                after, before = after.double(), before.double()
                unchanged = torch.isclose(after, before, rtol=0, atol=0, equal_nan=True)
                part.copy_((after - _finite(before)).masked_fill(unchanged, 0))
        return vector


def blocks(start: int, stop: int) -> Iterator[slice]:
    """Split a range into slices that are small enough to process at once."""
    return (slice(at, min(at + BLOCK, stop)) for at in range(start, stop, BLOCK))


def first_difference(own: Mapping[str, str], other: Mapping[str, str], whose: str) -> str | None:
    """Describe the first tensor whose type, shape or frozen state differs between two models.

    `whose` names the owner of the signature `own`, for the message.
    """
    for name in [*own, *sorted(other)]:
        if own.get(name) != other.get(name):
            theirs, ours = other.get(name, "missing"), own.get(name, "none")
            return f"tensor {name} is {theirs}, where {whose} has {ours}"
    return None


def attach_extras(weights: Weights, extras: Weights) -> Weights:
    """Add a strategy's vectors to a dict of weights, under names that no model has."""
    return weights | {
        EXTRA + name: vector.float().cpu().contiguous() for name, vector in extras.items()
    }


def detach_extras(tensors: Weights) -> tuple[Weights, Weights]:
    """Split tensors into model weights and extra vectors, such as SCAFFOLD's control variate."""
    weights = {name: t for name, t in tensors.items() if not name.startswith(EXTRA)}
    extras = {name.removeprefix(EXTRA): t for name, t in tensors.items() if name not in weights}
    return weights, extras


def _matching(patterns: str | None, names: list[str]) -> frozenset[str]:
    """Return the tensor names that match the patterns. A layer's name matches all its tensors."""
    found: set[str] = set()
    for each in split_names(patterns):
        if not (some := [n for n in names if fnmatchcase(n, each) or fnmatchcase(n, f"{each}.*")]):
            raise InputError(
                f"personal has {each!r}, which matches no tensor that training changes. The model "
                f"ends with {format_list(names[-8:], 8)}."
            )
        found.update(some)
    return frozenset(found)


def _shape(name: str, shape: Sequence[int]) -> list[int]:
    """Return the shape by which a tensor is compared, with -1 for a length that may grow."""
    return [-1, *shape[1:]] if name.startswith(f"{TREE_NODES}.") else list(shape)


def _numbers(tensor: Tensor) -> Tensor:
    """Return a flat view of a contiguous tensor, with a complex number as two real ones."""
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(nan=0, posinf=0, neginf=0)
