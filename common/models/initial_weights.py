"""Load a model's initial weights from a user's checkpoint, without running any code in the file.

A checkpoint is a tree of dictionaries. Each dictionary, under each prefix of its keys, is a
candidate state_dict. A candidate is loaded only if it has all of the model's tensors and no others.
"""

import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..updates.layout import first_difference
from ..updates.weights import Weights, load_weights, weights_of

PREFERRED_KEYS = "state_dict", "model_state_dict", "model"
WRAPPER_PREFIX = re.compile(r"(?<![^.])(_orig_mod|module)\.")  # From torch.compile or DataParallel.
ADVICE = "Save model.state_dict() with torch.save, or as a .safetensors file."

KeyPath = tuple[object, ...]  # The keys that lead from the top of a checkpoint to a dictionary.


@dataclass(frozen=True)
class _CandidateStateDict:
    """A group of tensors in a checkpoint that may be the model's weights."""

    key_path: KeyPath
    prefix: str
    tensors: Weights  # Under the model's own names, where it has matching ones.

    def __str__(self) -> str:
        location = "".join(f"[{key!r}]" for key in self.key_path)
        return f"{location}['{self.prefix}*']" if self.prefix else location


def load_initial_weights(model: nn.Module, path: Path) -> None:
    """Load weights into the model from a checkpoint file or a Hugging Face folder.

    Raises:
        InputError: Unless the file holds exactly one set of weights that fits the model.
    """
    checkpoint = _read_checkpoint(path)
    expected = weights_of(model)
    tensors = _exact_match(checkpoint, expected)
    if tensors is None:
        tensors = _search(checkpoint, expected, _tied_names(model), path)
    load_weights(model, tensors)


def _read_checkpoint(path: Path) -> object:
    if path.is_dir():
        path /= "model.safetensors"
    try:
        with path.open("rb") as file:
            head = file.read(9)
        if head.startswith(b"PK\x03\x04"):
            return _read_zip_checkpoint(path)
        if head[8:] == b"{" or path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes())
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read the weights in {path}: {error.strerror}.") from error
        raise InputError(f"{path} is damaged, or holds more than weights. {ADVICE}") from error


class _Placeholder(list[object]):
    """Replaces a class or function that a checkpoint names, so that it is never imported.

    It ignores its arguments and state. It is a list so that it can replace a deque, and hashable so
    that it can be a key.
    """

    __hash__: ClassVar[Any] = object.__hash__

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _DictPlaceholder:
    """Replaces a subclass of dict that a checkpoint names, and keeps its items."""

    def __new__(cls, *arguments: object) -> Any:
        # torch.load fills only a few exact types, and of those only a Counter can ignore its state.
        items: Counter[object] = Counter()
        vars(items)["__setstate__"] = lambda state: None
        return items


