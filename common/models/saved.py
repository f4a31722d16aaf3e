"""Load a model's weights from a checkpoint as people save it, and run nothing that is in it.

A checkpoint is a tree of dictionaries. Each of them, under each prefix of its names, is a
candidate. One is loaded only if it has all of the model's tensors and no others.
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

PREFERRED = "state_dict", "model_state_dict", "model"
WRAPPER = re.compile(r"(?<![^.])(_orig_mod|module)\.")  # from torch.compile and DataParallel
ADVICE = "Save model.state_dict() with torch.save, or as a .safetensors file."


@dataclass(frozen=True)
class _Candidate:
    keys: tuple[object, ...]  # the way to its dictionary
    prefix: str
    tensors: Weights  # under the model's names, where it has them

    def __str__(self) -> str:
        way = "".join(f"[{key!r}]" for key in self.keys)
        return way + (f"['{self.prefix}*']" if self.prefix else "")


def load_saved(model: nn.Module, path: Path) -> None:
    """Raises InputError unless the file, or Hugging Face folder, has one set of weights to fit."""
    saved, own = _read(path), weights_of(model)
    if (tensors := _plain_state_dict(saved, own)) is None:
        tensors = _search(saved, own, _ties(model), path)
    load_weights(model, tensors)


def _read(path: Path) -> object:
    if path.is_dir():
        path /= "model.safetensors"
    try:
        with path.open("rb") as file:
            head = file.read(9)
        if head.startswith(b"PK\x03\x04"):
            return _read_zip(path)
        if head[8:] == b"{" or path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes())
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read the weights in {path}: {error.strerror}.") from error
        raise InputError(f"{path} is damaged, or holds more than weights. {ADVICE}") from error


class _Inert(list[object]):
    """Stands in for a class or function that a checkpoint names, which is thus never imported.

    It ignores its arguments and state. It is a list, for a deque, and hashable, for a key.
    """

    __hash__: ClassVar[Any] = object.__hash__

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _InertDict:
    """Stands in for a subclass of dict, and keeps its items."""

    def __new__(cls, *arguments: object) -> Any:
        # Of the exact types that torch puts items in, only a Counter can ignore any state.
        items: Counter[object] = Counter()
        vars(items)["__setstate__"] = lambda state: None
        return items


def _read_zip(path: Path) -> object:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: dict[str, Any] = {name: type(name, (_Inert,), {}) for name in names}
    stand_ins["builtins.getattr"] = lambda *_: _Inert  # Its result may be called in turn.
    while True:
        pairs: list[Any] = [(stand_in, name) for name, stand_in in stand_ins.items()]
        try:
            with torch.serialization.safe_globals([_Inert, *pairs]), path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            # A name does not tell whether it is a dict's. torch does, by refusing to fill it.
            refused = [name for name in names if repr(stand_ins[name]) in str(error)]
            if not refused:
                raise
            names.remove(refused[0])
            stand_ins[refused[0]] = _InertDict


def _plain_state_dict(saved: object, own: Weights) -> Weights | None:
    """The model's very names in the usual place win over whatever else the file holds."""
    if not isinstance(saved, Mapping):
        return None
    tensors = _tensors(next((saved[k] for k in PREFERRED if isinstance(saved.get(k), dict)), saved))
    if not any(name.startswith("module.") for name in own):
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    return None if _difference(own, tensors) else tensors


def _search(saved: object, own: Weights, ties: list[list[str]], path: Path) -> Weights:
    found = [
        candidate
        for keys, tensors in _dictionaries(saved, (), set())
        for candidate in _candidates(keys, tensors, own, ties)
    ]
    if not found:
        raise InputError(f"{path} holds more than weights, or none: it has no state_dict. {ADVICE}")
    fits = [candidate for candidate in found if not _difference(own, candidate.tensors)]
    fits = [fit for fit in fits if not any(_outranks(other, fit) for other in fits)]
    if not fits:
        closest = max(found, key=lambda candidate: len(own.keys() & candidate.tensors.keys()))
        where, difference = f"{path}{closest}", _difference(own, closest.tensors)
        advice = "" if own.keys() & closest.tensors.keys() else f" {ADVICE}"
        raise InputError(f"The weights in {where} do not fit: {difference}.{advice}")
    first, *others = (fit.tensors for fit in fits)
    if any(not torch.equal(first[n].to_dense(), o[n].to_dense()) for o in others for n in own):
        places = ", ".join(str(fit) or "the top level" for fit in fits)
        raise InputError(
            f"{path} holds different weights that each fit the model: {places}. "
            "Save the ones to start from in a file of their own."
        )
    return first