def _read_zip_checkpoint(path: Path) -> object:
    """Read a file from `torch.save`, with placeholders for all the classes that it names."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    placeholders: dict[str, Any] = {name: type(name, (_Placeholder,), {}) for name in names}
    placeholders["builtins.getattr"] = lambda *_: _Placeholder  # Its result may be called in turn.
    while True:
        allowed: list[Any] = [(placeholder, name) for name, placeholder in placeholders.items()]
        try:
            with (
                torch.serialization.safe_globals([_Placeholder, *allowed]),
                path.open("rb") as file,
            ):
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            # A class's name does not show that it is a dict. torch.load refusing to fill it does.
            dict_classes = [name for name in names if repr(placeholders[name]) in str(error)]
            if not dict_classes:
                raise
            names.remove(dict_classes[0])
            placeholders[dict_classes[0]] = _DictPlaceholder


def _exact_match(checkpoint: object, expected: Weights) -> Weights | None:
    """Return a checkpoint's weights if they fit the model without any search, or else None.

    They must be at the top level or under a usual key, and have the model's own names. Such a match
    is used whatever else the file holds.
    """
    if not isinstance(checkpoint, Mapping):
        return None
    nested = (checkpoint[key] for key in PREFERRED_KEYS if isinstance(checkpoint.get(key), dict))
    tensors = _tensors_in(next(nested, checkpoint))
    if not any(name.startswith("module.") for name in expected):
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    return None if _mismatch(expected, tensors) else tensors


def _search(checkpoint: object, expected: Weights, ties: list[list[str]], path: Path) -> Weights:
    """Search a whole checkpoint for the one state_dict that fits the model, or raise InputError."""
    candidates = [
        candidate
        for key_path, tensors in _tensor_dicts(checkpoint, key_path=(), seen=set())
        for candidate in _candidates_in(key_path, tensors, expected, ties)
    ]
    if not candidates:
        raise InputError(f"{path} holds more than weights, or none: it has no state_dict. {ADVICE}")
    matches = [each for each in candidates if not _mismatch(expected, each.tensors)]
    matches = [each for each in matches if not any(_is_preferred(other, each) for other in matches)]
    if not matches:
        closest = max(candidates, key=lambda each: len(expected.keys() & each.tensors.keys()))
        mismatch = _mismatch(expected, closest.tensors)
        advice = "" if expected.keys() & closest.tensors.keys() else f" {ADVICE}"
        raise InputError(f"The weights in {path}{closest} do not fit: {mismatch}.{advice}")
    first, *others = (match.tensors for match in matches)
    are_identical = all(
        torch.equal(first[name].to_dense(), other[name].to_dense())
        for other in others
        for name in expected
    )
    if not are_identical:
        locations = ", ".join(str(match) or "the top level" for match in matches)
        raise InputError(
            f"{path} holds different weights that each fit the model: {locations}. "
            "Save the ones to start from in a file of their own."
        )
    return first


def _tensor_dicts(
    value: object, key_path: KeyPath, seen: set[int]
) -> Iterator[tuple[KeyPath, Weights]]:
    """Yield the tensors of every dictionary inside `value`, with the keys that lead to it."""
    if not isinstance(value, Mapping | list | tuple) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Mapping) and (tensors := _tensors_in(value)):
        yield key_path, tensors
    children = value.items() if isinstance(value, Mapping) else enumerate(value)
    for key, child in sorted(children, key=lambda item: _key_rank(item[0])):
        yield from _tensor_dicts(child, (*key_path, key), seen)


def _candidates_in(
    key_path: KeyPath, tensors: Weights, expected: Weights, ties: list[list[str]]
) -> list[_CandidateStateDict]:
    """Return the groups of tensors in one dict of a checkpoint that may be the model's weights.

    There is a group for each key prefix, such as "model.", under which some of the model's tensor
    names appear. If there is no such prefix, all the tensors form one group.
    """
    groups = _group_by_prefix(tensors)
    # Strip the model's own outer prefixes only until some name matches. Stripping more could find
    # one matching layer in a file that belongs to another model.
    for model_prefix, inner in _group_by_prefix(expected).items():
        if len(inner) < len(expected):
            continue
        model_names = {bare: model_prefix + name for name, bare in _bare_names(inner).items()}
        # With nothing left but "weight" and "bias", any single layer of the file would match.
        is_single_layer = bool(model_prefix) and not any("." in name for name in model_names)
        candidates: list[_CandidateStateDict] = []
        complete_prefixes: list[str] = []
        for prefix, group in groups.items():
            bare = _bare_names(group)
            if model_names.keys().isdisjoint(bare.values()):
                continue
            if is_single_layer and len(group) < len(tensors):
                continue
            # A second copy inside complete weights, such as a moving average, is no candidate.
            if any(_is_inside(prefix, outer) for outer in complete_prefixes):
                continue
            renamed = {
                model_names.get(bare[name], model_prefix + bare[name]): tensor
                for name, tensor in group.items()
            }
            completed = _add_optional_tensors(renamed, expected, ties)
            candidates.append(_CandidateStateDict(key_path, prefix, completed))
            if expected.keys() <= completed.keys():
                complete_prefixes.append(prefix)
        if candidates:
            return candidates
    return [_CandidateStateDict(key_path, "", tensors)]


def _is_inside(prefix: str, outer: str) -> bool:
    """Return whether the state_dict key prefix `prefix` names a submodule of `outer`.

    For example, "model.encoder." is inside "model.". But "model.module." is not, since "module." is
    only added by a wrapper such as DataParallel.
    """
    return prefix.startswith(outer) and bool(WRAPPER_PREFIX.sub("", prefix[len(outer) :]))


def _group_by_prefix(tensors: Weights) -> dict[str, Weights]:
    """Group tensors by each prefix of their names. A prefix comes before those that extend it.

    The tensor "a.b" is in the group "" as "a.b", and in the group "a." as "b".
    """
    groups: dict[str, Weights] = defaultdict(dict)
    for name, tensor in tensors.items():
        for end in 0, *(dot.end() for dot in re.finditer(r"\.", name)):
            groups[name[:end]][name[end:]] = tensor
    return groups


def _bare_names(tensors: Weights) -> dict[str, str]:
    """Map each tensor's name to that name without the prefixes that wrappers add.

    torch.compile adds "_orig_mod.", and DataParallel adds "module.". If removing "module." would
    give two tensors the same name, it must be the name of a real layer, and is kept.
    """
    stripped = {name: WRAPPER_PREFIX.sub("", name) for name in tensors}
    uses = Counter(stripped.values())
    return {
        name: bare if uses[bare] == 1 else name.replace("_orig_mod.", "")
        for name, bare in stripped.items()
    }


def _add_optional_tensors(tensors: Weights, expected: Weights, ties: list[list[str]]) -> Weights:
    """Fill in the tensors that a checkpoint may omit: BatchNorm's counters and tied duplicates."""
    counters = {
        name: tensor
        for name, tensor in expected.items()
        if name.rpartition(".")[2] == "num_batches_tracked"
    }
    tied = {
        name: tensors[saved_name]
        for tie in ties
        for saved_name in tie
        if saved_name in tensors
        for name in tie
    }
    return counters | tied | tensors


def _tied_names(model: nn.Module) -> list[list[str]]:
    """Return the groups of names in the model's state_dict that refer to the same tensor."""
    names = defaultdict(list)
    for name, tensor in _tensors_in(model.state_dict()).items():
        if tensor.layout == torch.strided and tensor.numel():
            names[tensor.data_ptr(), tensor.shape, tensor.stride()].append(name)
    return [tie for tie in names.values() if len(tie) > 1]


def _is_preferred(first: _CandidateStateDict, second: _CandidateStateDict) -> bool:
    """Return whether `first` is likelier than `second` to be the model's weights.

    Both are state_dicts found in one checkpoint. The one that is stored under the more conventional
    key, such as "state_dict", wins. For nested keys, the first level at which they differ decides.
    """
    for first_key, second_key in zip(first.key_path, second.key_path, strict=False):
        if first_key != second_key:
            return _key_rank(first_key) < _key_rank(second_key)
    return False


def _key_rank(key: object) -> int:
    return PREFERRED_KEYS.index(key) if key in PREFERRED_KEYS else len(PREFERRED_KEYS)


def _tensors_in(items: Mapping[Any, object]) -> Weights:
    return {
        name: value
        for name, value in items.items()
        if isinstance(name, str) and isinstance(value, Tensor)
    }


def _mismatch(expected: Weights, actual: Weights) -> str | None:
    """Describe the first tensor name or shape in which a checkpoint and the model differ."""
    expected_shapes = {name: str(list(tensor.shape)) for name, tensor in expected.items()}
    actual_shapes = {name: str(list(tensor.shape)) for name, tensor in actual.items()}
    return first_difference(expected_shapes, actual_shapes, "the model")