def _dictionaries(
    value: object, keys: tuple[object, ...], seen: set[int]
) -> Iterator[tuple[tuple[object, ...], Weights]]:
    if not isinstance(value, Mapping | list | tuple) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Mapping) and (tensors := _tensors(value)):
        yield keys, tensors
    children = value.items() if isinstance(value, Mapping) else enumerate(value)
    for key, child in sorted(children, key=lambda item: _rank(item[0])):
        yield from _dictionaries(child, (*keys, key), seen)


def _candidates(
    keys: tuple[object, ...], tensors: Weights, own: Weights, ties: list[list[str]]
) -> list[_Candidate]:
    """Each prefix that has some of the model's names, or else the whole dictionary."""
    groups = _by_prefix(tensors)
    # Take the model's own wrappers off only until a name is shared. Going further would
    # find one matching layer in a file that is of another model.
    for outer, inner in _by_prefix(own).items():
        if len(inner) < len(own):
            continue
        names = {plain: outer + name for name, plain in _unwrapped(inner).items()}
        nameless = bool(outer) and not any("." in name for name in names)  # only weight and bias
        found: list[_Candidate] = []
        complete: list[str] = []
        for prefix, group in groups.items():
            plain = _unwrapped(group)
            if names.keys().isdisjoint(plain.values()) or (nameless and len(group) < len(tensors)):
                continue
            # A copy kept inside the weights, as an EMA may be, does not replace them.
            if any(prefix.startswith(p) and WRAPPER.sub("", prefix[len(p) :]) for p in complete):
                continue
            renamed = {names.get(plain[n], outer + plain[n]): t for n, t in group.items()}
            found.append(_Candidate(keys, prefix, _filled(renamed, own, ties)))
            if own.keys() <= found[-1].tensors.keys():
                complete.append(prefix)
        if found:
            return found
    return [_Candidate(keys, "", tensors)]


def _by_prefix(tensors: Weights) -> dict[str, Weights]:
    """For a.b: under "" as a.b, and under "a." as b. A prefix comes before those that extend it."""
    groups: dict[str, Weights] = defaultdict(dict)
    for name, tensor in tensors.items():
        for end in 0, *(dot.end() for dot in re.finditer(r"\.", name)):
            groups[name[:end]][name[end:]] = tensor
    return groups


def _unwrapped(tensors: Weights) -> dict[str, str]:
    """Each name without wrappers. Where two names would become one, "module" is a real layer."""
    plain = {name: WRAPPER.sub("", name) for name in tensors}
    uses = Counter(plain.values())
    return {n: p if uses[p] == 1 else n.replace("_orig_mod.", "") for n, p in plain.items()}


def _filled(tensors: Weights, own: Weights, ties: list[list[str]]) -> Weights:
    """Add what a complete file may leave out: BatchNorm's counter, and a tensor's second name."""
    counters = {n: t for n, t in own.items() if n.rpartition(".")[2] == "num_batches_tracked"}
    tied = {name: tensors[n] for tie in ties for n in tie if n in tensors for name in tie}
    return counters | tied | tensors


def _ties(model: nn.Module) -> list[list[str]]:
    names = defaultdict(list)
    for name, tensor in _tensors(model.state_dict()).items():
        if tensor.layout == torch.strided and tensor.numel():
            names[tensor.data_ptr(), tensor.shape, tensor.stride()].append(name)
    return [tie for tie in names.values() if len(tie) > 1]


def _outranks(one: _Candidate, other: _Candidate) -> bool:
    """Decided by the keys at which the ways to the two part."""
    forks = (_rank(a) < _rank(b) for a, b in zip(one.keys, other.keys, strict=False) if a != b)
    return next(forks, False)


def _rank(key: object) -> int:
    return PREFERRED.index(key) if key in PREFERRED else len(PREFERRED)


def _tensors(items: Mapping[Any, object]) -> Weights:
    return {n: t for n, t in items.items() if isinstance(n, str) and isinstance(t, Tensor)}


def _difference(own: Weights, tensors: Weights) -> str | None:
    ours, theirs = ({n: str(list(t.shape)) for n, t in side.items()} for side in (own, tensors))
    return first_difference(ours, theirs, "the model")
